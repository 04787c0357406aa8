"""Metrics and counts as text tables, shared by the terminal and the HTML reports."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from spwood_data.analysis.statistics import TOTAL_ROW_NAME
from spwood_data.completion.class_estimates import ClassEstimate
from spwood_data.completion.label_completion import Completion
from spwood_data.completion.suggestions import REASONS
from spwood_data.evaluation.evaluator import Evaluation
from spwood_data.formats.suggestion_record import Suggestion
from spwood_data.formatting import format_count

_ANNOTATION_NAMES = {"rbox": "rotated box", "hbox": "horizontal box", "point": "point"}


class Table(NamedTuple):
    """Names in the first column, and numbers in the others."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    has_total: bool = True  # in the last row


def format_annotation_counts(counts: Mapping[str, int]) -> str:
    texts = [format_count(count, _ANNOTATION_NAMES[key]) for key, count in counts.items() if count]
    return ", ".join(texts) or "no labels"


def format_ap(ap: float | None) -> str:
    return "-" if ap is None else f"{100 * ap:.1f}"


def build_evaluation_table(results: Mapping[str, Evaluation]) -> Table:
    classes = list(dict.fromkeys(name for result in results.values() for name in result.classes))
    header, columns = ["class"], [[*classes, TOTAL_ROW_NAME]]
    for number, result in enumerate(results.values(), 1):
        count_keys = ["objects"] * (number == 1) + ["detections"] * (len(results) == 1)
        ap_keys = {f"AP{100 * result.protocol.iou:g}": "ap", "AP75": "ap75", "AP50:95": "ap50_95"}
        records = {name: metrics.to_json() for name, metrics in result.classes.items()}
        for title, key in [*zip(count_keys, count_keys, strict=True), *ap_keys.items()]:
            values = [records.get(name, {}).get(key) for name in classes]
            header.append(f"[{number}]\n{title}" if len(results) > 1 else title)
            if key in count_keys:
                counts = [value or 0 for value in values]
                columns.append([f"{count:,}" for count in (*counts, sum(counts))])
            else:
                columns.append([format_ap(ap) for ap in (*values, result.compute_mean(key))])
    return Table(header, list(zip(*columns, strict=True)))


def describe_evaluations(results: Mapping[str, Evaluation]) -> list[str]:
    """Return for each result its excluded classes and detections, then its mAP and protocol."""
    lines = []
    for number, (name, result) in enumerate(results.items(), 1):
        prefix = f"[{number}] {name}: " if len(results) > 1 else ""
        if empty := [key for key, metrics in result.classes.items() if metrics.ap is None]:
            lines.append(f"{prefix}Left out of the mean, having no objects: {', '.join(empty)}")
        if result.ignored_detection_count:
            ignored = format_count(result.ignored_detection_count, "detection")
            lines.append(f"{prefix}Ignored {ignored} in images that have no label file.")
        images = format_count(result.image_count, "image")
        lines.append(f"{prefix}mAP {format_ap(result.mean_ap)} on {images} ({result.protocol})")
    return lines


def build_suggestion_table(suggestions: Sequence[Suggestion]) -> Table:
    """Return the count of suggestions by class and reason."""
    reasons = [reason for reason in REASONS if any(s.reason == reason for s in suggestions)]
    classes = sorted({suggestion.class_name for suggestion in suggestions})
    groups = [(name, [s for s in suggestions if s.class_name == name]) for name in classes]
    rows = [
        [name, *(f"{sum(s.reason == r for s in group):,}" for r in reasons), f"{len(group):,}"]
        for name, group in [*groups, (TOTAL_ROW_NAME, suggestions)]
    ]
    return Table(["class", *reasons, "total"], rows)


def build_estimate_table(estimates: Mapping[str, ClassEstimate]) -> Table:
    """Return each class's label counts and estimates. Only point labels have a size agreement."""
    has_points = any(estimate.size_agreement is not None for estimate in estimates.values())
    header, rows = ["class", "labels", "held out", "recall", *["sizes agree"] * has_points], []
    for name, estimate in estimates.items():
        fractions = [estimate.recall, *[estimate.size_agreement] * has_points]
        counts = (f"{count:,}" for count in (estimate.label_count, estimate.held_out_count))
        rows.append([name, *counts, *("-" if f is None else f"{f:.0%}" for f in fractions)])
    return Table(header, rows, has_total=False)


def describe_estimates(estimates: Mapping[str, ClassEstimate]) -> list[str]:
    """Return one sentence for each kind of advice, with the classes to which it applies."""
    templates = {
        "more labels": "Label more of {}: too few labels, or too few held-out objects detected.",
        "boxes": "Draw boxes in place of points for {}: the inferred sizes are unreliable.",
    }
    return [
        template.format(", ".join(names))
        for advice, template in templates.items()
        if (names := [name for name, estimate in estimates.items() if advice in estimate.advice])
    ]


def build_completion_table(completion: Completion) -> Table:
    """Return each class's object count by origin, its score threshold and its estimated total."""
    totals, rows = completion.origin_counts(), []
    for class_index, (name, threshold) in enumerate(completion.score_thresholds.items()):
        origins = completion.origins[completion.dataset.objects.class_index == class_index]
        counts = [f"{(origins == origin).sum():,}" for origin in totals]
        estimate = completion.count_estimates[name]
        total = f"{estimate.count:,} ({estimate.low:,} to {estimate.high:,})" if estimate else "-"
        rows.append([name, *counts, f"{threshold:.2f}", total])
    total_row = [TOTAL_ROW_NAME, *(f"{count:,}" for count in totals.values()), "", ""]
    return Table(["class", *totals, "score threshold", "estimated total"], [*rows, total_row])
