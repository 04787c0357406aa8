"""The HTML report of class counts and box shapes in a dataset and its splits."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter

from spwood_data.analysis.statistics import DatasetSummary
from spwood_data.geometry.boxes import compute_enclosing_boxes
from spwood_data.sampling.hashing import hash_names, hash_objects, rank_within_groups
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import AnnotationType
from spwood_data.visualization.reports.page import (
    CaptionedImage,
    Section,
    apply_chart_style,
    encode_chart,
    render_instance_crops,
    write_page,
)
from spwood_data.visualization.statistics_tables import (
    build_statistics_legend,
    build_statistics_tables,
    describe_inputs,
)

_MAX_EXAMPLES_PER_CLASS, _MAX_EXAMPLES_PER_IMAGE = 8, 2
_MAX_CHARTED_CLASSES = 60


def write_dataset_report(
    summaries: Sequence[DatasetSummary], path: Path | str, *, force: bool = False
) -> None:
    """Write the result of `stats` as one HTML file with tables, charts and example crops."""
    with apply_chart_style():
        counts_chart, shapes_chart = _plot_counts(summaries), _plot_shapes(summaries)
    legend = "; ".join(build_statistics_legend(summaries))
    tables = build_statistics_tables(summaries)
    sections = [
        *(Section(title, legend * (title == "Counts"), table) for title, table in tables.items()),
        Section("Classes", "Objects of each class, on a log scale.", chart=counts_chart),
    ]
    if shapes_chart:
        description = (
            "In percent of each input's labels. Points have no size, and only rotated boxes have "
            "an angle: that of the long side, clockwise from the x axis."
        )
        sections.append(Section("Shapes", description, chart=shapes_chart))
    if examples := _render_examples(summaries[0].dataset):
        sections.append(Section("Examples", "A random sample of [1].", images=examples))
    title = f"Statistics of {Path(summaries[0].path).resolve().name}"
    write_page(Path(path), title, describe_inputs(summaries), sections, force=force)


def _plot_counts(summaries: Sequence[DatasetSummary]) -> str:
    first_counts = summaries[0].classes
    classes = list(dict.fromkeys(name for summary in summaries for name in summary.classes))
    classes.sort(key=lambda name: -first_counts[name].source if name in first_counts else 0)
    del classes[_MAX_CHARTED_CLASSES:]
    figure = Figure((10, 0.9 + len(classes) * (0.14 + 0.09 * len(summaries))))
    axes, thickness = figure.subplots(), 0.8 / len(summaries)
    for index, summary in enumerate(summaries):
        counts = [summary.classes[name].kept if name in summary.classes else 0 for name in classes]
        positions = np.arange(len(classes)) - 0.4 + (index + 0.5) * thickness
        axes.barh(positions, counts, thickness, label=_format_label(index, summary))
    axes.set_yticks(range(len(classes)), classes)
    axes.set_ylim(max(len(classes), 1) - 0.5, -0.5)
    axes.set_xlim(0.7, 1.5 * max([2, *(c.kept for s in summaries for c in s.classes.values())]))
    _set_log_x_scale(axes)
    figure.legend(loc="outside upper left", ncols=3)
    return encode_chart(figure)


def _plot_shapes(summaries: Sequence[DatasetSummary]) -> str | None:
    """Return a chart of each measurement that some input has, or None if none has any."""
    measurements = [_measure_objects(summary.dataset) for summary in summaries]
    titles = [title for title in measurements[0] if any(len(m[title]) for m in measurements)]
    if not titles:
        return None
    rows, columns = (2, 2) if len(titles) == 4 else (1, len(titles))
    figure = Figure((10, 2.8 * rows))
    for axes, title in zip(figure.subplots(rows, columns, squeeze=False).flat, titles, strict=True):
        max_value = max(values[title].max(initial=4) for values in measurements)
        is_angle = title.startswith("Angle")
        bins = np.linspace(-90, 90, 37) if is_angle else np.geomspace(1, max_value * 1.1, 30)
        if title.startswith("Objects"):
            bins = np.unique(np.ceil(bins)) - 0.001
        for index, summary in enumerate(summaries):
            if len(clipped := measurements[index][title].clip(bins[0])):
                percents = 100 * np.histogram(clipped, bins)[0] / len(clipped)
                label = _format_label(index, summary)
                axes.stairs(percents, bins, color=f"C{index}", lw=1.6, label=label)
        axes.set(xlabel=title, ylabel="%", xlim=(bins[0], bins[-1]))
        if not is_angle:
            _set_log_x_scale(axes, base=2)
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc="outside upper left", ncols=3)
    return encode_chart(figure)


def _measure_objects(dataset: Dataset) -> dict[str, np.ndarray]:
    objects = dataset.objects
    boxes = objects[(objects.annotation_type != AnnotationType.POINT) & ~objects.is_degenerate]
    _, _, long_side, short_side, angle = compute_enclosing_boxes(boxes.corners).T
    counts = np.bincount(objects.image_index)
    return {
        "Size: square root of the area, in pixels": np.sqrt(long_side * short_side),
        "Aspect ratio": long_side / short_side,
        "Angle, in degrees": np.degrees(angle[boxes.annotation_type == AnnotationType.RBOX]),
        "Objects per non-empty image": counts[counts > 0],
    }


def _render_examples(dataset: Dataset) -> dict[str, list[CaptionedImage]]:
    """Return crops by class name, taken from few images because each must be decoded."""
    objects = dataset.objects
    groups = objects.compute_group_keys(len(dataset.classes))
    ranks = rank_within_groups(groups, hash_objects(dataset, "example"))[0]
    objects = objects[(ranks < _MAX_EXAMPLES_PER_IMAGE) & dataset.has_file[objects.image_index]]
    order = hash_names(dataset.names, "example")[objects.image_index]
    objects = objects[rank_within_groups(objects.class_index, order)[0] < _MAX_EXAMPLES_PER_CLASS]
    crops = render_instance_crops(dataset, objects, [dataset.names[i] for i in objects.image_index])
    return {
        dataset.classes[index]: [crops[row] for row in np.flatnonzero(objects.class_index == index)]
        for index in np.unique(objects.class_index)
    }


def _format_label(index: int, summary: DatasetSummary) -> str:
    return f"[{index + 1}] {Path(summary.path).resolve().name}"


def _set_log_x_scale(axes: Axes, base: int = 10) -> None:
    axes.set_xscale("log", base=base)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
