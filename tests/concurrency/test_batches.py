"""Samples overlap, and the batches are those of a loader without `concurrency`."""

import asyncio
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from mishaps import notices, until_error
from support import FREE_THREADED, DieOnce, Log, assert_filled, indices, numbers, wait_until
from torch.utils.data import ConcatDataset, Subset, default_collate

import torchdata_ext
from torchdata_ext import DataLoader, WorkerError, from_dataset, rng

from .stores import (
    AsyncStore,
    Store,
    content,
    either_store,
    graph_of,
    here_or_in_a_worker,
    loader_of,
    our_threads,
)


def until_twelve_run(store, index):
    """The first batch is loaded alone, to learn its size."""
    return index >= 4 and store.peak < 12


def collate_with_a_draw(samples):
    batch = default_collate(samples)
    return {**batch, "draws": batch["draws"] + random.random() + rng().random()}


class InBulk(Store):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class AsyncInBulk(Store):
    async def __getitems__(self, indices):
        await asyncio.sleep(0)
        return [self[index] for index in indices]


@pytest.mark.each_value_once
@either_store
@pytest.mark.parametrize(
    ("workers", "options"),
    [(0, {}), (1, {}), (2, {}), (1, {"collate_fn": collate_with_a_draw}), (1, {"mode": "replicas"})],
)
def test_exactly_that_many_samples_run_at_once_across_batches(store, workers, options):
    batches = list(loader_of(store(96, holds=until_twelve_run), workers, concurrency=12, **options))
    assert indices(batches) == list(range(96))
    assert max(batch["peak"].max() for batch in batches) == 12


@here_or_in_a_worker
def test_single_samples_overlap_beyond_the_usual_queue(workers):
    dataset = Store(120, holds=lambda store, index: index >= 1 and store.peak < 40)
    samples = list(loader_of(dataset, workers, None, concurrency=40))
    assert [sample["index"] for sample in samples] == list(range(120)) and samples[-1]["peak"] == 40


@either_store
@here_or_in_a_worker
def test_samples_of_a_graph_overlap(make_loader, store, workers):
    dataset = store(48, holds=until_twelve_run)
    pipe = numbers(48).map(int).sharding_filter().map(dataset.__getitem__).probe("loaded").batch(4).collate()
    loader = make_loader(pipe, num_workers=workers, concurrency=12)
    batches = list(loader)
    assert indices(batches) == list(range(48)) and batches[-1]["peak"].max() == 12
    assert loader.stats().epochs[0].probes["loaded"].items == 48


@here_or_in_a_worker
def test_an_async_dataset_overlaps_without_being_asked(workers):
    loader = loader_of(AsyncStore(200, holds=lambda store, index: index >= 4 and store.peak < 32), workers)
    assert max(batch["peak"].max() for batch in loader) == 32
    assert "Up to 32 samples at once" in loader.explain() and "on an event loop" in loader.explain()


@pytest.mark.parametrize("collate_fn", [None, collate_with_a_draw])
def test_batches_and_draws_are_the_same_however_they_are_loaded(collate_fn):
    def two_epochs(store, workers, concurrency):
        loader = loader_of(store(), workers, shuffle=True, collate_fn=collate_fn, concurrency=concurrency)
        return content([*loader, *loader])

    with notices() as texts:
        for workers, concurrency in [(0, 1), (0, 7), (2, 3)]:
            expected = two_epochs(Store, workers, None)
            assert two_epochs(Store, workers, concurrency) == expected
            assert two_epochs(AsyncStore, workers, concurrency) == expected
            assert expected[:10] != expected[10:]
    assert not texts


@pytest.mark.each_value_once
@pytest.mark.filterwarnings("ignore:In epoch")
@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("stores", [(Store, AsyncStore), (InBulk, AsyncInBulk)])
@pytest.mark.parametrize("front", ["loader", "graph"])
def test_failures_and_a_resume_give_what_they_give_without_it(make_loader, front, stores, on_error):
    def load(store, workers, **options):
        dataset = store(bad={1, 8, 9, 10, 11, 22})
        if front == "loader":
            return loader_of(dataset, workers, on_error=on_error, **options)
        return make_loader(graph_of(dataset), num_workers=workers, mode="auto", on_error=on_error, **options)

    def failures(loader):
        return [(failure.item, failure.error) for failure in loader.stats().epochs[0].failures]

    expected = content(plain := load(stores[0], 0))
    for store, workers in [(stores[0], 0), (stores[1], 0), (stores[on_error == "skip"], 2)]:
        assert content(loader := load(store, workers, concurrency=5)) == expected
        assert failures(loader) == failures(plain)
    first, second = load(stores[1], 0, concurrency=9), load(stores[1], 1, concurrency=2)
    batches = iter(first)
    before = [next(batches) for _ in range(3)]
    second.load_state_dict(first.state_dict())
    assert content([*before, *second]) == expected


