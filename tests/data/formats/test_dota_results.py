import numpy as np
import pytest

from spwood_data import SpwoodError, read_dataset
from spwood_data.formats.dota_results import read_detections, write_detections

from data_helpers import format_box_corners


@pytest.mark.parametrize(
    "row", ["a 0.9 1 2 3", f"a nan {format_box_corners(0)}", f"a x {format_box_corners(0)}", "a"]
)
def test_read_detections_reports_line_of_invalid_row(evaluate_rows, row):
    with pytest.raises(SpwoodError, match=r"Task1_ship\.txt, line 3"):
        evaluate_rows(
            [f"{format_box_corners(0)} ship"],
            [f"a 0.9 {format_box_corners(0)}", "", row, f"a 0.9 {format_box_corners(0)}"],
        )


def test_write_detections_round_trips_spaces_and_path_separators(write_files, tmp_path):
    truth = read_dataset(
        write_files({"d/labelTxt/my scene 2.txt": f"{format_box_corners(0.1)} ../x\n"}) / "d"
    )
    (tmp_path / "out").mkdir()
    write_detections(truth, tmp_path / "out")
    detections = read_detections(tmp_path / "out")
    assert (detections.names, detections.classes) == (("my scene 2",), ("../x",))
    assert np.array_equal(detections.objects.corners, truth.objects.corners)
