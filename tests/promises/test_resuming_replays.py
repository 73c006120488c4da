"""A resumed run goes on as the unbroken one does, or ends in an error that names the ways out."""

import itertools
import random
import threading
import time

import numpy as np
import PIL.Image
import pytest
import torch
from mishaps import At, kill, notices, until_error
from programs import Buckets
from setups import make, rows, take
from streams.sources import STYLES, Rows, ShuffledAtStart
from support import numbers, restored, same, seeded, slow, stored
from torchdata.datapipes.iter import IterableWrapper
from toys import FromEntropy, PopsAQueue, Samples, SavesItsPlace, Stream, noisy

from promises.stateless import Shuffled, of_losses, reader_of
from torchdata_ext import DataLoader
from torchdata_ext._engine.coordinator import teardown
from torchdata_ext._objects.digest import digest

LOADERS = pytest.mark.parametrize("front", ["new workers", "persistent"])
AS_TORCH = pytest.mark.parametrize("mode", [None, "torch"])


def check_resume(build, before, steps):
    """`before` has the steps of earlier epochs. The state is saved after `steps`, or at the end."""
    first = build()
    for count in before:
        take(first, count)
    batches = iter(first)
    take(batches, steps)
    with notices() as said:
        second = restored(build(), first.state_dict())
        expected = [take(batches, 30)] * (steps is not None) + [take(first, 30)]
        assert [take(second, 30) for _ in expected] == expected
    assert not said
    first.shutdown(), second.shutdown()


@pytest.mark.each_value_once
@LOADERS
@AS_TORCH
@pytest.mark.parametrize("kind", STYLES)
@pytest.mark.parametrize(("before", "steps"), [([], 3), ([None], 1), ([None], None), ([3], 1)], ids=str)
def test_each_style_of_stream_goes_on_with_its_draws(front, mode, kind, before, steps):
    check_resume(lambda: make(front, kind(read=noisy), mode=mode), before, steps)


@pytest.mark.pairwise
@pytest.mark.parametrize("front", ["persistent", "service", "service, head"])
@pytest.mark.parametrize("before", [[25], [1], [1, 1, 2], [25, 0]], ids=str)
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_stream_that_goes_on_after_a_break_repeats_nothing(front, before, steps):
    check_resume(lambda: make(front, SavesItsPlace(noisy, 4000), 10), before, steps)


@pytest.mark.filterwarnings("ignore:.*memory_budget")
@pytest.mark.parametrize("front", ["service", "service, head"])
@pytest.mark.parametrize(
    ("options", "skipped"), [({}, 4), ({"memory_budget": 1}, 4), ({"prefetch_batches": 5}, 6)], ids=str
)
def test_what_it_skips_at_a_break_depends_neither_on_timing_nor_on_the_budget(front, options, skipped):
    def epochs(step_s):
        with make(front, SavesItsPlace(int, 4000), 10, **options) as loader:
            return [take((time.sleep(step_s) or batch for batch in loader), 6) for _ in range(3)]

    quick = epochs(0)
    assert quick == epochs(0.01)
    starts = [10 * (6 + skipped) * epoch for epoch in range(3)]
    assert list(map(sorted, quick)) == [list(range(start, start + 60)) for start in starts]


class CountsItsLookUps(Samples):
    count = 0

    def __getitem__(self, index):
        self.count += 1
        return self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("step_s", [0, 0.01])
@pytest.mark.parametrize("front", ["persistent", "service"])
def test_nor_does_the_state_of_a_map_style_dataset(front, step_s):
    loader = make(front, CountsItsLookUps(int, 400), 1)
    for first in (1, 5, 9):
        steps = (time.sleep(step_s) or batch for batch in loader)
        assert take(steps, 4) == [first, first, first + 1, first + 1]
    loader.shutdown()


@pytest.mark.parametrize("front", ["persistent", "service", "service, head"])
def test_a_shutdown_does_not_wait_for_what_would_be_loaded_after_a_break(front, monkeypatch):
    monkeypatch.setattr(teardown, "STOP_GRACE_S", 0.1)
    loader = make(front, SavesItsPlace(At(25, threading.Event().wait), 4000), 10, workers=1)
    batches = iter(loader)
    assert take(batches, 2) == list(range(20))
    loader.shutdown()
    assert not loader.stats().worker_pids


@pytest.mark.parametrize("kind", [Stream, Rows, ShuffledAtStart])
@pytest.mark.parametrize("training_draws", [False, True])
def test_without_workers_a_stream_draws_from_the_callers_generators_and_still_resumes(kind, training_draws):
    def train(batches):
        return [(training_draws and random.random(), batch.tolist()) for batch in batches]

    first, second = (
        DataLoader(Stream(noisy, 40) if kind is Stream else kind(read=noisy), 2) for _ in range(2)
    )
    before = train(itertools.islice(batches := iter(first), 7))
    state, generators = first.state_dict(), (random.getstate(), np.random.get_state(), torch.get_rng_state())
    expected = train(batches)
    random.setstate(generators[0]), np.random.set_state(generators[1]), torch.set_rng_state(generators[2])
    try:
        found = train(restored(second, state))
    except ValueError as error:  # only a replay finds its order, and the state lacks training's early draws
        assert training_draws and kind is ShuffledAtStart and "exact_resume=False" in str(error)
        return
    assert found == expected
    assert sorted(int(row) for _, batch in before + found for row in batch) == list(range(40))


