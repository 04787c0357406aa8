import ast
import subprocess
import sys
import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# The subpackages and modules of each package. Each imports only from those before it.
LAYERS = {
    "spwood_data": "errors formatting limits concurrency geometry images storage structures tiling "
    "formats sampling loading evaluation completion analysis visualization commands showing "
    "synthetic",
    "spwood_train": "config runtime modeling checkpoint inference deployment data preprocessing "
    "losses pseudo_labels optim engine commands",
}


@pytest.mark.parametrize(
    ("modules", "forbidden"),
    [
        ("spwood_cli.app", {"numpy", "torch"}),
        ("spwood_data spwood_data.visualization.drawing spwood_data.synthetic", {"torch", "typer"}),
    ],
)
def test_import_does_not_load_heavy_modules(modules, forbidden):
    code = f"import sys, {', '.join(modules.split())}; print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not forbidden & set(result.stdout.split())


def list_imports(path):
    """Return the dotted name of everything that a file imports, also inside functions."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return names


@pytest.mark.parametrize(
    ("package", "forbidden"),
    [
        ("spwood_data", {"spwood_train", "spwood_cli", "torch"}),
        ("spwood_train", {"spwood_cli", "typer", "rich"}),
    ],
)
def test_packages_import_in_one_direction(package, forbidden):
    paths = (ROOT / package).rglob("*.py")
    imported = {name.partition(".")[0] for path in paths for name in list_imports(path)}
    assert "numpy" in imported
    assert not imported & forbidden


@pytest.mark.parametrize("package", LAYERS)
def test_subpackages_import_only_earlier_layers(package):
    layers = LAYERS[package].split()
    paths_by_layer = defaultdict(list)
    for path in (ROOT / package).rglob("*.py"):
        paths_by_layer[path.relative_to(ROOT / package).parts[0].removesuffix(".py")].append(path)
    assert paths_by_layer.keys() == {"__init__", *layers}
    violations = [
        f"{path.relative_to(ROOT)} imports {name}"
        for index, layer in enumerate(layers)
        for path in paths_by_layer[layer]
        for name in list_imports(path)
        if name.split(".")[0] == package
        and name.partition(".")[2].split(".")[0] not in layers[: index + 1]
    ]
    assert not violations, "\n".join(violations)


def test_pyproject_lists_every_package():
    """An editable install hides a package that a wheel would lack."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]
    directories = {
        "spwood_cli": "cli",
        "spwood_data": "spwood_data",
        "spwood_train": "spwood_train",
    }
    expected = {
        ".".join([package, *path.parent.relative_to(ROOT / directory).parts])
        for package, directory in directories.items()
        for pattern in ("*.py", *listed["package-data"]["*"])
        for path in (ROOT / directory).rglob(pattern)
    }
    assert set(listed["packages"]) == expected


def test_main_exits_silently_after_importing_torch():
    code = "import torch._dynamo; from spwood_cli.app import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
