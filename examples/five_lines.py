"""The main job from Python: python examples/five_lines.py DATASET [MINUTES]"""

import sys

from spwood_data import split, stats, weaken
from spwood_train import evaluate_run, train


def main(dataset, **train_kwargs):
    sparse = split(dataset, method="overall", partial=20, sparse=10, force=True)
    points = weaken(sparse.folder, to="point", force=True)
    for name, counts in stats([points.folder])[0].classes.items():
        print(f"{name}: {counts.kept} points for {counts.source} objects")

    trained = train(points.folder, **train_kwargs)
    scores = evaluate_run(trained.run.folder).evaluation
    print(f"mAP {100 * scores.mean_ap:.1f} ({scores.protocol})")


if __name__ == "__main__":
    main(sys.argv[1], minutes=float(sys.argv[2]) if sys.argv[2:] else None)
