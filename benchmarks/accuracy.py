"""Train and score the rows of the accuracy tables in docs/benchmarks.md.

    python benchmarks/accuracy.py DATA OUT [ROW ...] [--seeds 0 1] [--counts] [--complete]

A row is DATASET-LABELS, and +ABLATION for each ablation: vhr10-rbox+no-mining+thr0. DATA holds the
datasets in DOTA's layout. Finished rows are cached in OUT, and an interrupted row resumes. Runs
are limited by wall-clock time, so leave the machine otherwise idle, or give --steps.
"""

import argparse
import json
import os
import time
from pathlib import Path
from statistics import mean

import numpy as np

from spwood_data import read_dataset, split, weaken
from spwood_data.completion.class_estimates import MIN_LABEL_COUNT
from spwood_data.evaluation.matching import find_best_matches
from spwood_train import Predictor, Run, complete, evaluate_run, train
from spwood_train.checkpoint.run_dataset import read_run_dataset
from spwood_train.config.loader import apply_user_settings, load_preset
from spwood_train.inference.score_thresholds import apply_score_thresholds
from spwood_train.preprocessing.prepare import prepare_training_set
from spwood_train.runtime.device import retain_freed_memory
from spwood_train.runtime.torch_device import prepare_device

# The arguments of `split` besides --partial and --sparse, then those of `weaken`.
LABEL_SETS = {
    "all": ({"partial": 100, "sparse": 100}, None),
    "rbox": ({}, None),
    "hbox": ({}, {"to": "hbox"}),
    "mix": ({}, {"mix": (1, 1, 1)}),
    "point": ({}, {"to": "point"}),
    "overall": ({"method": "overall"}, None),
}
NO_MINING = "teacher.mine_at=[]"
DENSE_TEACHER = [NO_MINING, "data.unlabelled_tiles=1"]  # eq. 6 to 8 in place of mining
ABLATIONS = {
    "no-mining": [NO_MINING],
    "mpf": DENSE_TEACHER,
    "cpf": [*DENSE_TEACHER, "teacher.filter=cpf"],
    "cpf-mining": ["teacher.filter=cpf"],
    "no-verifier": ["teacher.verified_boxes=0"],
    "holdout": ["data.holdout=0.3"],
    "no-pyramid": ["detection.pyramid_levels=1"],
    "no-crop-colour": ["data.crop_colour=0"],
    "no-fine-level": ["model.fine_limit=null"],
    "no-random-crops": ["data.random_crops=0"],
    "wide-zoom": ["data.fit_zoom=false"],
    "no-eq1": ["loss.omega=1"],
    "thr0": ["loss.thr=0"],
    "omega0": ["loss.omega=0"],
    "two-views": ["data.two_views=true"],
    "no-angle": ["loss.angle=0"],
    "no-axis": ["loss.axis=0"],
    "no-region": ["loss.region=0"],
    "no-overlap": ["loss.overlap=0"],
    "eq4": ["loss.region=0", "loss.watershed=5"],
    "no-segmenter": ["data.segmented_points=0"],
    "no-hbox-fitting": ["data.fit_hboxes=false"],
    "shallow": ["model.max_blocks=1"],
    "no-refiner": ["model.refine=false"],
    "cut-down": ["model.backbone=resnet18", "data.tile=256"],  # for --preset paper on a CPU
    "burn-in-only": ["data.unlabelled_tiles=0"],
    "adamw": ["schedule.muon_rate=0", "schedule.backbone_rate=0.3"],
}
# The default --partial and --sparse of each dataset, which keep 220 to 360 labels. Else 30 and 20.
SPLITS = {"dota45": (100, 10), "dior100": (100, 10), "vhr10": (30, 20), "hrsc": (30, 20)}
DEFAULT_LABEL_SETS = ("all", "rbox", "hbox", "point")
DEFAULT_ROWS = [f"{name}-{labels}" for name in SPLITS for labels in DEFAULT_LABEL_SETS]


def parse_row(row):
    """Return a row's dataset name, label set and settings."""
    name, *ablations = row.split("+")
    return *name.rsplit("-", 1), [setting for key in ablations for setting in ABLATIONS[key]]


def get_percentages(row, arguments):
    partial, sparse = SPLITS.get(parse_row(row)[0], (30, 20))
    return {"partial": arguments.partial or partial, "sparse": arguments.sparse or sparse}


def create_split(row, directory, seed, arguments):
    name, label_set, _ = parse_row(row)
    split_options, weaken_options = LABEL_SETS[label_set]
    options = get_percentages(row, arguments) | split_options
    result = split(arguments.data / name, **options, seed=seed, out=directory / "split", force=True)
    if weaken_options:
        output_directory = directory / "weak"
        result = weaken(
            result.folder, **weaken_options, seed=seed, out=output_directory, force=True
        )
    return result.folder


