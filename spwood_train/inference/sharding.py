"""Inference that is divided among the processes of `torchrun`. Every process must take part."""

from dataclasses import replace

import numpy as np

from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_train.inference.predictor import Predictor
from spwood_train.runtime.distributed import gather_objects, get_rank_shard


def gather_detections(local_detections: Instances) -> Instances:
    """Return the detections of all processes, ordered by image index."""
    detections = Instances.concatenate(gather_objects(local_detections))
    return detections[np.argsort(detections.image_index, kind="stable")]


def detect_dataset_sharded(predictor: Predictor, dataset: Dataset) -> Dataset:
    """Return what `Predictor.detect_dataset` does, with each process reading only its shard."""
    shard = get_rank_shard(range(len(dataset.names)))
    result = predictor.detect_dataset(dataset, image_indices=shard)
    return replace(result, objects=gather_detections(result.objects))
