import numpy as np

from spwood_data.geometry.boxes import compute_corners
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType, Instances
from spwood_data.visualization.point_sheet import draw_point_sheet


def test_draw_point_sheet_shows_a_rare_class_whole_and_samples_a_common_one():
    classes = np.repeat([0, 2], [1000, 30])
    points = Instances.from_arrays(
        np.arange(len(classes)), classes, np.full((len(classes), 4, 2), 32), AnnotationType.POINT
    )
    sizes = np.linspace(30, 5, len(classes))
    corners = compute_corners(np.stack(np.broadcast_arrays(32, 32, sizes, 4, 0), 1))
    boxes, opened = Instances.from_arrays(points.image_index, classes, corners), []

    def open_image(index):
        opened.append(index)
        return np.full((64, 64, 3), 90, np.uint8)

    sheet = draw_point_sheet(Dataset.from_instances([], "abc", points), boxes, open_image)
    assert opened[-30:] == list(range(1029, 999, -1))
    assert (len(opened), opened[0], opened[-31]) == (17 * 12 + 30, 999, 0)
    assert max(sheet.shape) < 2400
