"""The paper's Tables 1 to 10: python examples/paper_tables.py TABLE DATASET [PRESET]

Table 2 needs DOTA's v1.5 labels, Table 3 needs DIOR-R, and the others DOTA-v1.0. Each run takes
hours on a GPU, and none has been done here. Tables share their runs: a finished run is kept, and a
stopped one resumes. A dataset without a test set is trained on train, and scored on val.
"""

import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

from spwood_data import SpwoodError, split, stats, weaken_grid
from spwood_data.commands.stats import write_statistics_csv
from spwood_data.loading.inventory_builder import build_inventory
from spwood_train import collect_results, predict, train_grid, write_results


class Table(NamedTuple):
    partials: tuple = (10, 20, 30)
    sparses: tuple = (10, 20)
    methods: tuple = ("single",)
    forms: tuple = ("rbox",)
    variants: tuple = ((),)  # the settings of each row
    labels: str | None = None


TABLES = {
    1: Table(forms=("rbox", "hbox", "point", (1, 1, 1))),
    2: Table(labels="v1.5"),
    3: Table(sparses=(20,)),
    4: Table((20,), (20,), forms=((1, 1, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1), (0, 1, 4))),
    5: Table((20,), (20,), variants=tuple([f"loss.omega={w}"] for w in (0.4, 0.3, 0.2, 0.1))),
    # The paper names no labels here, but its 47.6 with SAL is Table 4's figure for 0:1:1.
    6: Table((20,), (20,), forms=((0, 1, 1),), variants=([], ["loss.omega=1"])),
    7: Table((20,), (50,)),
    8: Table((10, 20), variants=(["teacher.filter=cpf"], ["teacher.filter=mpf"])),
    9: Table(methods=("overall", "single")),
    10: Table(sparses=(10,), methods=("overall", "single")),
}


def main(table, dataset, preset="paper", partials=None, sparses=None, seeds=(), **train_kwargs):
    if table not in TABLES:
        raise SpwoodError(f"`table` is a number from 1 to {len(TABLES)}, not {table!r}.")
    plan, directory = TABLES[table], Path("paper-tables", Path(dataset).resolve().name)
    has_test_set = "test" in build_inventory(Path(dataset)).subset_names
    subset, splits = ["train", "val"] if has_test_set else None, []
    for method, partial, sparse in product(
        plan.methods, partials or plan.partials, sparses or plan.sparses
    ):
        name = f"{method}-{partial}-{sparse}" + (f"-{plan.labels}" if plan.labels else "")
        options = {"subset": subset, "labels": plan.labels, "out": directory / "splits" / name}
        result = split(
            dataset, method=method, partial=partial, sparse=sparse, force=True, **options
        )
        splits.append(result.folder)
    if table == 10:  # counts at every ratio, and the AP of each class at the first
        write_statistics_csv(stats(splits), directory / "table-10.csv", force=True)
        print(f"Wrote {directory / 'table-10.csv'}")
        splits = splits[:: len(splits) // 2]
    weakened = weaken_grid(splits, [form for form in plan.forms if form != "rbox"], force=True)
    splits = splits * ("rbox" in plan.forms) + [result.folder for result in weakened]

    settings = [*train_kwargs.pop("settings", ())]
    if table == 8 and preset != "paper":  # the other presets use no filter by default
        settings.insert(0, "data.unlabelled_tiles=1")
    options = train_kwargs | {"preset": preset, "out": directory / "runs"}
    runs = [
        run.folder
        for variant in plan.variants
        for run in train_grid(splits, seeds, settings=[*settings, *variant], **options)
    ]

    device = train_kwargs.get("device")
    if has_test_set and table != 3:  # DOTA's test labels are secret
        for run in runs:
            out = directory / "predictions" / run.name
            predict(run, Path(dataset, "test"), device=device, out=out, force=True)
            print(f"{run}: send {out / 'Task1.zip'} to DOTA's server")
        return
    cells = collect_results(runs, published=[table] * (table < 10), device=device)
    for cell in (cell for cell in cells if cell.runs):
        print(f"{cell.runs[0]}: mAP {100 * cell.scores['mAP'].mean:.1f}")
    write_results(cells, path := directory / f"table-{table}-{preset}.tex", force=True)
    print(f"Wrote {path}")


if __name__ == "__main__":
    if len(sys.argv) < 3 or not sys.argv[1].isdigit():
        sys.exit(__doc__)
    try:
        main(int(sys.argv[1]), *sys.argv[2:4])
    except SpwoodError as error:
        sys.exit(f"Error: {error}")