@here_or_in_a_worker
def test_a_head_with_user_code_resumes_although_it_was_read_ahead(make_loader, workers):
    def load(**options):
        pipe = numbers(40).map(int).shuffle().sharding_filter().map(Store().__getitem__).batch(4).collate()
        return make_loader(pipe, **options)

    first, second = load(num_workers=0, concurrency=8), load(num_workers=workers, concurrency=3)
    with notices() as texts:
        batches = iter(first)
        before = [next(batches) for _ in range(3)]
        second.load_state_dict(first.state_dict())
        assert content([*before, *second]) == content(load(num_workers=0))
    assert not texts


@either_store
@here_or_in_a_worker
def test_an_error_comes_in_its_place_and_the_epoch_goes_on(store, workers):
    batches = iter(loader_of(store(bad={9, 10}), workers, concurrency=16))
    before, text = until_error(batches, OSError)
    assert indices(before) == list(range(8)) and "file 9 is damaged" in text
    assert indices(batches) == list(range(12, 40))


@pytest.mark.parametrize("error", [StopIteration, SystemExit, asyncio.CancelledError])
@either_store
def test_an_odd_exception_never_ends_an_epoch_in_silence(store, error):
    def fail(index):
        if index == 5:
            raise error

    batches = iter(loader_of(store(before=fail), concurrency=4))
    assert indices([next(batches)]) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError if error is StopIteration else error):
        next(batches)
    if error is not StopIteration:  # the others are interrupts, after which the loader waits for no thread
        del batches
        wait_until(lambda: not our_threads())


@pytest.mark.filterwarnings("ignore:Worker")
@either_store
def test_dead_workers_are_replaced_and_no_batch_changes(store, tmp_path):
    loader = loader_of(store(80, before=DieOnce(tmp_path, {21, 23, 60})), 1, concurrency=8)
    assert content(loader) == content(loader_of(Store(80)))
    assert 2 <= loader.stats().restarts <= 3


@either_store
@here_or_in_a_worker
def test_a_timeout_names_the_item_that_is_awaited(store, workers):
    over = threading.Event()
    dataset = store(holds=lambda _, index: index == 2 and not over.is_set())
    try:
        _, text = until_error(loader_of(dataset, workers, concurrency=8, timeout=1 + workers), WorkerError)
    finally:
        over.set()
    assert "No batch came within timeout=" in text and "loading item 2 " in text
    assert text.count("Thread 0x") <= 2  # not the idle ones
    wait_until(lambda: not [thread for thread in threading.enumerate() if "torchdata_ext" in thread.name])


@pytest.mark.parametrize(("workers", "most_begun"), [(0, 16), (1, 16)])
def test_the_budget_limits_the_samples_that_are_loaded_ahead(workers, most_begun, tmp_path):
    log = Log(tmp_path / "begun")
    dataset = Store(64, before=log, size=1 << 16)  # a batch has 1 MiB
    loader = loader_of(dataset, workers, concurrency=32, memory_budget="3.5MiB")
    for number, batch in enumerate(loader, 1):
        assert_filled(batch)
        assert len(log.lines()) <= 4 * number + most_begun
    assert len(log.lines()) == 64
    assert 2 << 20 <= loader.stats().epochs[0].peak_bytes_in_flight <= 3.5 * (1 << 20)


@here_or_in_a_worker
def test_prefetch_batches_limits_them_too(workers):
    loader = loader_of(Store(64, holds=lambda *_: False), workers, concurrency=32, prefetch_batches=2)
    assert max(batch["peak"].max() for batch in loader) <= 8
    assert loader.stats().epochs[0].peak_batches_in_flight == 2


async def double(value):
    await asyncio.sleep(0)
    return 2 * value


