"""What a graph holds reaches spawned workers without a copy. Each start is slow, so a test checks much."""

import io
import multiprocessing
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import MIB, DieOnce, Log, StockLoader, anonymous_bytes, assert_same, numbers, shared_bytes
from torchdata.dataloader2 import MultiProcessingReadingService
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import SharedList
from torchdata_ext._system import mapped_files
from torchdata_ext._transport.memory_maps import MemoryMaps

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def inode_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode = line.split()[:5]
        start, end = (int(part, 16) for part in span.split("-"))
        if start <= address < end:
            return int(inode)


def inode_of(data):
    """Which file this process reads the data from, or 0."""
    if isinstance(data, SharedList):
        data = np.asarray(data._records.view)
    return inode_at(data.data_ptr() if isinstance(data, torch.Tensor) else data.ctypes.data)


class Rows(torch.utils.data.Dataset):
    def __init__(self, path, lists):
        self.rows = np.load(path, mmap_mode="r")
        self.lists = lists

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, int(self.rows[index, -1]), self.lists[-1][index], self.inodes()

    def inodes(self):
        return [inode_of(self.rows), inode_of(self.lists[0]), inode_of(self.lists[-1])]


def padded(records):
    return SharedList([*records, bytes(1 << 16)])


@pytest.fixture
def big_file(tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "große datei.npy", "w+", np.uint8, (200, MIB))
    rows[:, -1] = np.arange(200)
    return rows.filename


