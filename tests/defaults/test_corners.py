"""Where the defaults meet `worker_init_fn`, errors, `break` and batches out of order."""

import itertools
import multiprocessing
import random
import time

import numpy as np
import pytest
import torch
from mishaps import At, kill, notices, sleep_for_ever, until_error
from support import wait_until
from torch.utils import data

from defaults.fronts import Indexed, KeepsItsPlace, Stream, make, rows
from defaults.test_resuming import SavesItsPlace, resumed, take
from torchdata_ext import DataLoader, WorkerError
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
    assert sorted(epoch(resumed(build(DataLoader), ours.state_dict()), 3)) == list(range(8))


class Shard:
    def __init__(self, number):
        self.first = 4 * number


class KeepsAShardOpen(Indexed):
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


def test_after_a_timeout_a_stream_with_a_state_goes_on(tmp_path):
    stream = SavesItsPlace(At(14, sleep_for_ever, tmp_path / "met"), 40)
    loader = make("persistent", stream, 1, 1, timeout=2)
    assert rows(until_error(loader, WorkerError)[0]) + rows(loader) == list(range(40))


def test_out_of_order_the_free_worker_gets_the_batches():
    is_far = multiprocessing.Event()
    dataset = Indexed(At(0, lambda: wait_until(is_far.is_set)))
    batches = iter(DataLoader(dataset, num_workers=2, in_order=False))
    first = take(batches, 20)
    is_far.set()
    assert sorted(first + rows(batches)) == list(range(40))


def test_a_break_during_a_slow_sample_costs_the_service_no_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(teardown, "STOP_GRACE_S", 0.1)
    slow = At(2, lambda: time.sleep(1.5), tmp_path / "met")
    loader = make("service", Indexed(lambda index: slow(index) + np.random.default_rng().random()), 1)
    for _ in loader:
        pids = loader.stats().worker_pids
        slow.pid()
        break
    assert list(map(int, rows(loader))) == list(range(40)) and loader.stats().worker_pids == pids
    loader.shutdown()


class EndsInOneWorker(KeepsItsPlace):
    def __iter__(self):
        return super().__iter__() if data.get_worker_info().id else iter(())


@pytest.mark.parametrize("step_s", [0, 0.02])
@pytest.mark.parametrize("limits", [{}, {"prefetch_batches": 2}, {"memory_budget": 1}], ids=str)
@pytest.mark.filterwarnings("ignore:.*budget")
def test_what_a_break_skips_depends_on_neither_timing_nor_limits(step_s, limits):
    def epochs(loader):
        return [[(time.sleep(step_s), row) for row in itertools.islice(loader, 10)] for _ in range(3)]

    arguments = {"num_workers": 2, "persistent_workers": True}
    expected = epochs(data.DataLoader(EndsInOneWorker(length=400), None, **arguments))
    assert epochs(DataLoader(EndsInOneWorker(length=400), None, **arguments, **limits)) == expected


class StartsAgainAtItsEnd(SavesItsPlace):
    def __iter__(self):
        yield from super().__iter__()
        self.place = 0


@pytest.mark.parametrize("mishap", ["kill", "resume"])
def test_draws_go_on_after_an_epoch_in_which_a_worker_has_drawn_nothing(mishap):
    whole, first, second = (
        make("persistent", StartsAgainAtItsEnd(lambda _: random.random(), 4), 1, 1) for _ in range(3)
    )
    for loader in (whole, first):
        assert len(take(loader, 2)) == 2 and not rows(loader)
    with notices():
        kill(*first.stats().worker_pids if mishap == "kill" else ())
        assert rows(first if mishap == "kill" else resumed(second, first.state_dict())) == rows(whole)


class RaisesOnce:
    def __iter__(self):
        return map({index: [index] for index in range(14) if index != 6}.__getitem__, range(14))


@pytest.mark.parametrize("steps", [2, 3, 4, 7])
def test_a_resume_neither_repeats_nor_forgets_a_samplers_exception(steps):
    def outcomes(batches, count=None):
        def step():
            try:
                return int(next(batches, -1))
            except KeyError:
                return "error"

        return list(itertools.islice(iter(step, -1), count))

    whole, first, second = (
        DataLoader(range(14), batch_sampler=RaisesOnce(), num_workers=2) for _ in range(3)
    )
    before = outcomes(iter(first), steps)
    assert before + outcomes(iter(resumed(second, first.state_dict()))) == outcomes(iter(whole))


def test_a_death_that_ends_the_loading_after_a_break_is_told(tmp_path):
    die = At(3, lambda: (time.sleep(0.3), kill(multiprocessing.current_process().pid)), tmp_path / "met")
    loader = make("persistent", Indexed(die), 1, max_restarts=0)
    with notices() as said:
        take(loader, 1)
        assert rows(loader) == list(range(40))
    assert len(said) == 1 and "max_restarts=0" in said[0]


class Node:
    pass


def ring():
    one, other = Node(), Node()
    one.neighbours, other.neighbours = {other}, {one}
    return one


@pytest.mark.parametrize("value", [ring, lambda: [10**5000], lambda: torch.empty(3, device="meta")])
@pytest.mark.parametrize("kind", [Indexed, Stream])
def test_odd_samples_can_be_digested(kind, value):
    loader = DataLoader(kind(lambda _: value(), 2), 1, num_workers=1, collate_fn=list)
    assert [type(batch[0]) for batch in loader] == [type(value())] * 2
