"""Tables of detection counts."""

from collections.abc import Mapping

from spwood_data.analysis.counts import ClassCounts
from spwood_data.analysis.statistics import TOTAL_ROW_NAME
from spwood_data.visualization.tables import Table

MAX_COUNT_ROWS = 30


def build_class_count_table(total: ClassCounts, thresholds: Mapping[str, float]) -> Table:
    """Return each class's count and score threshold."""
    rows = [[name, f"{count:,}", f"{thresholds[name]:.2f}"] for name, count in total.items()]
    total_row = [TOTAL_ROW_NAME, f"{sum(total.values()):,}", ""]
    return Table(["class", "objects", "score threshold"], [*rows, total_row])


def build_group_count_table(
    noun: str, groups: Mapping[str, ClassCounts], total: ClassCounts
) -> Table:
    """Return the counts of the first `MAX_COUNT_ROWS` groups, without the absent classes.

    Args:
        noun: What a group is, such as "image".
        groups: The counts by group name.
        total: The last row: the counts in all images, with each object once.
    """
    classes = [name for name, count in total.items() if count]

    def format_row(name: str, counts: ClassCounts) -> list[str]:
        return [name, *(f"{counts[key]:,}" for key in classes), f"{sum(counts.values()):,}"]

    rows = [format_row(*item) for item in list(groups.items())[:MAX_COUNT_ROWS]]
    if (omitted_count := len(groups) - len(rows)) > 0:
        rows.append([f"{omitted_count:,} more in counts.csv", *[""] * (len(classes) + 1)])
    return Table([noun, *classes, TOTAL_ROW_NAME], [*rows, format_row("all images", total)])