def measure_accuracy(row, directory, seed, arguments):
    labels, settings = create_split(row, directory, seed, arguments), parse_row(row)[2]
    run, dataset = directory / "run", read_dataset(labels)
    if run.exists():
        result = train(labels, out=run, resume=True)
    else:
        limit = {"steps": arguments.steps}
        if not arguments.steps:  # sizing points counts towards the minutes
            os.environ["SPWOOD_CACHE"], start = str(directory / "cache"), time.monotonic()
            config = apply_user_settings(load_preset(arguments.preset), None, settings)
            prepare_training_set(dataset, config.data, prepare_device())
            limit = {"minutes": arguments.minutes - (time.monotonic() - start) / 60}
        result = train(
            labels, preset=arguments.preset, settings=settings, seed=seed, out=run, **limit
        )
    counts = {"steps": result.steps, "seconds": result.seconds, "labels": len(dataset.objects)}
    return counts | evaluate_run(run).evaluation.to_json()


def measure_completion(row, directory, arguments):
    """Score the output of `complete` against the true training labels: at IoU 0.5, and counts."""
    truth = read_dataset(arguments.data / parse_row(row)[0])
    result = complete(directory / "run", out=directory / "completed", force=True)
    predicted = result.completion.dataset.align_classes(truth.classes).align_images(truth).objects
    matches = find_best_matches(predicted, truth.objects, 0.5)[0]
    true_positive_count = len(np.unique(matches[matches >= 0]))
    metrics = {
        "precision": true_positive_count / len(predicted),
        "recall": true_positive_count / len(truth.objects),
        "F1": 2 * true_positive_count / (len(predicted) + len(truth.objects)),
    }
    for index, name in enumerate(truth.classes):
        if estimate := result.completion.count_estimates.get(name):
            true_count = (truth.objects.class_index == index).sum()
            metrics[f"{name}/count"] = (predicted.class_index == index).sum() / true_count
            metrics[f"{name}/estimate"] = estimate.count / true_count
    return metrics


def measure_counts(row, directory, arguments):
    """Return `predict`'s count in val over the true count, for the classes with enough labels."""
    run, truth = directory / "run", read_dataset(arguments.data / parse_row(row)[0], subset=["val"])
    detections, thresholds = evaluate_run(run).detections, Predictor.from_run(run).score_thresholds
    counts = apply_score_thresholds(detections, thresholds, None).count_classes()
    label_counts = read_run_dataset(Run.open(run)).count_classes()
    return {
        name: counts[name] / true_count
        for name, true_count in truth.count_classes().items()
        if true_count and label_counts.get(name, 0) >= MIN_LABEL_COUNT
    }


def load_or_compute(cache_file, compute, *arguments):
    if not cache_file.exists():
        cache_file.write_text(json.dumps(compute(*arguments)))
    return json.loads(cache_file.read_text())


def plot_results(results, path):
    """Plot AP50 against the label count. `results` maps each row to those two values."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="constrained")
    names = list(dict.fromkeys(parse_row(row)[0] for row in results))
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False)[0]
    for name, axes in zip(names, panels, strict=True):
        for index, label_set in enumerate(LABEL_SETS):
            if point := results.get(f"{name}-{label_set}"):
                axes.scatter(*point, label=label_set, color=f"C{index}", marker="oDs^xv"[index])
        axes.set(title=name, xlabel="labels used", xlim=(0, None))
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("AP50")
    panels[0].legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main(arguments):
    results = {}
    length = f"{arguments.steps}steps" if arguments.steps else f"{arguments.minutes:g}min"
    for row in arguments.rows or DEFAULT_ROWS:
        partial, sparse = get_percentages(row, arguments).values()
        stem = f"{row}-{partial:g}-{sparse:g}-{arguments.preset}-{length}"
        directories = {seed: arguments.out / f"{stem}-seed{seed}" for seed in arguments.seeds}
        runs = [
            load_or_compute(path / "result.json", measure_accuracy, row, path, seed, arguments)
            for seed, path in directories.items()
        ]
        scores = [100 * run["mAP"] for run in runs]
        results[row] = mean(run["labels"] for run in runs), mean(scores)
        baseline = results.get(f"{parse_row(row)[0]}-all")
        print(
            f"{row:<26} AP50 {mean(scores):.1f} ({', '.join(f'{s:.1f}' for s in scores)})",
            f"{mean(run['steps'] for run in runs):,.0f} steps",
            f"in {mean(run['seconds'] for run in runs):,.0f} s",
            f"{mean(scores) / baseline[1]:.0%} of all" if baseline else "",
            flush=True,
        )
        for job, measure in {"counts": measure_counts, "complete": measure_completion}.items():
            for path in directories.values() if getattr(arguments, job) else ():
                metrics = load_or_compute(path / f"{job}.json", measure, row, path, arguments)
                print(f"  {job}:", *(f"{name} {value:.3f}" for name, value in metrics.items()))
    if arguments.plot:
        plot_results(results, arguments.plot)


if __name__ == "__main__":
    retain_freed_memory()  # as the CLI does
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0],
        epilog=f"LABELS: {', '.join(LABEL_SETS)}. ABLATION: {', '.join(ABLATIONS)}.",
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--partial", type=float, help="percent of scenes with labels")
    parser.add_argument("--sparse", type=float, help="percent of their objects kept")
    parser.add_argument("--preset", default="small")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--counts", action="store_true", help="also check the counts of predict")
    parser.add_argument("--complete", action="store_true", help="also score spwood complete")
    parser.add_argument("--plot", type=Path, help="AP50 against the number of labels")
    main(parser.parse_args())
