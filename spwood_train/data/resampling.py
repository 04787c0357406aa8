"""Choosing a run's ground resolution, and converting its labels to pixels of that size."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spwood_data.concurrency import map_in_threads
from spwood_data.images.georeferencing import read_georeference
from spwood_data.images.resolution import (
    NO_RESAMPLING,
    Factors,
    Resolution,
    compute_resampling_factors,
    log_resampling,
)
from spwood_data.structures.dataset import Dataset, require_image_paths
from spwood_data.structures.instances import Instances


def resolve_resolution(
    dataset: Dataset, configured: Resolution
) -> tuple[Resolution, list[Factors]]:
    """Return the run's `data.resolution`, and the factors that bring each image to it.

    Unless `configured` sets it, it is that of the image under the median label, among the
    georeferenced images; or None if none of those has a label.
    """
    paths = require_image_paths(dataset)
    if configured == "native":
        return configured, [NO_RESAMPLING] * len(paths)
    georeferences, resolution = map_in_threads(read_georeference, paths), configured
    sizes = [math.prod(g.resolution) ** 0.5 if g and g.resolution else 0 for g in georeferences]
    by_label = np.array(sizes)[dataset.objects.image_index]
    if resolution is None and by_label.any():
        resolution = float(f"{np.quantile(by_label[by_label > 0], 0.5, method='lower'):.3g}")
    pairs = zip(paths, georeferences, strict=True)
    factors = [compute_resampling_factors(path, g, resolution) for path, g in pairs]
    log_resampling(dict(zip(paths, factors, strict=True)), resolution)
    return resolution, factors


def resample_labels(dataset: Dataset, factors: Sequence[Factors]) -> Dataset:
    """Return the dataset with the x and y of each image multiplied by its `factors`."""
    if set(factors) <= {NO_RESAMPLING}:
        return dataset
    import shapely.affinity

    factors_by_name = dict(zip(dataset.names, factors, strict=True))

    def scale_polygon(polygon: shapely.Polygon, name: str) -> shapely.Polygon:
        return shapely.affinity.scale(polygon, *factors_by_name[name], origin=(0, 0))

    areas = {
        name: tuple(area._replace(polygon=scale_polygon(area.polygon, name)) for area in values)
        for name, values in dataset.areas.items()
    }
    objects = scale_instances(dataset.objects, np.array(factors))
    # The image cache holds the excluded blocks, in the pixels of the files.
    return replace(dataset, objects=objects, areas=areas, excluded_blocks={})


def scale_instances(instances: Instances, factors: np.ndarray) -> Instances:
    """Multiply the corners by the (image count, 2) `factors` of their image."""
    return replace(instances, corners=instances.corners * factors[instances.image_index, None])
