import pytest

from spwood_data import SpwoodError
from spwood_data.storage.output_file import write_output_file


def create_file(path, text, before_commit=lambda: None):
    with write_output_file(path, "spwood", force=True) as staging:
        staging.write_text(text)
        before_commit()


def test_write_output_file_replaces_only_unedited_file(tmp_path):
    path = tmp_path / "table.csv"
    create_file(path, "spwood 1")
    create_file(path, "spwood 2")
    assert path.read_text() == "spwood 2"
    with pytest.raises(SpwoodError, match=r"table\.csv has been edited"):
        create_file(path, "spwood 3", lambda: path.write_text("spwood 4"))
    with pytest.raises(SpwoodError, match=r"table\.csv has been edited"):
        create_file(path, "spwood 3", lambda: pytest.fail("The work started."))
    assert path.read_text() == "spwood 4"


def test_write_output_file_refuses_file_without_checksum(tmp_path):
    (tmp_path / "table.csv").write_text("spwood 1")
    with pytest.raises(SpwoodError, match=r"0\.3\.0.*Delete it"):
        create_file(tmp_path / "table.csv", "spwood 2")


def test_write_output_file_refuses_second_writer(tmp_path):
    def start_second_writer():
        with pytest.raises(SpwoodError, match="Another process"):
            create_file(tmp_path / "table.csv", "spwood 2")

    create_file(tmp_path / "table.csv", "spwood 1", start_second_writer)
    assert (tmp_path / "table.csv").read_text() == "spwood 1"
