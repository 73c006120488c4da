"""The rules of the layout that docs/architecture.md describes."""

import ast
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest

import torchdata_ext

ROOT = Path(torchdata_ext.__file__).parent
LAYERS = [
    "__init__ __main__ _moved cli _demo _run installation reading_service dataloader dataloader2",
    "datapipes",
    "monitor",
    "_integrations",
    "_loader",
    "_graph",
    "_epochs",
    "_plan",
    "_engine.consumer",
    "_engine.coordinator",
    "_engine.scheduling",
    "_engine.processes",
    "_engine.worker",
    "_engine",
    "_streams",
    "_report",
    "_samples",
    "_pipes",
    "_state",
    "_objects",
    "_rng",
    "_transport",
    "_calls",
    "_system",
    "_compat",
    "_borrowing",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
SOURCES = {".".join(p.relative_to(ROOT).with_suffix("").parts): p.read_text() for p in ROOT.rglob("*.py")}


def imported(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found


ALL_IMPORTS = {module: imported(source) for module, source in SOURCES.items()}
IMPORTS = {
    module: {name.partition(".")[2] for name in names if name.startswith("torchdata_ext.")} & SOURCES.keys()
    for module, names in ALL_IMPORTS.items()
}


def depth(module):
    """A file takes the layer of the innermost folder that is listed."""
    return DEPTH[max((name for name in DEPTH if f"{module}.".startswith(f"{name}.")), key=len)]


def test_no_layer_imports_one_above_it():
    assert "_system.shm" in IMPORTS["_transport.buffers"]
    assert not [(one, other) for one in IMPORTS for other in IMPORTS[one] if depth(other) < depth(one)]


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == SOURCES.keys()


def test_the_schedulers_read_no_clock_and_touch_no_socket():
    schedulers = [module for module in SOURCES if module.startswith("_engine.scheduling.")]
    schedulers += [f"_plan.lanes.{name}" for name in ("scheduler", "dispatcher")]
    schedulers += [f"_plan.pool.{name}" for name in ("scheduler", "bundles", "stragglers", "task_sizer")]
    for module in schedulers:
        assert not ALL_IMPORTS[module] & {"time", "socket", "select", "os", "threading"}, module
        assert not [other for other in IMPORTS[module] if other.startswith("_engine.processes")], module


@pytest.mark.parametrize(
    ("pattern", "places"),
    [
        (r"_getframe|inspect\.(stack|currentframe)", ["_compat.frames"]),
        (r"\bBuffer\(|\bClaim\(", ["_transport.buffers"]),
        (r"\.(get|set)_?state\(", ["_compat.random_compat", "_rng.generators", "_rng.twister"]),
    ],
    ids=["stack frames", "making buffers", "generators' states"],
)
def test_a_job_is_done_in_its_own_place(pattern, places):
    pattern = rf"(?<!generators)({pattern})"
    assert sorted(module for module, source in SOURCES.items() if re.search(pattern, source)) == places


def test_the_consumer_and_the_scheduler_share_no_lock():
    prefixes = (
        "_epochs.",
        "_graph.",
        "_loader.",
        "_engine.consumer.",
        "_engine.coordinator.",
        "_engine.processes.",
        "_transport.",
    )
    locks = re.compile(r"(?<!cuda\.)\b(R?Lock|Condition|Event|Semaphore|Queue)\(")
    assert locks.search(SOURCES["_engine.worker.connection"])
    assert not [
        name for name, source in SOURCES.items() if name.startswith(prefixes) and locks.search(source)
    ]


def test_no_two_classes_share_a_name():
    names = Counter(
        name for source in SOURCES.values() for name in re.findall(r"(?m)^class ([A-Z]\w*)", source)
    )
    assert names["Snapshot"] == 1 and [name for name, count in names.items() if count > 1] == []
