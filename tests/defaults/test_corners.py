"""Where the defaults meet `worker_init_fn`, errors, `break` and batches out of order."""

import itertools
import multiprocessing
import random
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from mishaps import At
from setups import make, rows, take
from support import restored, wait_until
from torch.utils import data
from toys import CountsAtItsEnd, KeepsItsPlace, Samples, Stream

from torchdata_ext import DataLoader, from_dataset
from torchdata_ext._engine.coordinator import teardown


class ShufflesItsFiles(data.IterableDataset):
    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, epoch):
        self.files = random.Random(epoch).sample(range(8), 8)

    def __iter__(self):
        return iter(self.files)


def bind_own_files(worker):
    info = data.get_worker_info()
    info.dataset.files = info.dataset.files[worker :: info.num_workers]


def drop_other_files(worker):
    del data.get_worker_info().dataset.files[1 - worker :: 2]


@pytest.mark.each_value_once
@pytest.mark.parametrize("divide", [bind_own_files, drop_other_files])
@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_never_undoes_how_worker_init_fn_has_divided_the_data(divide, persistent):
    def build(cls):
        arguments = {"num_workers": 2, "worker_init_fn": divide, "persistent_workers": persistent}
        return cls(ShufflesItsFiles(), None, **arguments)

    def epoch(loader, number):
        loader.dataset.set_epoch(number)
        return list(loader)

    ours, torchs = build(DataLoader), build(data.DataLoader)
    assert [epoch(ours, n) for n in range(3)] == [epoch(torchs, n) for n in range(3)]
    assert sorted(epoch(restored(build(DataLoader), ours.state_dict()), 3)) == list(range(8))


class Shard:
    def __init__(self, number):
        self.first = 4 * number


class KeepsAShardOpen(Samples):
    epoch = number = shard = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        if self.number != index // 4:
            self.number, self.shard = index // 4, Shard(index // 4)
        return 100 * self.epoch + self.shard.first + index % 4


def test_a_look_at_a_sample_between_epochs_changes_no_item():
    loader = make("persistent", dataset := KeepsAShardOpen(length=12))
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert rows(loader) == list(range(100 * epoch, 100 * epoch + 12))
        assert dataset[0] == 100 * epoch


def test_out_of_order_the_free_worker_gets_the_batches():
    is_far = multiprocessing.Event()
    dataset = Samples(At(0, lambda: wait_until(is_far.is_set)), 40)
    batches = iter(DataLoader(dataset, num_workers=2, in_order=False))
    first = take(batches, 20)
    is_far.set()
    assert sorted(first + rows(batches)) == list(range(40))


def test_a_break_during_a_slow_sample_costs_the_service_no_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(teardown, "STOP_GRACE_S", 0.1)
    slow = At(2, lambda: time.sleep(1.5), tmp_path / "met")
    loader = make("service", Samples(lambda index: slow(index) + np.random.default_rng().random(), 40), 1)
    for _ in loader:
        pids = loader.stats().worker_pids
        slow.pid()
        break
    assert list(map(int, rows(loader))) == list(range(40)) and loader.stats().worker_pids == pids
    loader.shutdown()


class EndsInOneWorker(KeepsItsPlace):
    def __iter__(self):
        return super().__iter__() if data.get_worker_info().id else iter(())


@pytest.mark.each_value_once
@pytest.mark.parametrize("step_s", [0, 0.02])
@pytest.mark.parametrize("limits", [{}, {"prefetch_batches": 2}, {"memory_budget": 1}], ids=str)
@pytest.mark.filterwarnings("ignore:.*budget")
def test_what_a_break_skips_depends_on_neither_timing_nor_limits(step_s, limits):
    def epochs(loader):
        return [[(time.sleep(step_s), row) for row in itertools.islice(loader, 10)] for _ in range(3)]

    arguments = {"num_workers": 2, "persistent_workers": True}
    expected = epochs(data.DataLoader(EndsInOneWorker(int, 400), None, **arguments))
    assert epochs(DataLoader(EndsInOneWorker(int, 400), None, **arguments, **limits)) == expected


class Node:
    pass


def ring():
    one, other = Node(), Node()
    one.neighbours, other.neighbours = {other}, {one}
    return one


@pytest.mark.parametrize("value", [ring, lambda: [10**5000], lambda: torch.empty(3, device="meta")])
@pytest.mark.parametrize("kind", [Samples, Stream])
def test_odd_samples_can_be_digested(kind, value):
    loader = DataLoader(kind(lambda _: value(), 2), 1, num_workers=1, collate_fn=list)
    assert [type(batch[0]) for batch in loader] == [type(value())] * 2


class CountsAtItsStart(CountsAtItsEnd):
    def __iter__(self):
        info, self.passes = data.get_worker_info(), self.passes + 1
        yield from random.Random(self.passes).sample(range(96), 96)[info.id :: info.num_workers]


@pytest.mark.parametrize("front", ["auto", "torch", "service"])
def test_a_worker_that_wakes_after_a_break_still_starts_its_stream(make_loader, front):
    arguments = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    if front == "service":
        loader = make_loader(from_dataset(CountsAtItsStart()).batch(4).collate(), num_workers=2)
    else:
        loader = DataLoader(CountsAtItsStart(), mode=front, **arguments)
    list(loader)
    late = psutil.Process(loader.stats().worker_pids[1])
    late.suspend()
    waking = threading.Timer(0.5, late.resume)
    waking.start()
    next(iter(loader))
    found = rows(loader)
    waking.join()

    torchs = data.DataLoader(CountsAtItsStart(), **arguments)
    list(torchs), next(iter(torchs))
    assert found == rows(torchs)
