"""Laying out the scores of runs like the paper's tables: a row a method, and a column a ratio."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Literal, get_args

from spwood_data.analysis.run_comparison import Estimate, ResultCell, format_settings
from spwood_data.errors import SpwoodError
from spwood_data.formatting import format_count, format_duration
from spwood_data.storage.files import format_csv_table
from spwood_data.visualization.latex import LATEX_SIGNATURE, format_latex
from spwood_data.visualization.markdown import CaptionedTable, format_markdown
from spwood_data.visualization.tables import format_ap

TableFormat = Literal["markdown", "csv", "latex"]

# How a file of each format begins, which is how `force` recognizes it.
TABLE_SIGNATURES = {
    "markdown": "<!-- Written by spwood results. -->\n\n",
    "csv": "source,dataset,protocol,",
    "latex": LATEX_SIGNATURE,
}
_FORMAT_BY_SUFFIX: dict[str, TableFormat] = {".csv": "csv", ".tex": "latex"}
_ANNOTATION_ORDER = {"RBox": 0, "HBox": 1, "Point": 2}


def select_table_format(table_format: TableFormat | None, path: Path | None) -> TableFormat:
    """Return `table_format`, or else the format of the suffix of `path`, or else Markdown."""
    if table_format not in (None, *get_args(TableFormat)):
        raise SpwoodError(f"`format` is markdown, csv or latex, not {table_format!r}.")
    return table_format or _FORMAT_BY_SUFFIX.get(path.suffix.lower() if path else "", "markdown")


def format_results(cells: Sequence[ResultCell], table_format: TableFormat, *, is_file: bool) -> str:
    """Return `cells` as text. A file also gets a signature, and in LaTeX a document around it."""
    if table_format == "csv":
        rows = [cell.to_row() for cell in cells]
        header = list(dict.fromkeys(key for row in rows for key in row))
        return format_csv_table(header, (map(row.get, header) for row in rows))
    tables = build_result_tables(cells)
    if table_format == "latex":
        return format_latex(tables, is_file=is_file)
    return TABLE_SIGNATURES["markdown"] * is_file + format_markdown(tables)


def sort_cells(cells: Iterable[ResultCell]) -> list[ResultCell]:
    """Return the cells of runs in the order of the tables' rows and columns."""

    def get_key(cell: ResultCell) -> tuple:
        rank = _ANNOTATION_ORDER.get(cell.annotations, len(_ANNOTATION_ORDER))
        method, ratio = _split_numbers(_format_method(cell)), _split_numbers(cell.ratio)
        return cell.dataset, cell.protocol, method, rank, cell.annotations, ratio

    return sorted(cells, key=get_key)


def build_result_tables(cells: Sequence[ResultCell]) -> list[CaptionedTable]:
    """Return for each ground truth and protocol a table of mAP and cost, and one of class APs."""
    published = [cell for cell in cells if not cell.runs]
    measured = _group_by((c for c in cells if c.runs), lambda c: (c.dataset, c.protocol))
    return [
        table
        for group in measured.values()
        for table in (_build_ratio_table(group, published), _build_class_table(group))
    ]


def _build_ratio_table(cells: list[ResultCell], published: list[ResultCell]) -> CaptionedTable:
    ratios = sorted({cell.ratio for cell in (*cells, *published)}, key=_split_numbers)
    rows: list[list[str]] = []

    def add_section(
        title: str, members: list[ResultCell], format_cell: Callable[[ResultCell], str]
    ) -> None:
        rows.append([title])
        for names, row in _group_by(members, lambda c: (_format_method(c), c.annotations)).items():
            texts = {cell.ratio: format_cell(cell) for cell in row}
            rows.append([*names, *(texts.get(ratio, "-") for ratio in ratios)])

    def format_mean_ap(cell: ResultCell) -> str:
        return _format_estimate(cell.scores["mAP"])

    add_section("mAP (%)", cells, format_mean_ap)
    for title, members in _group_by(published, lambda c: f"{c.source} ({c.dataset})").items():
        add_section(f"Published mAP (%): {title}", members, format_mean_ap)
    add_section("Labels used", cells, lambda cell: _format_label_count(cell.label_count))
    add_section("Training time", cells, lambda cell: _format_seconds(cell.seconds))
    if len({len(cell.runs) for cell in cells}) > 1:
        add_section("Seeds", cells, lambda cell: str(len(cell.runs)))
    caption = f"mAP by partial-sparse ratio {_describe_scores(cells)}"
    return CaptionedTable(caption, ["Method", "Annotations", *ratios], rows, 2)


def _build_class_table(cells: list[ResultCell]) -> CaptionedTable:
    estimates = (item for cell in cells for item in cell.classes.items())
    classes = list(dict.fromkeys(name for name, ap in estimates if ap.mean is not None))
    rows = [
        [_format_method(cell), cell.annotations, cell.ratio]
        + [_format_estimate(cell.classes.get(name, Estimate())) for name in classes]
        for cell in cells
    ]
    caption = f"AP (%) by class {_describe_scores(cells)}"
    return CaptionedTable(caption, ["Method", "Annotations", "Ratio", *classes], rows, 3)


def _describe_scores(cells: list[ResultCell]) -> str:
    seed_counts = {len(cell.runs) for cell in cells}
    seeds = format_count(min(seed_counts), "seed") if len(seed_counts) == 1 else "seeds"
    statistic = "One seed" if seed_counts == {1} else f"Mean ± standard deviation over {seeds}"
    return f"on {cells[0].dataset} ({cells[0].protocol}). {statistic}."


def _format_method(cell: ResultCell) -> str:
    return ", ".join(filter(None, [cell.method, format_settings(cell.settings)])) or "-"


def _format_estimate(estimate: Estimate) -> str:
    deviation = "" if estimate.std is None else f" ± {format_ap(estimate.std)}"
    return format_ap(estimate.mean) + deviation


def _format_label_count(count: float | None) -> str:
    return "-" if count is None else f"{count:,.0f}"


def _format_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else format_duration(seconds)


def _split_numbers(text: str) -> list[str | float]:
    """Return a sort key by which "5-10" precedes "10-10"."""
    tokens = re.split(r"([0-9]+(?:\.[0-9]+)?)", text)
    return [float(token) if index % 2 else token for index, token in enumerate(tokens)]


def _group_by[Key: Hashable](
    cells: Iterable[ResultCell], get_key: Callable[[ResultCell], Key]
) -> dict[Key, list[ResultCell]]:
    groups = defaultdict(list)
    for cell in cells:
        groups[get_key(cell)].append(cell)
    return groups