@pytest.fixture
def notebook_class(monkeypatch):
    cls = type("Record", (types.SimpleNamespace,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Record", cls, raising=False)
    return cls


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_service_copies_neither_a_memory_map_nor_shared_memory(
    make_loader, tmp_path, big_file, notebook_class, method
):
    # More lists than a fork server passes descriptors on, for one of the methods.
    lists = [padded([]) for _ in range(260 if method == "forkserver" else 1)]
    dataset = Rows(big_file, [*lists, padded(notebook_class(index=i) for i in range(8))])
    log, before = Log(tmp_path / "loads"), (anonymous_bytes(os.getpid()), shared_bytes([os.getpid()]))
    pipe = numbers(8).bounded_shuffle(MIB).sharding_filter().cached_map(lambda i: dataset[log(i)], MIB)
    if method == "spawn":  # the cache must outlive the worker
        pipe = pipe.map(DieOnce(tmp_path, {5}, key=lambda sample: sample[0]))
    loader = make_loader(pipe.bounded_prefetch(MIB), num_workers=1, multiprocessing_context=method)
    with pytest.warns(Warning, match="SIGKILL") if method == "spawn" else io.BytesIO():
        assert_same(sorted(loader), [dataset[index] for index in range(8)])
    assert_same(sorted(loader), [dataset[index] for index in range(8)])
    assert sorted(log.lines()) == list("01234567") and all(dataset.inodes())
    assert anonymous_bytes(os.getpid()) - before[0] < 50 * MIB
    assert shared_bytes([os.getpid()]) - before[1] < 10 * MIB


class Counted:
    """Can be pickled only while a process starts."""

    def __init__(self, dataset):
        self.dataset, self.calls = dataset, multiprocessing.get_context("spawn").Value("i")

    def __getstate__(self):
        multiprocessing.context.assert_spawning(self)
        return vars(self)

    def __call__(self, index):
        self.calls.value += 1
        return self.dataset[index]


def test_a_job_that_is_pickled_for_each_process_copies_nothing_either(make_loader, big_file):
    load = Counted(Rows(big_file, [padded(range(8))]))
    pipe = numbers(8).sharding_filter().cached_map(load, MIB)
    loader = make_loader(pipe, num_workers=1, multiprocessing_context="spawn")
    assert list(loader) == list(pipe) == [load.dataset[index] for index in range(8)]
    assert load.calls.value == 8


class Where:
    def __init__(self, shared, log):
        self.shared, self.log = shared, log

    def __call__(self, record):
        return self.log(record), inode_of(self.shared)


@pytest.mark.parametrize("kind", ["torch", "stock"])
@pytest.mark.torchdata_makes_cycles
def test_other_loaders_share_the_list_and_the_cache(tmp_path, kind):
    shared, log = padded(range(8))[:8], Log(tmp_path / "loads")
    cached = SequenceWrapper(shared).shuffle().sharding_filter().cached_map(Where(shared, log), MIB)
    pipe = cached.bounded_shuffle(MIB).bounded_prefetch(MIB)
    if kind == "torch":
        results = list(
            torch.utils.data.DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")
        )
    else:
        with StockLoader(pipe, reading_service=MultiProcessingReadingService(1, "forkserver")) as loader:
            results = list(loader)
    assert sorted(map(tuple, results)) == sorted(cached) == [(i, inode_of(shared)) for i in range(8)]
    assert len(log.lines()) == 8


def sent(value):
    class Pickler(pickle.Pickler):
        def reducer_override(self, obj):
            return maps.reduce(obj)

    maps, stream = MemoryMaps(), io.BytesIO()
    Pickler(stream, 5).dump(value)
    return stream.getvalue()


@pytest.fixture
def grid(tmp_path):
    np.arange(300 * 100, dtype="<i4").tofile(tmp_path / "grid")
    return tmp_path / "grid"


@pytest.mark.parametrize("listed", [True, False], ids=["Linux", "elsewhere"])
@pytest.mark.parametrize("mode", ["r", "r+", "w+"])
def test_every_view_of_a_memory_map_goes_by_path(grid, mode, listed, monkeypatch):
    if not listed:
        monkeypatch.setattr(mapped_files, "_MAPS", str(grid.with_name("missing")))
    whole = np.memmap(grid, "<i4", mode, 5000, (250, 100), "F")
    if mode == "w+":
        whole[:] = np.arange(100)
    views = [whole, whole[7:], whole.T, whole[::-3, 99:2:-2], np.asarray(whole)[5], whole.T.view(">u2")]
    expected, data = [view.copy() for view in views], sent(views)
    copies = pickle.loads(data)
    assert_same(copies, expected)
    assert len(data) < 2000 and {inode_of(view) for view in copies} == {inode_of(whole)}
    assert (copies[0].mode, copies[0].offset, copies[1][1:].filename) == (mode, 5000, whole.filename)
    assert [view.flags.writeable for view in copies] == [mode != "r"] * 6
    if mode != "r":
        copies[1][0, 0] = -1
        copies[1].flush()
        assert whole[7, 0] == -1


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mode", ["r", "c"])
def test_a_tensor_over_a_memory_map_goes_by_path(grid, mode):
    tensor = torch.from_numpy(np.memmap(grid, "<i4", mode, shape=(300, 100)))[10:, ::2].T
    data = sent(tensor)
    assert len(data) < 1000
    assert_same(pickle.loads(data), tensor)


def test_what_its_file_does_not_hold_is_copied(grid):
    changed, replaced = np.memmap(grid, "<i4", "c"), np.memmap(grid, "<i4", "r")
    assert len(sent(changed)) < 1000
    changed[0] = -1
    values = [changed, replaced.copy(), replaced + 1, replaced[:0], np.arange(9)[2:], torch.ones(9)[2:]]
    assert_same(pickle.loads(sent(values)), values)
    grid.with_name("new").write_bytes(bytes(replaced.nbytes))
    grid.with_name("new").rename(grid)
    assert_same(pickle.loads(sent(replaced)), replaced)


def test_a_file_that_changes_before_a_worker_starts_is_named(grid):
    mapped = np.memmap(grid, "<i4", "r+")
    data = sent(mapped)
    os.truncate(grid, 10)
    with pytest.raises(OSError, match="grid, which the graph has memory-mapped, was replaced or truncated"):
        pickle.loads(data)
    grid.unlink()
    with pytest.raises(FileNotFoundError, match="grid, which the graph has memory-mapped, is gone"):
        pickle.loads(data)
