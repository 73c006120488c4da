"""In every set-up, what is loading or waiting stays within the limits, and the limits change no batch."""

import sys
import time

import numpy as np
import psutil
import pytest
import torch
from mishaps import BOTH_MODES, notices
from setups import BATCH, COUNT, EACH_PLAN_WITH_WORKERS, WITH_WORKERS, content
from streams.sources import (
    Counting,
    loader_of,
)
from support import (
    MIB,
    Filled,
    Log,
    anonymous_bytes,
    assert_filled,
    assert_same,
    keep_all,
    numbers,
    shared_bytes,
    wait_until,
)
from torch.utils import data
from torch.utils.data import IterableDataset
from toys import Samples, Stream

from torchdata_ext import DataLoader
from torchdata_ext._system import heap

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*workers idle"),
]
NOTHING = 256 << 10  # the workers' status pages


@WITH_WORKERS
def test_a_consumer_that_waits_finds_the_budget_used_and_not_exceeded(setup):
    budget = 7 * MIB // 2  # three batches and a half, where three workers could have six or more
    loader = setup.loader(size=MIB // BATCH, workers=3, memory_budget=budget, prefetch_batches=COUNT)
    for step, batch in enumerate(loader):
        content([batch])
        del batch
        if step == 2:
            wait_until(lambda: loader.stats().bytes_in_flight >= 2 * MIB and shared_bytes() >= 2 * MIB)
            assert shared_bytes() <= budget + MIB + NOTHING  # the next batch is always admitted
    next_batch = 2 * MIB if "concurrency" in setup.options else MIB  # its samples wait beside its rows
    assert 2 * MIB <= loader.stats().epochs[0].peak_bytes_in_flight <= budget + next_batch


@EACH_PLAN_WITH_WORKERS
def test_prefetch_batches_limits_what_is_loaded_ahead_and_changes_no_batch(setup, tmp_path):
    loader, found = setup.loader(log := Log(tmp_path / "loaded"), prefetch_batches=2), []
    building = 0 if setup.is_indexed else 2  # each worker of a stream may be making one more
    for batch in loader:
        found += content([batch])
        assert len(log.lines()) <= BATCH * (len(found) + 2 + building)
    assert found == setup.unbroken()[0] and len(log.lines()) == COUNT
    assert loader.stats().epochs[0].peak_batches_in_flight == 2


@EACH_PLAN_WITH_WORKERS
def test_a_batch_larger_than_the_budget_loads_alone_with_one_warning(setup):
    loader = setup.loader(size=MIB // BATCH, memory_budget="256KiB")
    with notices() as said:
        assert [content(loader), content(loader)] == setup.unbroken()[:2]
    assert len(said) == 1 and "more than the whole memory_budget" in said[0]
    copies = 2 if "concurrency" in setup.options else 1  # there the samples count beside their batch
    assert MIB <= loader.stats().epochs[-1].peak_bytes_in_flight < copies * MIB + NOTHING


# ---- corners


def batches_of(count, sample_bytes, size=4):
    return numbers(count).shuffle().sharding_filter().map(Filled(sample_bytes)).batch(size).collate()


def pids(loader):
    return loader.reading_service.stats().worker_pids


def heap_above_its_parents(pid):
    """Unlike PSS, this leaves out inherited pages that it has copied, which depend on the tests before."""
    own, parents = (one.memory_info() for one in (psutil.Process(pid), psutil.Process(pid).parent()))
    return own.rss - own.shared - (parents.rss - parents.shared)


@BOTH_MODES
def test_a_consumer_that_stops_stays_within_the_budget(make_loader, mode):
    budget, batch_bytes = 70 * MIB, 16 * MIB
    pipe = batches_of(8000, MIB, size=16)
    loader = make_loader(pipe, num_workers=8, memory_budget=budget, prefetch_batches=100, mode=mode)
    batches = iter(loader)
    for _ in range(3):
        assert_filled(next(batches))

    def agrees():
        counted = loader.reading_service.stats().bytes_in_flight
        return counted >= 4 * batch_bytes and abs(shared_bytes() - counted) < MIB

    wait_until(agrees)
    assert shared_bytes() <= budget
    assert loader.reading_service.stats().epochs[0].peak_bytes_in_flight <= budget + batch_bytes
    for_each_worker = batch_bytes * (4 if mode == "replicas" else 1)
    assert sum(map(heap_above_its_parents, pids(loader))) < 8 * for_each_worker


@BOTH_MODES
def test_samples_that_suddenly_grow_do_not_burst_the_budget(make_loader, mode):
    pipe = numbers(120).sharding_filter().map(lambda i: np.zeros(4 * MIB if i >= 60 else 10, np.uint8))
    loader = make_loader(pipe, memory_budget="10MiB", prefetch_batches=50, mode=mode)
    assert [time.sleep(0.002) or len(item) for item in loader] == [10] * 60 + [4 * MIB] * 60
    allowed = (10 + 5 + 2 * 4) * MIB  # the budget, the next batch, and a sample for each worker
    assert loader.reading_service.stats().epochs[0].peak_bytes_in_flight <= allowed


def aligned_sample(index):
    return torch.full((MIB // 4,), float(index))


@pytest.mark.skipif(heap.GLIBC is None, reason="only glibc's heap is trimmed")
@pytest.mark.parametrize("size", [1, 4])
def test_a_workers_heap_does_not_grow_with_the_window(make_loader, size):
    pipe = numbers(400 * size).sharding_filter().map(aligned_sample).batch(size).collate()
    loader = make_loader(pipe, num_workers=1, memory_budget="512MiB", prefetch_batches=100)
    batches = iter(loader)
    next(batches)
    (pid,) = pids(loader)
    wait_until(lambda: loader.reading_service.stats().batches_in_flight >= 90)
    for _ in range(200):
        next(batches)
    assert anonymous_bytes(pid) - anonymous_bytes(psutil.Process(pid).ppid()) < 45 * MIB


def test_prefetch_factor_limits_what_is_loaded_ahead(tmp_path):
    log = Log(tmp_path / "loads")
    loader = DataLoader(Samples(log, 60), 2, num_workers=2, prefetch_factor=1)
    for taken, _ in enumerate(loader, 1):
        assert len(log.lines()) <= 2 * (taken + 2)
    assert loader.stats().prefetch_batches in (0, 2) and len(log.lines()) == 60


@pytest.mark.each_value_once
@pytest.mark.parametrize("mode", [None, "replicas"])
@pytest.mark.parametrize("kind", [Samples, Stream])
def test_nothing_is_read_further_ahead_than_under_torch(tmp_path, kind, mode):
    log = Log(tmp_path / "loaded")
    for steps, _ in enumerate(DataLoader(kind(log, 400), 1, num_workers=2, mode=mode), 1):
        wait_until(lambda steps=steps: len(log.lines()) >= min(steps + 2, 400))
        assert len(log.lines()) <= steps + 4


@pytest.mark.parametrize("shape", ["lanes", "head", "replicas"])
def test_nor_than_under_stock(make_loader, tmp_path, shape):
    log = Log(tmp_path / "loaded")
    pipe = (
        numbers(400).map(log).sharding_filter()
        if shape == "head"
        else numbers(400).sharding_filter().map(log)
    )
    for steps, _ in enumerate(make_loader(pipe.filter(keep_all) if shape == "replicas" else pipe), 1):
        assert len(log.lines()) <= steps + 30 + 3  # and one that each process is making


def test_a_batch_that_has_no_room_yet_waits_after_its_first_sample(tmp_path):
    log = Log(tmp_path / "loaded")

    def load(index):
        log(index)
        wait_until(lambda: len(log.lines()) >= 4)  # once a size is known, a late worker would get no batch
        return {**Filled(MIB)(index), "noise": torch.rand(())}

    def start(cls, **arguments):
        torch.manual_seed(0)
        return iter(cls(Samples(load), 4, num_workers=4, multiprocessing_context="fork", **arguments))

    batches = start(DataLoader, mode="torch", memory_budget=5 * MIB)
    wait_until(lambda: len(log.lines()) >= 4 + 3)
    time.sleep(0.1)
    assert len(log.lines()) <= 2 * 4 + 3  # the next batch, one that fits the budget, and three first samples
    assert_same(list(batches), list(start(data.DataLoader)))


class Large(IterableDataset):
    def __init__(self):
        self.table = np.ones(32 * MIB, np.uint8)

    def __iter__(self):
        for _ in range(2):
            yield np.full(MIB, self.table[::4096].sum() % 251, np.uint8)


def test_memory_does_not_grow_with_the_number_of_shards():
    peaks = []
    for count in (2, 64):
        loader = loader_of(Large(), 1, 2, num_shards=count, memory_budget="8MiB")
        peaks.append(max(anonymous_bytes(loader.stats().worker_pids[0]) for _ in loader))
        assert loader.stats().epochs[-1].peak_bytes_in_flight <= 8 * MIB
    assert peaks[1] < peaks[0] + 16 * MIB


class Uneven(Counting):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        return super().__getitem__(index), np.zeros(300_000 if index % 23 == 7 else 10, np.uint8)


def test_a_dataset_with_state_loads_in_order_when_the_budget_halts_a_worker():
    expected = [1000 * (index // 4 * 2 + index % 2 + 1) + index for index in range(400)]
    for budget in ("2MiB", "3MiB", "4MiB", "6MiB"):
        loader = loader_of(Uneven(), 2, 2, collate_fn=list, memory_budget=budget, prefetch_batches=16)
        assert [number for batch in loader for number, _ in batch] == expected