def as_record(index):
    return {"index": index, "thread": threading.current_thread().name}


@pytest.mark.parametrize(("concurrency", "thread"), [(None, "event loop"), (4, "sample")])
def test_ordinary_maps_get_threads_only_if_asked_for(make_loader, concurrency, thread):
    pipe = numbers(6).sharding_filter().map(double).map(as_record).map(double, "index", "more")
    samples = list(make_loader(pipe, num_workers=0, concurrency=concurrency))
    assert samples == [{"index": 2 * n, "thread": f"torchdata_ext {thread}", "more": 4 * n} for n in range(6)]


def test_coroutines_are_found_behind_wrappers_and_lambdas(make_loader):
    dataset = Subset(ConcatDataset([AsyncStore(4), Store(4)]), [0, 5, 2, 7])
    assert indices(loader_of(dataset)) == [0, 1, 2, 3]
    mixed = from_dataset(ConcatDataset([AsyncStore(3), AsyncInBulk(3), InBulk(2)])).batch(8).collate()
    assert indices(make_loader(mixed, num_workers=0)) == [0, 1, 2, 0, 1, 2, 0, 1]
    hidden = numbers(5).sharding_filter().map(lambda n: double(n))
    assert list(make_loader(hidden, num_workers=0, concurrency=3)) == [0, 2, 4, 6, 8]


class Doubles:
    def __len__(self):
        return 4

    async def __getitem__(self, index):
        return await double(index)


def gather_batch(coroutines):
    async def gathered():
        return await asyncio.gather(*coroutines)

    return asyncio.run(gathered())


def test_a_collate_function_that_awaits_the_samples_itself_gets_coroutines_under_mode_torch():
    theirs = list(torch.utils.data.DataLoader(Doubles(), 2, collate_fn=gather_batch))
    assert list(DataLoader(Doubles(), 2, collate_fn=gather_batch, mode="torch")) == theirs == [[0, 2], [4, 6]]


def test_install_takes_it():
    with torchdata_ext.install(mode="auto", concurrency=12):
        batches = list(torch.utils.data.DataLoader(Store(holds=until_twelve_run), 4))
    assert indices(batches) == list(range(40)) and batches[-1]["peak"].max() == 12


@pytest.mark.parametrize("method", ["spawn"])
def test_it_works_in_workers_that_are_not_forked(method):
    loader = loader_of(AsyncStore(), 1, concurrency=4, multiprocessing_context=method)
    assert content(loader) == content(loader_of(Store()))


def test_explain_says_what_runs_where(make_loader):
    pipe = from_dataset(AsyncStore()).sharding_filter().map(dict).batch(4)
    text = " ".join(make_loader(pipe, concurrency=6).explain().split())
    assert (
        "Up to 6 samples at once in each worker: AsyncStore[index] on an event loop; map(dict) on threads."
        in text
    )
    assert "Up to 3 calls of __getitems__ at once:" in loader_of(InBulk(), concurrency=3).explain()
    assert "at once" not in loader_of(Store()).explain()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"concurrency": 0}, "concurrency=0 is not valid"),
        ({"concurrency": True}, "concurrency=True is not valid"),
        ({"concurrency": 2, "mode": "torch"}, "concurrency=2 conflicts with mode='torch'"),
    ],
)
def test_bad_arguments(options, words):
    with pytest.raises(ValueError, match=words):
        DataLoader(np.arange(4), **options)


def test_a_graph_in_which_it_would_do_nothing_is_refused(make_loader):
    with pytest.raises(ValueError, match="concurrency=2 would have no effect"):
        make_loader(numbers(8).map(str).sharding_filter().batch(2), concurrency=2).explain()


@pytest.mark.skipif(FREE_THREADED, reason="what another thread has made may wait for a collection")
@either_store
def test_errors_that_never_get_their_turn_do_not_keep_the_dataset(store):
    """From Python 3.12, their tracebacks lead to the pool's frames."""
    dataset = store(bad=range(4, 40), holds=lambda store, index: index == 4 and len(store.begun) < 12)
    before, text = until_error(loader_of(dataset, concurrency=4), OSError)
    assert indices(before) == [0, 1, 2, 3] and "file 4" in text
    dropped = weakref.ref(dataset)
    del dataset
    wait_until(lambda: dropped() is None)
