"""The limits, errors, lost calls and endings of a loader on an executor."""

import functools
import weakref
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest
import torch
from mishaps import At, die, notices, refuse, until_error
from setups import make, rows
from support import MIB, Filled, Log, assert_same, draws, indices, wait_until
from toys import Samples, SavesItsPlace, Stream

from executor.executors import BOTH_FRONTS, EACH_FRONT, Losing, Silent, Watched, loader_of
from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, WorkerError, from_dataset
from torchdata_ext._plan.remote import serving


class Then:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def __call__(self, index):
        return self.second(self.first(index))


# ---- limits


@BOTH_FRONTS
def test_num_workers_calls_are_in_flight_and_loading_goes_on_while_the_consumer_is_away(
    front, pool, tmp_path
):
    log, gate = Log(tmp_path / "log"), tmp_path / "gate"
    held_back = Then(log, lambda index: wait_until(gate.exists) or index)
    loader = loader_of(front, Samples(held_back, 40), executor := Watched(pool), 1, 3, prefetch_batches=7)
    batches = iter(loader)
    wait_until(lambda: len(executor.futures) == 3)
    gate.touch()
    wait_until(lambda: len(log.lines()) == 7)
    for taken, _ in enumerate(batches, 1):
        assert len(log.lines()) <= taken + 7
    assert (executor.most_at_once, len(log.lines())) == (3, 40)
    assert loader.stats().epochs[0].peak_batches_in_flight == 7


