"""Outside a pool, a dead worker's successor is checked: the run goes on unchanged, or ends in an error."""

import itertools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
from mishaps import At, die, kill, notices, until_error
from setups import FRONTS, epochs_of, make, rows, take
from streams.sources import Restarting
from support import (
    DieOnce,
    Log,
    wait_until,
)
from torch.utils import data
from toys import (
    KINDS,
    CountsAtItsEnd,
    Dies,
    FromEntropy,
    KeepsItsPlace,
    Mixes,
    PopsAQueue,
    Samples,
    Stream,
    noisy,
)

from promises.stateless import Shuffled, of_losses, reader_of
from torchdata_ext import DataLoader, WorkerError

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")
EVERY_FRONT = pytest.mark.parametrize("front", FRONTS)
STREAM_FRONTS = pytest.mark.parametrize("front", ["new workers", "persistent", "service", "service, head"])
STAYING = pytest.mark.parametrize("front", ["persistent", "service"])


@pytest.mark.each_value_once
@pytest.mark.parametrize(("front", "mode"), [("persistent", None), ("service", None), ("service", "torch")])
@pytest.mark.parametrize("kind", ["stream", "state"])
def test_a_streams_worker_may_die_in_a_later_epoch(tmp_path, front, mode, kind):
    load = Dies(tmp_path, {1, 39})
    expected = epochs_of(make(front, KINDS[kind](noisy), mode=mode))
    # A successor that is let go after one batch must not get as far as the second victim.
    loader = make(front, KINDS[kind](load), mode=mode, prefetch_batches=4)
    assert epochs_of(loader, before=lambda number: number == 1 and load.armed.touch()) == expected
    assert loader.stats().restarts == 2


@pytest.mark.each_value_once
@STAYING
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [None, 3], ids=["after the end", "after a break"])
def test_a_death_between_epochs_changes_no_batch_also_after_a_break(front, kind, steps):
    def run(dies):
        loader = make(front, Restarting(read=noisy) if kind == "state" else KINDS[kind](noisy))
        first = rows(itertools.islice(loader, steps))
        kill(*loader.stats().worker_pids[:dies])
        return first, epochs_of(loader, 2)

    assert run(2) == run(0)


def test_a_successor_loads_one_delivered_batch_again_and_no_more(tmp_path):
    log, load = Log(tmp_path / "loaded"), Dies(tmp_path, {30})
    load.armed.touch()
    epochs_of(make("new workers", Samples(lambda index: log(int(load(index))), 40), 1), 1)
    assert sorted(map(int, log.lines())) == sorted([*range(40), 28])


class OwnsAGenerator(Samples):
    def __init__(self, load):
        self.load, self.length, self.rng = load, 40, np.random.default_rng(0)

    def __getitem__(self, index):
        return self.load(index) + self.rng.random()


@EVERY_FRONT
def test_if_that_differs_the_whole_epoch_so_far_is_tried(tmp_path, front):
    load = Dies(tmp_path, {30})
    expected = epochs_of(make(front, OwnsAGenerator(load)))
    load.armed.touch()
    assert epochs_of(make(front, OwnsAGenerator(load))) == expected


def error_of(loader):
    try:
        return until_error(loader, WorkerError)
    finally:
        loader.shutdown()


@pytest.mark.each_value_once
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
    loader = make(
        front, FromEntropy(lambda row: (at(next(calls)), row)[1], 40), 4, workers=1, exact_resume=False
    )
    with notices() as said:
        assert len(epochs_of(loader, 1)[0]) == 40
    assert len(said) == 2 and "lost or repeated" in said[1]


@pytest.mark.each_value_once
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

    assert "gave other items" in error_of(make("new workers", Stream(load, 40), workers=1))[1]


class DiesLate(DieOnce):
    def __init__(self, folder):
        super().__init__(folder, {30}, self.count)
        self.counter = itertools.count()

    def count(self, item):
        return self.number

    def __call__(self, item):
        self.number = next(self.counter)
        return super().__call__(item)


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", ["DataLoader", "head", "replicas"])
@pytest.mark.parametrize("seed", [None, 1], ids=["entropy", "seeded"])
def test_a_replaced_workers_stream_is_whole_or_warned_of_without_exact_resume(tmp_path, front, seed):
    with notices() as said:
        found = rows(reader_of(Shuffled(seed, DiesLate(tmp_path)), front, exact_resume=False))
    assert len(found) == 96 and len(of_losses(said)) == len(said) - 1 == (seed is None)
    assert seed is None or sorted(found) == list(range(96))


class CountsItsEpochs(data.IterableDataset):
    def __init__(self, leak=0):
        self.passes, self.leak = 0, leak

    def order(self):
        self.passes += 1
        return random.Random(self.passes).sample(range(96), 96)

    def __iter__(self):
        info = data.get_worker_info()
        LEAKED.append(np.ones(self.leak, np.uint8))
        return iter(self.order()[info.id :: info.num_workers])


LEAKED = []


class ShufflesInSetEpoch(CountsItsEpochs):
    def __init__(self):
        self.items, self.leak = list(range(96)), 0

    def order(self):
        return self.items

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.items)


@pytest.mark.pairwise
@pytest.mark.parametrize("kind", [CountsItsEpochs, ShufflesInSetEpoch])
@pytest.mark.parametrize("front", ["DataLoader", "replicas"])
@pytest.mark.parametrize("earlier", [1, 2])
@pytest.mark.parametrize("steps", [None, 6], ids=["between epochs", "in mid-epoch"])
def test_a_stream_with_state_of_its_own_outlives_a_death_only_if_a_replay_rebuilds_that(
    kind, front, earlier, steps
):
    loader, whole = (
        reader_of(kind(), front, between_epochs="release", hooks=True, prefetch_batches=2) for _ in range(2)
    )
    for _ in range(earlier):
        list(loader), list(whole)
    batches = loader if steps is None else iter(loader)
    list(itertools.islice(batches, steps)) if steps else None
    with notices():
        kill(getattr(loader, "reading_service", loader).stats().worker_pids[0])
        if earlier == 1 and steps is None:
            assert rows(batches) == rows(whole)
        else:
            assert "exact_resume=False" in until_error(batches, WorkerError)[1]


@pytest.mark.parametrize("mode", [None, "auto", "torch"])
def test_a_worker_that_dies_after_its_share_has_ended(mode):
    loader = DataLoader(
        CountsAtItsEnd(), 4, num_workers=2, persistent_workers=True, prefetch_batches=2, mode=mode
    )
    with notices():
        batches = iter(loader)
        list(itertools.islice(batches, 5))
        kill(loader.stats().worker_pids[0])
        wait_until(lambda: loader.stats().restarts)  # a process's other threads take a moment to end
        list(batches)
        found = rows(loader)
    assert sorted(found) == list(range(96))


def test_a_replay_that_gives_other_batches_is_an_error(tmp_path):
    dying = DieOnce(tmp_path, {13})
    loader = make("new workers", Samples(lambda index: (dying(index), os.urandom(8))), mode="torch")
    assert "The dataset gave other items" in until_error(loader, WorkerError)[1]


def test_a_death_that_ends_the_loading_after_a_break_is_told(tmp_path):
    die = At(3, lambda: (time.sleep(0.3), kill(multiprocessing.current_process().pid)), tmp_path / "met")
    loader = make("persistent", Samples(die, 40), 1, max_restarts=0)
    with notices() as said:
        take(loader, 1)
        assert rows(loader) == list(range(40))
    assert len(said) == 1 and "max_restarts=0" in said[0]
