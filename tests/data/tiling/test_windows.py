from spwood_data.tiling.tile_names import parse_tile_name
from spwood_data.tiling.windows import compute_windows


def test_compute_windows_strides_by_size_minus_gap_and_shifts_last_window():
    assert compute_windows(2000, 500, 1024, 200).tolist() == [
        [0, 0, 1024, 500],
        [824, 0, 1848, 500],
        [976, 0, 2000, 500],
    ]
    assert len(compute_windows(1848, 1024, 1024, 200)) == 2


def test_parse_tile_name_distinguishes_size_from_scale():
    assert parse_tile_name("P1__1024__824___0") == ("P1", 824, 0, 1)
    assert parse_tile_name("P1__0.5__0___10") == ("P1", 0, 10, 0.5)
    assert parse_tile_name("a__b") == ("a__b", 0, 0, 1)
