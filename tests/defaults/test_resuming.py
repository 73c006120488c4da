"""A resumed run goes on as the unbroken one does, or ends in an error that names the ways out."""

import itertools
import json
import random

import numpy as np
import pytest
import torch
from mishaps import notices, until_error
from streams.sources import STYLES, Rows, ShuffledAtStart
from support import Log, numbers, same

from defaults.fronts import FRONTS, FromEntropy, Indexed, KeepsItsPlace, PopsAQueue, Stream, make, noisy, rows
from torchdata_ext import DataLoader

LOADERS = pytest.mark.parametrize("front", ["new workers", "persistent"])
AS_TORCH = pytest.mark.parametrize("mode", [None, "torch"])


def resumed(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def take(batches, steps):
    return rows(itertools.islice(batches, steps))


def check_resume(build, before, steps):
    """`before` has the steps of earlier epochs. The state is saved after `steps`, or at the end."""
    first = build()
    for count in before:
        take(first, count)
    batches = iter(first)
    take(batches, steps)
    with notices() as said:
        second = resumed(build(), first.state_dict())
        expected = [take(batches, 30)] * (steps is not None) + [take(first, 30)]
        assert [take(second, 30) for _ in expected] == expected
    assert not said
    first.shutdown(), second.shutdown()


@LOADERS
@AS_TORCH
@pytest.mark.parametrize("kind", [Indexed, Stream, *STYLES])
@pytest.mark.parametrize(("before", "steps"), [([], 3), ([None], 1), ([None], None), ([3], 1)], ids=str)
def test_items_and_draws_go_on_as_in_the_unbroken_run(front, mode, kind, before, steps):
    def build():
        dataset = kind(noisy) if kind in (Indexed, Stream) else kind(read=noisy)
        return make(front, dataset, mode=mode, shuffle=kind is Indexed)

    check_resume(build, before, steps)


@pytest.mark.parametrize("front", FRONTS)
def test_indexed_data_loads_no_earlier_batch(tmp_path, front):
    first, log = make(front, Indexed(noisy)), Log(tmp_path / "loaded")
    list(first)
    take(first, 10)
    second = resumed(make(front, Indexed(lambda index: noisy(log(index)))), first.state_dict())
    assert len(rows(second)) == 20 and sorted(map(int, log.lines())) == list(range(20, 40))
    first.shutdown(), second.shutdown()


@pytest.mark.parametrize("workers", [0, 1, 3])
@LOADERS
def test_on_another_number_of_workers_the_items_go_on(front, workers):
    first = make(front, Indexed(noisy), shuffle=True)
    take(batches := iter(first), 5)
    second = make(front if workers else "new workers", Indexed(noisy), workers=workers, shuffle=True)
    with notices() as said:
        assert list(map(int, rows(resumed(second, first.state_dict())))) == list(map(int, rows(batches)))
    assert not said


class SavesItsPlace(KeepsItsPlace):
    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


@pytest.mark.parametrize("before", [[25], [1], [1, 1, 2], [25, 0]], ids=str)
@pytest.mark.parametrize("steps", [0, 1, 2])
def test_a_stream_that_goes_on_after_a_break_repeats_nothing(before, steps):
    check_resume(lambda: make("persistent", SavesItsPlace(noisy, 4000), 10), before, steps)


@pytest.mark.parametrize("front", ["service", "service, head"])
def test_nor_under_the_service(front):
    first = make(front, SavesItsPlace(int, 4000), 10)
    seen = take(first, 25) + take(first, 1)
    second = resumed(make(front, SavesItsPlace(int, 4000), 10), first.state_dict())
    assert not set(seen) & set(take(second, 30))
    first.shutdown(), second.shutdown()


@pytest.mark.parametrize("kind", [Stream, Rows, ShuffledAtStart])
@pytest.mark.parametrize("training_draws", [False, True])
def test_without_workers_a_stream_draws_from_the_callers_generators_and_still_resumes(kind, training_draws):
    def train(batches):
        return [(training_draws and random.random(), batch.tolist()) for batch in batches]

    first, second = (DataLoader(Stream(noisy) if kind is Stream else kind(read=noisy), 2) for _ in range(2))
    before = train(itertools.islice(batches := iter(first), 7))
    state, generators = first.state_dict(), (random.getstate(), np.random.get_state(), torch.get_rng_state())
    expected = train(batches)
    random.setstate(generators[0]), np.random.set_state(generators[1]), torch.set_rng_state(generators[2])
    try:
        found = train(resumed(second, state))
    except ValueError as error:  # only a replay finds its order, and the state lacks training's early draws
        assert training_draws and kind is ShuffledAtStart and "exact_resume=False" in str(error)
        return
    assert found == expected
    assert sorted(int(row) for _, batch in before + found for row in batch) == list(range(40))


@pytest.mark.parametrize("front", ["new workers", "service", "service, head"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [FromEntropy, PopsAQueue])
def test_a_replay_that_differs_is_an_error_unless_exact_resume_is_off(front, workers, kind):
    dataset = kind(length=400)
    first = make(front, dataset, 4, workers)
    take(first, 5)
    state = first.state_dict()
    first.shutdown()
    exact, inexact = (
        resumed(make(front, dataset, 4, workers, exact_resume=one), state) for one in (True, False)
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
        list(resumed(second, first.state_dict()))


class DrawsForEachBucket:
    def __iter__(self):
        for start in range(0, 2400, 4):
            yield from (start + torch.randperm(4)).tolist()


@pytest.mark.parametrize("workers", [0, 2])
def test_and_one_of_a_sampler_with_more_draws_than_a_state_holds(workers):
    first, second = (
        DataLoader(range(2400), 3, sampler=DrawsForEachBucket(), num_workers=workers) for _ in range(2)
    )
    for _ in itertools.islice(first, 750):
        torch.rand(())
    with pytest.raises(ValueError, match=r"The sampler gave other items.*exact_resume=False"):
        list(resumed(second, first.state_dict()))
