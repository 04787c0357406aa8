import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from spwood_data import SpwoodError, convert, split, tile, weaken
from spwood_data.storage import output_directory
from spwood_data.storage.checksums import CHECKSUMS_FILE
from spwood_data.storage.manifest import list_outputs, read_manifest
from spwood_data.storage.output_directory import reserve_output, write_output

OLD_FILES = {"a.txt": "old", "labels/b.txt": "old", "obsolete/c.txt": "old"}
NEW_FILES = {"a.txt": "new", "labels/b.txt": "new", "labels/d.txt": "new"}


def create_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def create_output(directory, files, force=False, before_commit=lambda: None):
    with write_output(directory, "pictures", force) as (staging, manifest):
        create_files(staging, files)
        manifest["files"] = list(files)
        before_commit()


def read_files(directory):
    """Return every file but the output's manifest and checksums."""
    paths = {path.relative_to(directory).as_posix(): path for path in directory.rglob("*")}
    names = paths.keys() - {"spwood.json", CHECKSUMS_FILE}
    return {name: paths[name].read_text("latin-1") for name in names if paths[name].is_file()}


def fail_if_called():
    pytest.fail("The work started before the output was checked.")


@pytest.fixture
def output(tmp_path):
    create_output(tmp_path / "out", OLD_FILES)
    return tmp_path / "out"


def test_write_output_replaces_own_files_and_keeps_added_ones(output, caplog):
    added = {"notes.md": "mine", "labels/extra.txt": "mine", ".hidden": "mine"}
    create_files(output, added)
    create_output(output, NEW_FILES, force=True)
    assert read_files(output) == NEW_FILES | added
    assert not (output / "obsolete").exists()
    assert "notes.md" in caplog.text
    create_output(output, {}, force=True)  # the added files have not become spwood's
    assert read_files(output) == added


