"""Imports point one way, as docs/architecture.md lists them."""

import ast
import graphlib
from pathlib import Path

import torchdata_ext

ROOT = Path(torchdata_ext.__file__).parent
LAYERS = [
    "__init__ __main__ cli _demo reading_service dataloader dataloader2",
    "datapipes",
    "monitor",
    "_epochs",
    "_engine",
    "_plan",
    "_transport",
    "_system",
    "_compat _lightning",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
FILES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}


def imported(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            found |= {name.partition(".")[2] for name in names if name.startswith("torchdata_ext.")}
    return found & FILES.keys()


IMPORTS = {module: imported(path) for module, path in FILES.items()}


def test_no_layer_imports_one_above_it():
    def depth(module):
        return DEPTH[module.partition(".")[0]]

    assert "_system.shm" in IMPORTS["_transport.pool"]
    assert not [(one, other) for one in IMPORTS for other in IMPORTS[one] if depth(other) < depth(one)]


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == FILES.keys()
