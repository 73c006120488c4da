"""Outside a pool, a dead worker's successor is checked: the run goes on unchanged, or ends in an error."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
from mishaps import At, die, kill, notices, until_error
from streams.sources import Restarting, Rows
from support import Log
from torch.utils import data

from defaults.fronts import (
    FRONTS,
    Dies,
    FromEntropy,
    Indexed,
    KeepsItsPlace,
    Leaks,
    Mixes,
    PopsAQueue,
    Stream,
    make,
    noisy,
    rows,
)
from torchdata_ext import WorkerError, install
from torchdata_ext._engine.coordinator import supervisor

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")
EVERY_FRONT = pytest.mark.parametrize("front", FRONTS)
STREAM_FRONTS = pytest.mark.parametrize("front", ["new workers", "persistent", "service", "service, head"])
STAYING = pytest.mark.parametrize("front", ["persistent", "service"])
KINDS = {"indexed": Indexed, "stream": Stream, "state": lambda load: Rows(read=load)}


def epochs(loader, count=3, before=lambda epoch: None):
    try:
        return [(before(epoch), rows(loader))[1] for epoch in range(count)]
    finally:
        loader.shutdown()


@pytest.mark.parametrize(
    ("front", "mode"), [*((front, None) for front in FRONTS), ("persistent", "torch"), ("service", "torch")]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("epoch", "victims"), [(0, {0, 21}), (1, {1, 39})], ids=["first epoch", "second epoch"]
)
def test_a_death_in_any_epoch_changes_no_batch(tmp_path, front, mode, kind, epoch, victims):
    load = Dies(tmp_path, victims)
    expected = epochs(make(front, KINDS[kind](noisy), mode=mode))
    # A successor that is let go after one batch must not get as far as the second victim.
    loader = make(front, KINDS[kind](load), mode=mode, prefetch_batches=4)
    with notices() as said:
        assert epochs(loader, before=lambda number: number == epoch and load.armed.touch()) == expected
    assert len(said) == loader.stats().restarts == 2 and all("starts afresh" in text for text in said)


@STAYING
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [None, 3], ids=["after the end", "after a break"])
def test_nor_does_one_between_epochs(front, kind, steps):
    def run(dies):
        loader = make(front, Restarting(read=noisy) if kind == "state" else KINDS[kind](noisy))
        first = rows(itertools.islice(loader, steps))
        kill(*loader.stats().worker_pids[:dies])
        return first, epochs(loader, 2)

    assert run(2) == run(0)


def test_a_successor_loads_one_delivered_batch_again_and_no_more(tmp_path):
    log, load = Log(tmp_path / "loaded"), Dies(tmp_path, {30})
    load.armed.touch()
    epochs(make("new workers", Indexed(lambda index: log(int(load(index)))), 1), 1)
    assert sorted(map(int, log.lines())) == sorted([*range(40), 28])


class OwnsAGenerator(Indexed):
    def __init__(self, load):
        self.load, self.length, self.rng = load, 40, np.random.default_rng(0)

    def __getitem__(self, index):
        return self.load(index) + self.rng.random()


@EVERY_FRONT
def test_if_that_differs_the_whole_epoch_so_far_is_tried(tmp_path, front):
    load = Dies(tmp_path, {30})
    expected = epochs(make(front, OwnsAGenerator(load)))
    load.armed.touch()
    assert epochs(make(front, OwnsAGenerator(load))) == expected


def error_of(loader):
    try:
        return until_error(loader, WorkerError)
    finally:
        loader.shutdown()


@STREAM_FRONTS
@pytest.mark.parametrize("kind", [FromEntropy, PopsAQueue])
@pytest.mark.parametrize("call", [0, 13], ids=["in its first batch", "later"])
def test_a_stream_that_cannot_be_repeated_ends_in_an_error(tmp_path, front, kind, call):
    calls, at = itertools.count(), At(call, die, tmp_path / "died")
    before, text = error_of(make(front, kind(lambda row: (at(next(calls)), row)[1], 200), 4, workers=1))
    assert "state_dict()" in text and "exact_resume=False" in text
    assert len(set(rows(before))) == len(rows(before))


@STREAM_FRONTS
def test_unless_exact_resume_is_off(tmp_path, front):
    calls, at = itertools.count(), At(13, die, tmp_path / "died")
    loader = make(front, FromEntropy(lambda row: (at(next(calls)), row)[1]), 4, workers=1, exact_resume=False)
    with notices() as said:
        assert len(epochs(loader, 1)[0]) == 40
    assert len(said) == 2 and "lost or repeated" in said[1]


@STAYING
@pytest.mark.parametrize("kind", [Mixes, KeepsItsPlace])
def test_so_does_a_death_between_epochs_if_the_worker_had_kept_something(front, kind):
    loader = make(front, kind() if kind is Mixes else kind(length=4000), 4)
    for _ in range(2):
        list(itertools.islice(loader, 24))
    kill(loader.stats().worker_pids[0])
    assert "a new one cannot take its place" in until_error(loader, WorkerError)[1]
    assert next(iter(loader)) is not None
    loader.shutdown()


def test_a_difference_in_one_byte_of_a_streams_large_batch_is_seen(tmp_path):
    def load(row):
        sample = np.zeros(100_003, np.uint8)
        sample[50_001] = (tmp_path / "died").exists()
        At(6, die, tmp_path / "died")(row)
        return sample

    assert "gave other items" in error_of(make("new workers", Stream(load), workers=1))[1]


class Locks(Indexed):
    def __init__(self, marker):
        self.lock, self.at, self.length = multiprocessing.Lock(), At(9, die, marker), 40

    def __getitem__(self, index):
        with self.lock:
            return self.at(index)


@pytest.mark.parametrize("front", ["new workers", "persistent", "service", "pooled", "installed"])
def test_a_death_while_holding_a_lock_is_an_error_and_no_hang(tmp_path, monkeypatch, front):
    monkeypatch.setattr(supervisor, "_STALL_S", 0.5)
    monkeypatch.setattr(supervisor, "_STALL_BATCHES", 1)
    if front == "installed":
        with install():
            text = until_error(data.DataLoader(Locks(tmp_path / "died"), 2, num_workers=2), WorkerError)[1]
    else:
        text = error_of(make(front, Locks(tmp_path / "died"), mode="pooled" if front == "pooled" else None))[
            1
        ]
    assert "held a lock" in text and "in __getitem__" in text


# ---- growth


def renewals(loader):
    with notices() as said:
        found = epochs(loader)
    return found, loader.stats().restarts, said


@pytest.mark.parametrize("front", ["service", "service, replicas"])
@pytest.mark.parametrize("mode", [None, "torch"])
def test_the_service_replaces_a_worker_that_keeps_growing_and_loads_nothing_on_trial(tmp_path, front, mode):
    log, leaks = Log(tmp_path / "loaded"), Leaks(24)
    found, restarts, said = renewals(
        make(front, Indexed(lambda index: noisy(log(leaks(index))), 80), mode=mode)
    )
    assert found == epochs(make(front, Indexed(noisy, 80), mode=mode)) and len(log.lines()) == 240
    assert restarts >= 2 and len(said) == 1 and "keeps growing" in said[0]


@pytest.mark.parametrize("kind", ["indexed", "state"])
def test_a_data_loader_does_only_for_a_limit_that_was_passed_and_its_draws_go_on(kind):
    leaks = Leaks()
    dataset, expected = (
        KINDS[kind](lambda row: noisy(leaks(row))),
        epochs(make("persistent", KINDS[kind](noisy))),
    )
    assert renewals(make("persistent", dataset)) == (expected, 0, [])
    found, restarts, _ = renewals(make("persistent", dataset, worker_memory_limit="8MiB"))
    assert found == expected and restarts >= 3


@STAYING
def test_the_worker_of_a_stream_without_a_state_stays(front):
    class ByItsPasses(Stream):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return iter(random.Random(self.passes).sample(list(super().__iter__()), 20))

    found, restarts, said = renewals(make(front, ByItsPasses(Leaks()), worker_memory_limit="8MiB"))
    assert found == epochs(make(front, ByItsPasses())) and not restarts
    assert len(said) == 1 and "is not replaced" in said[0]
