"""Counts, lists and durations as they appear in messages."""

from collections.abc import Sequence

_MAX_LISTED_ITEMS = 3


def format_count(count: int, noun: str) -> str:
    """Return "1 image" or "2,000 images". The plural adds "s", or "es" after "s" and "x"."""
    suffix = "" if count == 1 else "es" if noun.endswith(("s", "x")) else "s"
    return f"{count:,} {noun}{suffix}"


def format_list(items: Sequence[object]) -> str:
    """Return the first three items, and the count of the others: "a, b, c and 4 more"."""
    remaining_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {remaining_count:,} more" if remaining_count > 0 else ""
    return ", ".join(map(str, items[:_MAX_LISTED_ITEMS])) + suffix


def format_duration(seconds: float) -> str:
    """Return "45 s", "10.5 min" or "2.0 h"."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{round(seconds / 60, 1):g} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
