import copy
import json
from pathlib import Path

import pytest

from spwood_data import SpwoodError
from spwood_data.storage.manifest import read_manifest

STORED_OUTPUTS = Path(__file__).parents[2] / "format-1"
OPTIONAL_KEYS = {"weakened", "options.val"}


@pytest.mark.parametrize("name", ["split", "run"])
@pytest.mark.parametrize("fault", ["missing", "mistyped"])
def test_read_manifest_names_every_damaged_key(tmp_path, name, fault):
    original = read_manifest(STORED_OUTPUTS / name)
    sections = [key for key in ("options", "counts", "weakened") if key in original]
    keys = [*original, *(f"{section}.{key}" for section in sections for key in original[section])]
    for key in set(keys) - (OPTIONAL_KEYS if fault == "missing" else set()):
        manifest = copy.deepcopy(original)
        section, _, field = key.rpartition(".")
        parent = manifest[section] if section else manifest
        del parent[field]
        if fault == "mistyped":
            parent[field] = [[]]
        (tmp_path / "spwood.json").write_text(json.dumps(manifest))
        with pytest.raises(SpwoodError, match=rf"spwood\.json is damaged: the key '{key}'"):
            read_manifest(tmp_path)


@pytest.mark.parametrize("text", ["", "[]", "null", '{"format": 1, "type": "tiling"}'])
def test_read_manifest_reports_damage_in_one_line(tmp_path, text):
    (tmp_path / "spwood.json").write_text(text)
    with pytest.raises(SpwoodError, match=r"\A.*is damaged.*\Z"):
        read_manifest(tmp_path)