@pytest.mark.parametrize("name", ["labels/b.txt", "spwood.json"])
def test_write_output_refuses_edit_with_same_size_and_mtime_before_work(output, name):
    path = output / name
    status = path.stat()
    path.write_text(path.read_text().replace("old", "own").replace("a.txt", "z.txt"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(SpwoodError, match=f"edited.*{name}"):
        create_output(output, NEW_FILES, True, fail_if_called)


@pytest.mark.parametrize(
    ("name", "cause"), [("a.txt", "edited"), ("labels/d.txt", "would overwrite")]
)
def test_write_output_refuses_file_written_during_work(output, name, cause):
    with pytest.raises(SpwoodError, match=f"{cause}.*{name}"):
        create_output(output, NEW_FILES, True, lambda: create_files(output, {name: "mine"}))
    assert read_files(output) == OLD_FILES | {name: "mine"}


def test_write_output_refuses_directory_replaced_by_symlink(output, tmp_path):
    (output / "labels").rename(tmp_path / "moved")
    (output / "labels").symlink_to(tmp_path / "moved")
    with pytest.raises(SpwoodError, match=r"edited.*labels"):
        create_output(output, NEW_FILES, True)
    assert (tmp_path / "moved/b.txt").read_text() == "old"


def test_write_output_replaces_copied_output_with_deleted_file(output, tmp_path):
    copy = shutil.copytree(output, tmp_path / "copy", copy_function=shutil.copyfile)
    (copy / "a.txt").unlink()
    create_output(copy, NEW_FILES, force=True)
    assert read_files(copy) == NEW_FILES


def test_write_output_refuses_output_without_checksums(output):
    (output / CHECKSUMS_FILE).unlink()
    with pytest.raises(SpwoodError, match=r"0\.3\.0.*Move or delete"):
        create_output(output, NEW_FILES, True, fail_if_called)
    assert read_files(output) == OLD_FILES


def test_write_output_makes_replaced_output_newest(output, tmp_path):
    create_output(tmp_path / "second", OLD_FILES)
    for seconds, directory in enumerate([output, tmp_path / "second"]):
        os.utime(directory / "spwood.json", (seconds, seconds))
    create_output(output, NEW_FILES, force=True)
    assert list_outputs(tmp_path, "pictures")[-1] == output


@pytest.mark.parametrize("state", ["missing", "empty", "output"])
def test_write_output_refuses_second_writer_before_work(tmp_path, state):
    directory = tmp_path / "out"
    if state == "empty":
        directory.mkdir()
    elif state == "output":
        create_output(directory, OLD_FILES)

    def start_second_writer():
        with pytest.raises(SpwoodError, match="Another process is writing"):
            create_output(directory, OLD_FILES, True, fail_if_called)

    create_output(directory, NEW_FILES, True, start_second_writer)
    assert read_files(directory) == NEW_FILES
    assert list(tmp_path.iterdir()) == [directory]


def test_write_output_fills_empty_directory_without_touching_parent(tmp_path):
    """As a mount point with a read-only parent requires: no entry of the parent changes."""
    (tmp_path / "mount/lost+found").mkdir(parents=True)
    os.utime(tmp_path, (0, 0))
    create_output(tmp_path / "mount", NEW_FILES)
    create_output(tmp_path / "mount", OLD_FILES, force=True)
    assert read_files(tmp_path / "mount") == OLD_FILES
    assert tmp_path.stat().st_mtime == 0


def test_write_output_keeps_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for files in (OLD_FILES, NEW_FILES):
        create_output(Path(), files, force=True)
        assert read_files(Path()) == files


KILLED_WRITER = """
import os, sys
from pathlib import Path
from spwood_data.storage.output_directory import write_output
with write_output(Path("new"), "pictures", False) as (first, _):
    with write_output(Path("out"), "pictures", True) as (second, _):
        (first / "a.txt").touch(), (second / "a.txt").touch()
        os._exit(1)
"""


def test_write_output_removes_staging_of_killed_command_only(output, tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER], cwd=tmp_path)
    assert len(list(tmp_path.rglob("*staging/a.txt"))) == 2
    assert not (tmp_path / "new").exists()
    # The inner command runs while the outer one's staging directory is in use.
    create_output(tmp_path / "live", OLD_FILES, False, lambda: create_output(output, {}, True))
    assert read_files(tmp_path / "live") == OLD_FILES
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live", "out"]
    assert read_files(output) == {}


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, SystemExit], ids=["ctrl-c", "kill"])
@pytest.mark.parametrize("move_count", range(4))
def test_commit_directory_completes_after_interruption(output, monkeypatch, error_type, move_count):
    create_files(output, {"labels/mine.txt": "mine"})
    move, calls = output_directory._move_merging, []

    def interrupt_once(source, target):
        calls.append(source)
        if len(calls) == move_count + 1:
            assert not (output / "spwood.json").exists()
            raise error_type
        move(source, target)

    monkeypatch.setattr("spwood_data.storage.output_directory._move_merging", interrupt_once)
    with pytest.raises(error_type):
        create_output(output, NEW_FILES, force=True)
    assert (output / "spwood.json").exists() == (error_type is KeyboardInterrupt)
    with reserve_output(output, "pictures", True):
        pass
    assert read_files(output) == NEW_FILES | {"labels/mine.txt": "mine"}
    assert read_manifest(output)["files"] == list(NEW_FILES)


@pytest.mark.parametrize(
    "command",
    [
        lambda data, **options: convert(data, "dota", **options),
        lambda data, **options: tile(data, size=128, gap=0, **options),
    ],
    ids=["convert", "tile"],
)
def test_force_keeps_splits_and_notes_inside_output(synthetic_dataset, tmp_path, command):
    directory = command(synthetic_dataset / "val", out=tmp_path / "out").folder
    weaken(split(directory, sparse=50).folder, to="point")
    (directory / "images/notes.md").write_text("mine")
    expected = read_files(directory)
    command(synthetic_dataset / "val", out=directory, force=True)
    assert read_files(directory) == expected


def test_split_writes_reproducible_checksums(synthetic_dataset, tmp_path):
    first, second = (
        split(synthetic_dataset, sparse=50, out=tmp_path / name).folder for name in "ab"
    )
    assert (first / CHECKSUMS_FILE).read_bytes() == (second / CHECKSUMS_FILE).read_bytes()


def test_convert_refuses_tile_options_for_untiled_format(synthetic_dataset, tmp_path):
    with pytest.raises(SpwoodError, match='no effect with `to="coco"'):
        convert(synthetic_dataset, "coco", size=512, out=tmp_path / "out")


def test_write_output_names_kept_file_inside_obsolete_directory(output, caplog):
    create_files(output, {"obsolete/notes.md": "mine"})
    create_output(output, NEW_FILES, force=True)
    assert "Kept obsolete/notes.md in" in caplog.text
