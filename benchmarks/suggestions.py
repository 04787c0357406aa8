"""Compare answered suggestions with as many random labels, at equal training time.

    python benchmarks/suggestions.py DATA OUT [--seeds 0 1] [--minutes 10] [--to point]

DATA is a fully labelled dataset with train and val subsets, whose labels stand in for the user. One
arm trains on 100 random labels for 3/4 of the time, and with 200 answers for the rest. The other
trains on 300 random labels, which include those 100. A rejected or skipped suggestion counts as a
label. With --to, all labels are weakened, and an answer is a box only if it is a confirmation.
Searching is not training time, and is printed. OUT must not hold an earlier result.

The answered labels are also trained on from scratch, for the whole time. With --init, the first run
is also continued on the 300 random labels, for a third of the time.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from spwood_data import read_dataset, split, weaken
from spwood_data.evaluation.matching import find_best_matches
from spwood_data.formats.suggestion_record import PICTURE_DIRECTORY, convert_to_dataset
from spwood_data.geometry.boxes import compute_hboxes
from spwood_data.loading.split_reader import resolve_image_directories
from spwood_data.sampling.split_io import write_split
from spwood_data.structures.similarity import find_coincident_pairs
from spwood_train import evaluate_run, suggest, train
from spwood_train.runtime.device import retain_freed_memory

FIRST_ROUND_FRACTION = 0.75  # so the second round is a third as long, as by default
CONFIRMATION_IOU, CORRECTION_IOU = 0.7, 0.1


def create_random_split(full, count, seed, to, directory):
    """Write a split of `count` random labels of the split `full`, weakened if `to` is given."""
    truth = read_dataset(full.folder)
    rows = np.random.default_rng(seed).permutation(len(truth.objects))[:count]
    sparse = replace(truth, objects=truth.objects[np.sort(rows)])
    sparse = replace(
        sparse, is_labeled=sparse.has_objects, is_complete=np.zeros_like(truth.is_complete)
    )
    source = (full.folder / full.manifest["source"]).resolve()
    images = resolve_image_directories(full.folder, full.manifest)
    write_split(directory, sparse, source, images, full.manifest | {"complete": False})
    return weaken(directory, to=to, seed=seed, out=f"{directory}-{to}").folder if to else directory


def answer_suggestions(result, truth, to):
    """Edit each X-AnyLabeling file as a user would, and return the count of each answer."""
    boxes = convert_to_dataset(result.suggestions).align_classes(truth.classes)
    boxes, objects = boxes.align_images(truth).objects, truth.objects
    exact = find_best_matches(boxes, objects, CONFIRMATION_IOU)[0]
    classless = (replace(i, class_index=0 * i.class_index) for i in (boxes, objects))
    nearest = find_best_matches(*classless, CORRECTION_IOU)[0]
    is_skipped = np.zeros(len(boxes), bool)  # a wrong box over other objects is no background
    is_skipped[find_coincident_pairs(boxes, objects)[0]] = True
    is_skipped &= nearest < 0
    for index, suggestion in enumerate(result.suggestions):
        if is_skipped[index]:
            continue
        path = result.folder / PICTURE_DIRECTORY / f"{suggestion.picture}.json"
        content = json.loads(path.read_text("utf-8")) | {"checked": True}
        if exact[index] < 0:
            content["shapes"] = []
        if exact[index] < 0 <= (row := nearest[index]):
            corners = suggestion.to_picture(objects.corners[row])
            shape_type, points = {
                None: ("rotation", corners),
                "hbox": ("rectangle", compute_hboxes(corners[None]).reshape(2, 2)),
                "point": ("point", corners.mean(0, keepdims=True)),
            }[to]
            label = truth.classes[objects.class_index[row]]
            content["shapes"] = [
                {"label": label, "shape_type": shape_type, "points": points.tolist()}
            ]
        path.write_text(json.dumps(content), "utf-8")
    masks = {
        "confirmed": exact >= 0,
        "corrected": (exact < 0) & (nearest >= 0),
        "rejected": (nearest < 0) & ~is_skipped,
        "skipped": is_skipped,
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def compare_arms(data, out, seed, *, initial=100, count=200, to=None, init=False, **options):
    """Return both arms' AP50 and training seconds. `options` has `minutes` or `steps`."""

    def train_arm(name, labels, fraction, **arguments):
        length = {"minutes": options["minutes"] * fraction} if "minutes" in options else {}
        length = length or {"steps": round(options["steps"] * fraction)}
        arguments = options | length | arguments
        return train(labels, seed=seed, out=out / "runs" / name, **arguments)

    full = split(data, partial=100, sparse=100, out=out / "all")
    labels = create_random_split(full, initial, seed, to, out / "initial")
    first = train_arm("initial", labels, FIRST_ROUND_FRACTION)
    start_time = time.monotonic()
    result = suggest(first.run.folder, count=count, out=out / "suggested")
    search_seconds = time.monotonic() - start_time
    answers = answer_suggestions(result, read_dataset(full.folder), to)
    fraction = 1 - FIRST_ROUND_FRACTION
    second = train_arm("answered", result.folder, fraction, init=first.run.folder, weights=None)
    labels = create_random_split(full, initial + count, seed, to, out / "random")
    baseline = train_arm("random", labels, 1)
    retrained = train_arm("retrained", result.folder, 1)
    runs = {"suggested": second, "retrained": retrained, "random": baseline}
    if init:
        runs["init"] = train_arm("continued", labels, 1 / 3, init=first.run.folder, weights=None)
    for name, trained in runs.items():
        answers[f"{name} AP50"] = 100 * evaluate_run(trained.run.folder).evaluation.mean_ap
    return answers | {
        "suggested seconds": first.seconds + second.seconds,
        "random seconds": baseline.seconds,
        "search seconds": search_seconds,
    }


if __name__ == "__main__":
    retain_freed_memory()  # as the CLI does
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=10, help="of training in each arm")
    length.add_argument("--steps", type=int, default=argparse.SUPPRESS, help="likewise")
    parser.add_argument("--to", choices=["hbox", "point"], help="by default rotated boxes")
    parser.add_argument("--init", action="store_true", help="also compare init with a fresh run")
    parser.add_argument("--preset", default="small")
    arguments = vars(parser.parse_args())
    data, out, seeds = (arguments.pop(key) for key in ("data", "out", "seeds"))
    if "steps" in arguments:
        del arguments["minutes"]
    for seed in seeds:
        metrics = compare_arms(data, out / f"seed{seed}", seed, **arguments)
        print(
            f"seed {seed}:", ", ".join(f"{k} {round(v, 1)}" for k, v in metrics.items()), flush=True
        )
