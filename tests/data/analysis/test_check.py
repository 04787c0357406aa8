import re
import shutil
from pathlib import Path

import numpy as np

from spwood_data import check
from spwood_data.images.codecs import encode_image

from data_helpers import BLACK_PNG, format_square_corners


def test_check_lists_every_issue_by_file_and_line(dataset_directory, run_cli):
    assert run_cli("check").exit_code == 0
    rows = [
        format_square_corners(10),
        "1 2 3",
        "0 0 1 1 2 2 3 3",
        format_square_corners(10),
        format_square_corners(150),
        format_square_corners(900),
        "0 0 9 0 0 5 9 5",
        "1 nan",
    ]
    Path("train/labelTxt/train-000.txt").write_text("".join(f"{row} ship 0\n" for row in rows))
    Path("train/labelTxt/train-001.txt").write_bytes(b"\xff\xfe")
    Path("train/images/train-002.jpg").unlink()
    Path("train/images/train-003.jpg").write_bytes(
        Path("train/images/train-003.jpg").read_bytes()[:999]
    )
    shutil.copy("train/images/train-004.jpg", "val/images/copy.jpg")
    result = run_cli("check")
    expected = [
        r"warning: .*000.txt, line 3: .*no area",
        r"warning: .*000.txt, line 4: .*repeats",
        r"warning: .*000.txt, line 5: .*reaches outside",
        r"error: .*003.jpg: the file is truncated",
        r"error: .*000.txt, line 2: .*not a class name",
        r"error: .*000.txt, line 6: .*wholly outside",
        r"error: .*000.txt, line 7: .*sides cross",
        r"error: .*000.txt, line 8: ",
        r"error: .*001.txt is not UTF-8",
        r"error: .*002.txt: there is no image",
        r"error: .*'copy' of val is the same scene as 'train-004' of train",
    ]
    lines = [line for line in result.stdout.splitlines() if line.startswith(("error", "warning"))]
    for pattern, line in zip(expected, lines, strict=True):
        assert re.match(pattern, line)
    assert result.exit_code == 1


def test_check_reports_scene_in_two_subsets_and_wrong_size(write_files):
    annotation = "<annotation><size><width>400</width><height>200</height></size></annotation>"
    files = {"train/P1__1024__0___0.xml": annotation, "train/P1__1024__0___0.png": BLACK_PNG}
    other_png = encode_image(np.ones((9, 9, 3), np.uint8), ".png")
    messages = [
        p.message
        for p in check(write_files(files | {"val/P1__1024__824___0.png": other_png})).issues
    ]
    assert len(messages) == 2
    assert "labelled at 400 x 200" in messages[0]
    assert "same scene" in messages[1]


def test_check_does_not_treat_blank_images_as_duplicates(write_files):
    assert check(write_files({"train/a.png": BLACK_PNG, "val/b.png": BLACK_PNG})).issues == []