@pytest.mark.pairwise
@pytest.mark.parametrize("front", ["new workers", "service", "service, head"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [FromEntropy, PopsAQueue])
def test_a_replay_that_differs_is_an_error_unless_exact_resume_is_off(front, workers, kind):
    dataset = kind(int, 400)
    first = make(front, dataset, 4, workers)
    take(first, 5)
    state = first.state_dict()
    first.shutdown()
    exact, inexact = (
        restored(make(front, dataset, 4, workers, exact_resume=one), state) for one in (True, False)
    )
    before, text = until_error(itertools.chain.from_iterable([exact]), ValueError)
    assert not before and "state_dict()" in text and "exact_resume=False" in text and "hooks" not in text
    with notices() as said:
        assert rows(inexact)
    assert len(said) == 1 and "lost or repeated" in said[0]
    exact.shutdown(), inexact.shutdown()


def test_so_is_one_of_a_cache_that_an_earlier_epoch_has_filled(make_loader):
    first, second = (
        make_loader(numbers(120).shuffle().sharding_filter().map(same).in_memory_cache().shuffle())
        for _ in range(2)
    )
    list(first), list(itertools.islice(first, 30))
    with pytest.raises(ValueError, match="exact_resume=False"):
        list(restored(second, first.state_dict()))


class DrawsForEachBucket:
    def __iter__(self):
        for start in range(0, 2400, 4):
            yield from (start + torch.randperm(4)).tolist()


@pytest.mark.parametrize("workers", [0, slow(2)])
def test_and_one_of_a_sampler_with_more_draws_than_a_state_holds(workers):
    first, second = (
        DataLoader(range(2400), 3, sampler=DrawsForEachBucket(), num_workers=workers) for _ in range(2)
    )
    for _ in itertools.islice(first, 750):
        torch.rand(())
    with pytest.raises(ValueError, match=r"The sampler gave other items.*exact_resume=False"):
        list(restored(second, first.state_dict()))


STREAM_READERS = ["DataLoader", "no workers", "head", "head, no workers", "replicas", "in the caller"]


@pytest.mark.each_value_once
@pytest.mark.parametrize("front", STREAM_READERS)
@pytest.mark.parametrize("seed", [None, 1], ids=["entropy", "seeded"])
def test_a_resumed_stream_is_whole_or_warned_of_without_exact_resume(front, seed):
    found, state = [], None
    with notices() as said:
        for steps in (5, 6, None):
            loader = reader_of(Shuffled(seed), front, exact_resume=False)
            if state:
                loader.load_state_dict(stored(state))
            found += rows(itertools.islice(loader, steps))
            state = loader.state_dict()
    assert len(said) == len(of_losses(said)) == (2 if seed is None else 0)
    assert seed is None or sorted(found) == list(range(96))


@pytest.mark.parametrize("fronts", [("head", "head, no workers"), ("head, no workers", "head")])
def test_the_digest_is_the_same_with_and_without_workers(fronts):
    first, second = (reader_of(Shuffled(1), front) for front in fronts)
    found = rows(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    with notices() as said:
        assert sorted(found + rows(second)) == list(range(96))
    assert not said


def train(batches, steps=None):
    return rows(batch for batch in itertools.islice(batches, steps) if torch.rand(50).sum() > 0)


@pytest.mark.pairwise
@pytest.mark.parametrize("mode", ["auto", "torch"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("restored", [False, True], ids=["other generator", "restored generator"])
def test_a_sampler_that_draws_for_each_bucket_resumes(mode, workers, restored):
    def make():
        return DataLoader(range(200), 3, sampler=Buckets(200), num_workers=workers, mode=mode)

    loader, resumed, again = make(), make(), make()
    batches = iter(loader)
    first = train(batches, 21)
    state, generator = stored(loader.state_dict()), torch.get_rng_state()
    rest = train(batches)
    torch.set_rng_state(generator) if restored else torch.manual_seed(5)
    with notices() as said:
        resumed.load_state_dict(state)
        found = train(resumed, 22)
        again.load_state_dict(stored(resumed.state_dict()))
        found += train(again)
    assert sorted(first + found) == list(range(200)) and not said
    assert found == rest or not restored


def test_a_sampler_that_does_not_repeat_after_its_first_batch_is_refused():
    class Entropy:
        def __iter__(self):
            return iter([0, 1, *random.SystemRandom().sample(range(2, 99), 97)])

    loader, resumed = (DataLoader(range(99), 2, sampler=Entropy(), generator=seeded()) for _ in range(2))
    list(itertools.islice(loader, 9))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"The sampler gave other items.*state_dict"):
        list(resumed)


def values(number):
    padded = np.zeros((64, 4096))
    padded[37, 0] = number
    return [
        number,
        f"text {number}",
        {"bytes": bytes([number]) * 99_999, "none": None},
        padded,
        torch.full((2, 3), number, dtype=torch.bfloat16),
        {"a", str(number)},
        PIL.Image.new("L", (4, 4), number),
        np.array([str(number)], object),
    ]


def test_digests_tell_values_apart_and_stay_as_checkpoints_have_them():
    assert len({digest(value) for number in (1, 2) for value in values(number)}) == 16
    assert digest(values(1)) == 1703150256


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
        assert rows(first if mishap == "kill" else restored(second, first.state_dict())) == rows(whole)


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
    assert before + outcomes(iter(restored(second, first.state_dict()))) == outcomes(iter(whole))


@pytest.mark.filterwarnings("ignore:.*(replica|pickle)")
def test_an_epoch_that_has_moved_to_replicas_is_checked(make_loader):
    def loader_adding(offset):
        rows = [(index, threading.Lock()) for index in range(24)]
        return make_loader(
            IterableWrapper(rows, deepcopy=False).sharding_filter().map(lambda row: row[0] + offset), 2
        )

    first, second = loader_adding(0), loader_adding(100)
    batches = iter(first)
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="exact_resume=False"):
        list(second)