@BOTH_FRONTS
def test_a_consumer_that_waits_finds_the_budget_used_and_not_exceeded(front, pool, tmp_path):
    log, budget = Log(tmp_path / "log"), 7 * MIB // 2
    loader = loader_of(front, Samples(Then(log, Filled(MIB // 4)), 48), pool, workers=8, memory_budget=budget)
    for taken, _ in enumerate(loader, 1):
        wait_until(lambda taken=taken: len(log.lines()) >= min(48, 4 * (taken + 3)))
        assert len(log.lines()) <= 4 * (taken + 3)
    assert 3 * MIB <= loader.stats().epochs[0].peak_bytes_in_flight <= budget


def suddenly_large(index):
    return np.zeros(2 * MIB if index >= 20 else 10, np.uint8)


def test_batches_that_suddenly_grow_do_not_come_back_before_there_is_room(pool):
    options = {"num_workers": 8, "memory_budget": "5MiB", "executor": (executor := Watched(pool))}
    loader = DataLoader(Samples(suddenly_large, 36), None, **options)
    for taken, batch in enumerate(loader, 1):
        assert len(batch) == len(suddenly_large(taken - 1))
        results = [future.result().result for future in executor.futures.copy()]
        large = sum(len(getattr(result, "batch", b"")) > MIB for result in results)
        assert large <= max(0, taken - 20) + 3  # two fit, and the next is always admitted


@BOTH_FRONTS
def test_a_batch_larger_than_the_budget_loads_alone_with_one_warning(front, pool):
    loader = loader_of(front, Samples(Filled(MIB // 4)), pool, memory_budget="256KiB")
    with notices() as said:
        assert indices(loader) == list(range(22))
    assert len(said) == 1 and "more than the whole memory_budget" in said[0]
    assert loader.stats().epochs[0].peak_batches_in_flight == 1


def test_without_in_order_a_slow_batch_holds_up_no_other(pool, tmp_path):
    gate = tmp_path / "gate"
    dataset = Samples(At(0, lambda: wait_until(gate.exists)), 8)
    batches = iter(loader := DataLoader(dataset, None, num_workers=2, in_order=False, executor=pool))
    early = [next(batches) for _ in range(3)]
    state = loader.state_dict()
    gate.touch()
    assert early == [1, 2, 3] and sorted(batches) == [0, 4, 5, 6, 7]
    loader.load_state_dict(state)
    assert sorted(loader) == [0, 4, 5, 6, 7]


# ---- errors


@EACH_FRONT
def test_an_exception_comes_in_its_place_with_its_traceback_and_is_not_tried_again(front, pool, tmp_path):
    expected = list(loader_of(front, Samples(draws), None))
    bad = At(int(expected[3]["index"][1]), refuse, tmp_path / "met")
    before, text = until_error(loader := loader_of(front, Samples(Then(bad, draws)), pool), ValueError)
    assert_same(before, expected[:3])
    assert "a bad item" in text and "in refuse" in text and "executor's process" in text
    assert sorted(indices(loader)) == list(range(22)) and not loader.stats().restarts


def damage(index):
    if index in (1, 8, 9, 10, 11):
        raise OSError(f"file {index} is damaged")
    return draws(index)


@EACH_FRONT
@pytest.mark.each_value_once
@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_on_error_and_max_errors_act_as_in_a_pool(front, on_error, pool):
    ours, local = (loader_of(front, Samples(damage), one, on_error=on_error) for one in (pool, None))
    assert_same(list(ours), list(local))
    assert ours.stats().epochs[0].failures == local.stats().epochs[0].failures != ()
    _, text = until_error(
        loader_of(front, Samples(damage), pool, on_error=on_error, max_errors=4), WorkerError
    )
    assert "max_errors=4" in text and "in damage" in text


class Unloadable(Samples):
    def __setstate__(self, state):
        raise ImportError("No module named 'my_transforms'")


@pytest.mark.parametrize(
    ("dataset", "error", "words"),
    [
        (Unloadable(), ImportError, "while it started"),
        (Samples(lambda _: (_ for _ in ())), WorkerError, "cannot be sent to another process"),
        (Samples(lambda _: next(iter(()))), WorkerError, "StopIteration"),
        (Samples(exit), WorkerError, "SystemExit"),
    ],
    ids=["unloadable", "unsendable", "StopIteration", "SystemExit"],
)
def test_no_failure_of_the_users_code_breaks_the_executor(dataset, error, words, pool):
    loader = DataLoader(dataset, 2, num_workers=2, collate_fn=list, executor=pool)
    assert words in until_error(loader, error)[1]
    assert pool.submit(abs, -1).result() == 1 and not loader.stats().restarts


@BOTH_FRONTS
def test_a_timeout_names_the_batch(front):
    _, text = until_error(loader_of(front, Samples(), Silent(), timeout=0.01), WorkerError)
    assert "timeout=0.01 s" in text and "executor=Silent" in text and "[0, 1, 2, 3]" in text


# ---- lost calls


@EACH_FRONT
def test_a_lost_call_is_tried_again_within_max_restarts(front, pool):
    expected = list(loader_of(front, Samples(draws), None))
    loader = loader_of(front, Samples(draws), Losing(pool, failing={0, 4}, cancelled={2}))
    with notices() as said:
        assert_same(list(loader), expected)
        assert loader.stats().restarts == 3
        loader = loader_of(front, Samples(draws), Losing(pool, range(2, 99)), workers=1, max_restarts=1)
        before, text = until_error(loader, WorkerError)
    assert_same(before, expected[:2])
    assert "max_restarts=1" in text and "the machine is gone" in text
    assert len(said) == 4 and all("tried again" in one for one in said)


@BOTH_FRONTS
@pytest.mark.filterwarnings("ignore:.*tried again")
def test_a_pool_that_breaks_ends_the_epoch_and_another_can_resume_it(front, pool, tmp_path):
    dataset = Samples(Then(At(13, die, tmp_path / "died"), draws))
    with ProcessPoolExecutor(2) as doomed:
        before, text = until_error(loader := loader_of(front, dataset, doomed, workers=6), WorkerError)
    assert BrokenProcessPool.__name__ in text
    second = loader_of(front, dataset, pool)
    second.load_state_dict(loader.state_dict())
    assert_same(before + list(second), list(loader_of(front, dataset, None)))


def test_an_executor_that_was_shut_down_gets_an_error_at_once(pool):
    pool.shutdown()
    assert "takes no more calls" in until_error(loader_of("new workers", Samples(), pool), WorkerError)[1]


# ---- endings


@EACH_FRONT
def test_after_a_break_the_next_epoch_is_right_and_a_dropped_loader_leaves_nothing(front, pool):
    def run(executor):
        loader = loader_of(front, dataset := Samples(draws), executor)
        found = [next(iter(loader)), list(loader), next(iter(loader))]
        return found, weakref.ref(dataset)

    found, dataset = run(executor := Watched(pool))
    assert dataset() is None
    assert_same(found, run(None)[0])
    assert executor.submit(abs, -1).result() == 1


def with_a_head(stream, where, pool):
    """Both read it ahead of the batches, on the consumer's thread."""
    if where == "executor":
        return make("service, head", stream, executor=pool)
    pipe = from_dataset(stream).sharding_filter().map(int).batch(2).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(0, concurrency=2))


@pytest.mark.parametrize("where", ["executor", "threads"])
@pytest.mark.parametrize("length", [7, 40])
def test_a_stream_that_goes_on_after_a_break_resumes_beyond_what_was_read_ahead(where, length, pool):
    first, second = (with_a_head(SavesItsPlace(int, length), where, pool) for _ in range(2))
    next(iter(first))
    batches = iter(first)
    second.load_state_dict(first.state_dict())
    assert rows(second) == rows(batches)


@pytest.mark.parametrize("where", ["executor", "threads"])
def test_a_streams_error_comes_in_its_place_and_does_not_keep_the_loader(where, pool):
    loader = with_a_head(Stream(At(5, refuse)), where, pool)
    assert rows(until_error(loader, ValueError)[0]) == [0, 1, 2, 3]
    dropped = weakref.ref(loader)
    del loader
    assert dropped() is None


def test_a_break_cancels_the_calls_that_have_not_begun(tmp_path):
    gate = tmp_path / "gate"
    with ProcessPoolExecutor(1) as pool:
        dataset, executor = Samples(At(1, functools.partial(wait_until, gate.exists))), Watched(pool)
        batches = iter(DataLoader(dataset, None, num_workers=8, executor=executor))
        next(batches)
        wait_until(lambda: len(executor.futures) == 9 and executor.futures[1].running())
        del batches
        gate.touch()
    assert executor.futures[-1].cancelled()


def copies_and_pickles():
    return len(serving._copies), len(serving._pickles)


def test_a_process_keeps_no_copy_for_loaders_that_are_gone():
    with ProcessPoolExecutor(1) as pool:
        kept = loader_of("persistent", range(8), pool)
        list(kept)
        for length in range(1, 9):
            assert len(torch.cat(list(loader_of("new workers", range(length), pool)))) == length
        assert pool.submit(copies_and_pickles).result() == (2, 4)
