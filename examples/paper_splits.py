"""Every split of the paper's Table 1: python examples/paper_splits.py DOTA"""

import sys

from spwood_data import split_grid, weaken_grid


def main(dataset):
    grid = split_grid(dataset, ["single"], [10, 20, 30], [10, 20], [0], subset=["train", "val"])
    weakened = weaken_grid([split.folder for split in grid], ["hbox", "point", (1, 1, 1)])
    for split in grid + weakened:
        print(split.folder)


if __name__ == "__main__":
    main(sys.argv[1])
