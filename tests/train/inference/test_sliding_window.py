import numpy as np
import pytest

from spwood_train.inference.sliding_window import WindowLayout


@pytest.mark.parametrize("scale", [0.5, 1, 2**0.5])
def test_minimal_layout_covers_a_scene_with_the_fewest_equal_windows(scale):
    layout = WindowLayout(1280, 200, is_minimal=True)
    size, gap = round(1280 / scale), round(200 / scale)
    for width in [1, size, size + 1, *np.random.default_rng(0).integers(2, 9000, 50)]:
        windows = layout.compute_windows(np.empty((40, width, 0)), scale)
        starts, ends = windows[:, 0], windows[:, 2]
        assert (windows[:, [1, 3]] == [0, 40]).all()
        assert (starts[0], ends[-1]) == (0, width)
        assert len(set(ends - starts)) == 1
        assert ends[0] <= size
        assert set(ends[:-1] - starts[1:]) <= {gap, gap + 1, gap + 2}
        fewer = len(windows) - 1
        assert not fewer or fewer * size - (fewer - 1) * gap < width
