import numpy as np
import pytest

from spwood_data import Instances, SpwoodError, read_dataset, split
from spwood_data.geometry.boxes import compute_hbox_corners
from spwood_data.images.reader import read_image
from spwood_data.showing import show
from spwood_data.visualization.drawing import draw_scores, get_class_color

from data_helpers import BLACK_PNG, format_square_corners


def test_show_draws_kept_labels_in_color_and_dropped_ones_in_white(write_files, tmp_path):
    rows = f"{format_square_corners(20)} ../x\n{format_square_corners(120)} ../x\n"
    directory = write_files({"d/labelTxt/a.txt": rows, "d/images/a.png": BLACK_PNG}) / "d"
    split_directory = split(directory, sparse=50).folder
    kept_x = read_dataset(split_directory).objects.corners[0, 0, 0]
    image = read_image(show(split_directory, out=tmp_path / "out").folder / "a.jpg").astype(int)

    def read_top_edge(x):  # the output is scaled by 4
        return image[38:42, int(4 * x + 40)].max(0)

    assert read_top_edge(kept_x) == pytest.approx(get_class_color(0), abs=80)
    assert np.ptp(read_top_edge(140 - kept_x)) < 20 < read_top_edge(140 - kept_x).min()


@pytest.mark.parametrize("options", [{"data": "val"}, {"score": 0.9}, {"labels": "v1.5"}])
def test_show_rejects_options_without_effect_on_split(dataset_directory, options):
    with pytest.raises(SpwoodError, match=r"no effect|already chosen"):
        show(split().folder, **options)


def test_draw_scores_writes_beside_small_box_without_hiding_neighbor():
    hboxes = np.array([(40, 40, 48, 48), (40, 31, 48, 39)], float)
    objects = Instances.from_arrays(0, 0, compute_hbox_corners(hboxes), score=[0.5, 1])
    image = np.zeros((100, 100, 3), np.uint8)
    draw_scores(image, objects, 1)
    assert image[49:].any() and not image[:49].any()
