import os

import numpy as np
import tifffile

from spwood_data.images.codecs import write_image
from spwood_train.data import image_cache
from spwood_train.data.image_cache import ImageCache


def test_image_cache_reloads_modified_file(tmp_path):
    path = tmp_path / "a.bmp"
    for value in (10, 20):
        write_image(path, np.full((8, 8, 3), value, np.uint8))
        os.utime(path, (value, value))
        assert ImageCache([path], 0.5)[0].tolist() == np.full((4, 4, 3), value).tolist()


def test_image_cache_bounds_open_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("spwood_train.data.image_cache._MAX_OPEN_BYTES", 70_000)
    paths = [tmp_path / f"{index}.tif" for index in range(5)]
    for path in paths:
        tifffile.imwrite(path, np.zeros((100, 100), "u1"))
    ImageCache(paths).decode_all()
    assert len(image_cache._open_scenes) == 2
