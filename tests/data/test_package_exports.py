import ast
import subprocess
import sys
from pathlib import Path

import spwood_data


def test_getattr_resolves_the_names_that_type_checkers_see():
    tree = ast.parse(Path(spwood_data.__file__).read_text("utf-8"))
    expected = {
        alias.name: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("spwood_data.")
        for alias in node.names
    }
    assert {name: getattr(spwood_data, name).__module__ for name in spwood_data.__all__} == expected
    assert expected.keys() <= set(dir(spwood_data))
    assert not hasattr(spwood_data, "unknown_name")


def test_tile_defaults_import_without_numpy():
    script = "import sys, spwood_data.tiling.windows; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
