"""Other versions of torch and torchdata, each in a process of its own.

`make test` installs the other torchdatas under `sys.prefix/other`.
"""

import sys
from pathlib import Path

import pytest
from support import run_script

WORKS = """
import torchdata_ext
from torchdata.dataloader2 import DataLoader2 as StockLoader
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.map import SequenceWrapper

def epochs(cls, service):
    indexed = SequenceWrapper(range(10)).shuffle()
    pipe = IterableWrapper(range(10)).shuffle().concat(indexed).sharding_filter().map(abs).batch(1).collate()
    with cls(pipe, reading_service=service) as loader:
        loader.seed(3)
        stale = iter(loader)
        next(stale)
        batches = iter(loader)
        try:
            next(stale)
        except RuntimeError:
            batches.limit(4)
        first = list(batches)
        batches.limit(None)
        batches.resume()
        return [[batch.item() for batch in part] for part in (first, batches, loader)]

def check():
    expected = epochs(StockLoader, torchdata_ext.MemoryAwareReadingService(0))
    assert len(expected[0]) == 4
    assert sorted(expected[0] + expected[1]) == sorted(expected[2]) == sorted([*range(10)] * 2)
    for cls in (StockLoader, torchdata_ext.DataLoader2):
        for mode in ("pooled", "replicas"):
            assert epochs(cls, torchdata_ext.MemoryAwareReadingService(2, "fork", mode=mode)) == expected

check()
"""


def beside(version):
    folder = Path(sys.prefix, "other", f"torchdata-{version}")
    if not folder.is_dir():
        pytest.skip(f"{folder} is missing; `make test` installs it")
    return {"PYTHONPATH": str(folder)}


def test_a_torch_without_routed_decoder_and_a_reload(tmp_path):
    before = """
import torch.utils.data.datapipes.iter as pipes
vars(pipes).pop("RoutedDecoder", None)
"""
    after = """
import importlib, sys
try:
    pipes.RoutedDecoder(IterableWrapper([]))
except NotImplementedError as error:
    print(error)

names = list(torchdata_ext.__all__)
importlib.reload(torchdata_ext)
assert torchdata_ext.__all__ == names
for name in [name for name in sys.modules if name.partition(".")[0] == "torchdata_ext"]:
    del sys.modules[name]  # so that every module runs again, on a torch that remembers the first time
import torchdata_ext
check()
"""
    error = run_script(tmp_path, before + WORKS + after)
    assert "has no RoutedDecoder" in error and ".map(your_function)" in error


def test_the_pure_wheel_of_torchdata_0_7_1(tmp_path):
    source = WORKS + "import torchdata; print(torchdata.__version__)"
    assert run_script(tmp_path, source, env=beside("0.7.1")).startswith("0.7.1")


def test_beside_a_torchdata_without_dataloader2_only_its_names_are_missing(tmp_path):
    source = """
    import torchdata_ext
    from torchdata_ext import *

    assert issubclass(WorkerError, RuntimeError)
    assert not hasattr(torchdata_ext, "NoSuchName")
    for statement in (
        "from torchdata_ext import DataLoader2",
        "torchdata_ext.MemoryAwareReadingService",
        "import torchdata_ext.reading_service",
    ):
        try:
            exec(statement)
        except ImportError as error:
            print(error)
    """
    lines = run_script(tmp_path, source, env=beside("0.11.0")).splitlines()
    names = ["DataLoader2", "MemoryAwareReadingService", "MemoryAwareReadingService"]
    for name, line in zip(names, lines, strict=True):
        assert line.startswith(f"torchdata_ext.{name} needs DataLoader2")
        assert "torchdata 0.11.0" in line
        assert line.endswith("pip install 'torchdata>=0.6.1,<0.10'")
