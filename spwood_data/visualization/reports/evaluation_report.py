"""The HTML report of a detector's AP, precision-recall curves and errors."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from spwood_data.analysis.statistics import TOTAL_ROW_NAME
from spwood_data.evaluation.average_precision import compute_precision_curve
from spwood_data.evaluation.error_analysis import (
    SIZE_RANGES,
    ErrorAnalysis,
    analyze_errors,
    compute_ap_by_size,
)
from spwood_data.evaluation.evaluator import Evaluation
from spwood_data.geometry.iou import compute_iou
from spwood_data.sampling.hashing import rank_within_groups
from spwood_data.structures.dataset import Dataset
from spwood_data.structures.instances import Instances
from spwood_data.visualization.reports.page import (
    CaptionedImage,
    Section,
    apply_chart_style,
    encode_chart,
    render_instance_crops,
    write_page,
)
from spwood_data.visualization.tables import (
    Table,
    build_evaluation_table,
    describe_evaluations,
    format_ap,
)

_MAX_CROPS = 16
_CURVES_PER_ROW = 5
_RECALL_GRID = np.linspace(0, 1, 201)
_MAX_CHARTED_CLASSES = 40


def write_evaluation_report(
    results: Mapping[str, Evaluation], path: Path | str, *, force: bool = False
) -> None:
    """Write one HTML file with AP tables, curves and errors. `results` is keyed by display name."""
    with apply_chart_style():
        curves = _plot_curves(results)
        sections = [
            Section("AP by class", "In percent.", build_evaluation_table(results)),
            Section("Precision and recall", "Precision (y) against recall (x).", chart=curves),
        ]
        for number, result in enumerate(results.values(), 1):
            sections += _build_error_sections(result, f" [{number}]" if len(results) > 1 else "")
    write_page(Path(path), "Evaluation", describe_evaluations(results), sections, force=force)


def _build_error_sections(result: Evaluation, suffix: str) -> list[Section]:
    errors, truth = analyze_errors(result), result.matches.ground_truth
    crops = {
        "False negatives, largest first": _render_false_negatives(truth, errors),
        "False positives, highest score first, with true boxes in white": _render_false_positives(
            truth, errors
        ),
    }
    size_table = _build_size_table(result)
    return [
        Section(f"AP by size{suffix}", "By the square root of the area, in pixels.", size_table),
        Section(
            f"Confusion matrix{suffix}",
            f"Objects by row and detections by column, at the score threshold with the best F1 "
            f"({errors.score_threshold:.3g}). Shaded by fraction of the row.",
            chart=_plot_confusion_matrix(errors, truth.classes),
        ),
        Section(
            f"Worst errors{suffix}",
            "Sampled evenly across classes." if truth.has_file.any() else "Crops need the images.",
            images={heading: images for heading, images in crops.items() if images},
        ),
    ]


def _build_size_table(result: Evaluation) -> Table:
    columns = [[*aps, _compute_mean_ap(aps)] for aps in compute_ap_by_size(result)]
    names = [*result.classes, TOTAL_ROW_NAME]
    rows = [[name, *map(format_ap, aps)] for name, *aps in zip(names, *columns, strict=True)]
    return Table(["class", *SIZE_RANGES], rows)


def _compute_mean_ap(aps: list[float | None]) -> float | None:
    defined = [ap for ap in aps if ap is not None]
    return sum(defined) / len(defined) if defined else None


def _plot_curves(results: Mapping[str, Evaluation]) -> str:
    items = [item for result in results.values() for item in result.classes.items()]
    names = list(dict.fromkeys(name for name, metrics in items if metrics.object_count))
    del names[_MAX_CHARTED_CLASSES:]
    columns = min(_CURVES_PER_ROW, len(names))
    rows = math.ceil(len(names) / columns)
    figure = Figure((max(2 * columns, 4), max(1.9 * rows, 3) + 0.3))
    panels = {name: figure.add_subplot(rows, columns, n) for n, name in enumerate(names, 1)}
    lines = {}
    for number, (title, result) in enumerate(results.items()):
        matches, protocol = result.matches, result.protocol
        ignore_mask = protocol.get_ignore_mask(matches.ground_truth.objects)
        is_true_positive, is_counted = matches.classify_detections(protocol.iou, ignore_mask)
        slices = matches.get_class_slices()
        for (name, metrics), indices in zip(result.classes.items(), slices, strict=True):
            if name in panels and metrics.object_count:
                counted = is_true_positive[indices][is_counted[indices]]
                recall, precision = compute_precision_curve(counted, metrics.object_count)
                sampled = np.append(precision, 0)[np.searchsorted(recall, _RECALL_GRID)]
                (line,) = panels[name].plot(_RECALL_GRID, sampled, f"C{number}")
                lines[f"[{number + 1}] {title}"] = line
    for name, axes in panels.items():
        axes.set(xlim=(0, 1.02), ylim=(0, 1.03), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        axes.set_title(name, fontsize=9)
    if len(results) > 1:
        figure.legend(lines.values(), lines.keys(), loc="outside upper left", ncols=3)
    return encode_chart(figure)


def _plot_confusion_matrix(errors: ErrorAnalysis, classes: tuple[str, ...]) -> str:
    most_frequent = np.argsort(-errors.confusion[:-1].sum(1), kind="stable")[:_MAX_CHARTED_CLASSES]
    indices = sorted(most_frequent.tolist())
    counts = errors.confusion[np.ix_([*indices, -1], [*indices, -1])]
    fractions = counts / counts.sum(1, keepdims=True).clip(1)
    figure = Figure((2.6 + 0.48 * len(counts), 1.6 + 0.3 * len(counts)))
    axes, names = figure.subplots(), [classes[index] for index in indices]
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.55 else "black"
        text = f"{counts[row, column]:,}"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=color, size=8)
    centers = np.arange(len(counts)) + 0.5
    axes.set_xticks(centers, [*names, "(false negative)"], rotation=40, ha="right")
    axes.set_yticks(centers, [*names, "(false positive)"])
    axes.invert_yaxis()
    return encode_chart(figure)


def _render_false_negatives(truth: Dataset, errors: ErrorAnalysis) -> list[CaptionedImage]:
    objects = _select_errors(truth, errors.false_negatives)
    rows = zip(objects.class_index, objects.image_index, strict=True)
    captions = [f"{truth.classes[c]}\n{truth.names[i]}" for c, i in rows]
    return render_instance_crops(truth, objects, captions)


def _render_false_positives(truth: Dataset, errors: ErrorAnalysis) -> list[CaptionedImage]:
    """Return crops whose captions name the true object that the detection overlaps most."""
    objects, captions = _select_errors(truth, errors.false_positives), []
    for row, image_index in enumerate(objects.image_index.tolist()):
        labels = truth.objects[truth.objects.image_index == image_index]
        corners = np.broadcast_to(objects.corners[row], labels.corners.shape)
        ious, match = compute_iou(corners, labels.corners), "on no label"
        if ious.max(initial=0) >= 0.005:
            match = f"IoU {ious.max():.2f} with {truth.classes[labels.class_index[ious.argmax()]]}"
        name = truth.classes[objects.class_index[row]]
        captions.append(f"{name} {objects.score[row]:.2f}\n{match}\n{truth.names[image_index]}")
    return render_instance_crops(truth, objects, captions, truth.objects)


def _select_errors(truth: Dataset, objects: Instances) -> Instances:
    """Return the first `objects` that have an image file, selected round-robin by class."""
    objects = objects[truth.has_file[objects.image_index]]
    ranks = rank_within_groups(objects.class_index, np.arange(len(objects)))[0]
    return objects[np.sort(np.argsort(ranks, kind="stable")[:_MAX_CROPS])]
