"""Choosing the value range that maps a training set's non-8-bit images to uint8."""

import logging

import numpy as np

from spwood_data.concurrency import map_in_threads
from spwood_data.images.normalization import ValueRange, choose_shared_range, log_range_mismatches
from spwood_train.data.image_cache import ImageCache


def resolve_value_range(images: ImageCache, has_objects: np.ndarray) -> ValueRange:
    """Return the run's `data.value_range`, from its training images alone.

    Args:
        images: The training images. Their `value_range` is kept unless it is None.
        has_objects: For each image, whether it has a label.

    Returns:
        None if all images are 8-bit, and "image" if their units or gains differ too much.
    """
    paths, configured = images.paths, images.value_range
    if isinstance(configured, str):
        return configured
    statistics = map_in_threads(images.load_statistics, range(len(paths)))
    non_8_bit = {index: image for index, image in enumerate(statistics) if image}
    if configured or not non_8_bit:
        log_range_mismatches(dict(zip(paths, statistics, strict=True)), configured)
        return configured
    if shared_range := choose_shared_range(
        list(non_8_bit.values()), has_objects[list(non_8_bit)].tolist()
    ):
        return shared_range
    ordered = sorted(non_8_bit.items(), key=lambda item: item[1].high)
    darkest, *others = (f"{paths[i]} spans {s.low:g} to {s.high:g}" for i, s in ordered)
    logging.getLogger("spwood").warning(
        f"No single value range suits the training images: {'; '.join([darkest, *others[-1:]])}. "
        "Each image is stretched between its own percentiles (data.value_range=image). If they "
        "share one unit and gain, set data.value_range=[low,high]."
    )
    return "image"
