import copy
import gc
import itertools
import os
import pickle
import random
import signal
import sqlite3
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from support import MIB, StockLoader, keep_all, numbers, run_script, same, wait_until
from torch.utils.data import IterDataPipe
from torchdata.dataloader2 import MultiProcessingReadingService

from torchdata_ext._compat.datapipe_types import SHARDING_PRIORITIES

ITEM = 100_000


class Tracked:
    def __init__(self):
        self.alive, self.made = weakref.WeakValueDictionary(), 0

    def __call__(self, index):
        self.alive[index] = array = np.full(ITEM // 4, index, np.int32)
        self.made += 1
        return array


class Ahead:
    """A stage after the prefetch. It lets that fill up, and reports how many items it has read ahead."""

    def __init__(self, load, expected):
        self.load, self.expected = load, expected

    def __call__(self, array):
        if array[0] < 4:
            wait_until(lambda: len(self.load.alive) > self.expected)
        return int(array[0]), len(self.load.alive) - 1


class Closing(IterDataPipe):
    def __init__(self):
        self.closed = threading.Event()

    def __iter__(self):
        connection = sqlite3.connect(":memory:")  # refuses every thread but the one that made it
        try:
            while True:
                yield connection.execute("select 1").fetchone()[0]
        finally:
            connection.close()
            self.closed.set()


def first(array):
    return int(array[0])


def threads():
    return [thread for thread in threading.enumerate() if thread.name == "torchdata_ext prefetch"]


def add_draws(item):
    """Slow enough between its draws for another thread to get in."""
    before = random.random()
    os.sched_yield()
    return item, before, np.random.rand(), torch.rand(()).item()


def keep_half(_):
    return random.random() < 0.5


def test_it_reads_ahead_to_the_limit_and_no_further():
    load = Tracked()
    pipe = numbers(40).map(load).bounded_prefetch(5.5 * ITEM)
    assert not threads() and len(pipe) == 40
    for taken, index in enumerate(map(first, pipe), 1):
        wait_until(lambda: load.made >= min(40, taken + 6))  # noqa: B023
        assert index == taken - 1 and load.made == min(40, taken + 6) and pipe.held_bytes < 6.5 * ITEM
    assert not threads() and not load.alive


@pytest.mark.parametrize("items", [[], [None], [bytes(MIB), 0, bytes(MIB)]], ids=len)
def test_any_items_pass_under_any_limit(items):
    for limit in (1, MIB):
        assert list(numbers(len(items)).map(items.__getitem__).bounded_prefetch(limit)) == items


def test_it_stops_and_is_empty_after_a_break_a_reset_and_a_new_iterator():
    load = Tracked()
    pipe = numbers(40).map(load).bounded_prefetch(5.5 * ITEM)
    for _ in map(first, pipe):
        wait_until(lambda: len(load.alive) > 5)
        break
    assert not threads() and not load.alive and pipe.held_bytes == 0

    items = map(first, pipe)
    next(items)
    pipe.reset()
    assert not threads() and len(load.alive) <= 1
    with pytest.raises(RuntimeError, match="was reset while this iterator was in use"):
        next(items)

    stale = iter(pipe)
    next(stale)
    assert list(map(first, pipe)) == list(range(40)) and not threads()
    with pytest.raises(RuntimeError, match="invalidated"):
        next(stale)


def test_one_thread_opens_reads_and_closes_the_source():
    source = Closing()
    assert list(itertools.islice(source.bounded_prefetch(1000).bounded_prefetch(1000), 50)) == [1] * 50
    assert source.closed.is_set() and not threads()


def test_an_error_comes_after_the_items_before_it():
    pipe, seen = numbers(10).map(lambda i: 6 // (3 - i)).bounded_prefetch(MIB), []
    with pytest.raises(ZeroDivisionError):
        seen.extend(pipe)
    assert seen == [2, 3, 6] and not threads()


def test_ctrl_c_does_not_wait_for_the_item_that_is_loading():
    proceed, released = threading.Event(), []

    def load(index):
        if not proceed.is_set():
            time.sleep(0.05)  # so that the interrupt does not land inside the standard library's Condition
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            released.append(proceed.wait(30))
        return index

    pipe = numbers(3).map(load).bounded_prefetch(MIB)
    with pytest.raises(KeyboardInterrupt):
        list(pipe)
    proceed.set()
    assert list(pipe) == [0, 1, 2] and not threads()
    assert released == [True]


def test_the_cycle_collector_does_not_wait_long_for_the_item_that_is_loading():
    loading, proceed, released = threading.Event(), threading.Event(), []

    def load(index):
        if index == 1 and not proceed.is_set():
            loading.set()
            released.append(proceed.wait(30))
        return index

    pipe = numbers(3).map(load).bounded_prefetch(MIB)
    cycle = [iter(pipe)]
    cycle.append(cycle)
    assert next(cycle[0]) == 0 and loading.wait(30)
    reader = pipe._holder
    del cycle
    gc.collect()
    assert reader.stopped
    proceed.set()
    assert list(pipe) == [0, 1, 2] and not threads()
    assert released == [True]


def test_no_python_code_is_left_to_run_in_each_collection():
    """Python ignores what a collector's callback raises, and so would lose a Ctrl-C there."""
    assert list(numbers(3).bounded_prefetch(MIB)) == [0, 1, 2]
    called = []
    gc.collect()
    sys.setprofile(lambda frame, *_: called.append(frame.f_globals["__name__"]))
    gc.collect()
    sys.setprofile(None)
    assert called and not [name for name in called if name.startswith("torchdata_ext")]


@pytest.mark.parametrize("split", ["fork", "demux", "unzip"])
def test_a_branch_is_read_ahead_only_together_with_its_siblings(split):
    def branches():
        source = numbers(3000).map(lambda n: (n, n))
        return {
            "fork": lambda: [branch.map(max) for branch in source.fork(2)],
            "demux": lambda: [b.map(lambda n: n // 2) for b in numbers(6000).demux(2, lambda n: n % 2)],
            "unzip": lambda: source.unzip(2),
        }[split]()

    left, right = branches()
    apart = left.bounded_prefetch(MIB).zip(right.bounded_prefetch(MIB))
    assert [(*pair, threads()) for pair in apart] == [(n, n, []) for n in range(3000)]
    left, right = branches()
    together = iter(left.zip(right).bounded_prefetch(1000))
    assert next(together) == (0, 0) and threads()
    assert list(together) == [(n, n) for n in range(1, 3000)]


def test_copies_and_forks_of_a_running_pipe_start_afresh():
    pipe = numbers(20).sharding_filter().bounded_prefetch(200)
    items = iter(pipe)
    next(items)
    assert list(pickle.loads(pickle.dumps(pipe))) == list(copy.deepcopy(pipe)) == list(range(20))
    forked = torch.utils.data.DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork")
    assert list(forked) == list(range(20))
    assert list(items) == list(range(1, 20))


def test_a_script_that_ends_in_mid_epoch_exits_cleanly(tmp_path):
    source = """
        import torch
        from support import numbers

        def load(index):
            return (torch.ones(300, 300) @ torch.ones(300, 300)).sum()

        items = iter(numbers(10**9).map(load).bounded_prefetch("1GiB"))
        print(int(next(items)))
    """
    assert run_script(tmp_path, source) == "27000000\n"


def test_workers_divide_the_limit(make_loader):
    def pipe(expected):
        load = Tracked()
        return (
            numbers(80).sharding_filter().map(load).bounded_prefetch(11.5 * ITEM).map(Ahead(load, expected))
        )

    torchs = torch.utils.data.DataLoader(pipe(6), None, num_workers=2, multiprocessing_context="fork")
    ours = [(make_loader(pipe(12 // n), num_workers=n, mode="replicas"), 12 // n) for n in (1, 4)]
    for loader, expected in [(torchs, 6), *ours]:
        order, ahead = zip(*loader, strict=True)
        assert (list(order), max(ahead)) == (list(range(80)), expected)


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 0, "mode": "replicas"}, {"mode": "replicas"}], ids=str
)
def test_epochs_are_whole_after_a_break(make_loader, arguments):
    loader = make_loader(numbers(30).sharding_filter().map(same).bounded_prefetch(MIB), **arguments)
    for _ in loader:
        break
    assert not threads()
    assert list(loader) == list(loader) == list(range(30))
    assert loader.reading_service.stats().mode == arguments.get("mode", "lanes")


def test_it_works_under_the_stock_service_and_after_a_dispatcher(make_loader):
    pipe = numbers(30).sharding_filter().bounded_prefetch(MIB)
    with StockLoader(pipe, reading_service=MultiProcessingReadingService(2, "fork")) as loader:
        assert list(loader) == list(range(30))
    dealt = numbers(30).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    assert list(make_loader(dealt.bounded_prefetch(MIB).filter(keep_all))) == list(range(30))


def assert_as_without_prefetch(make_loader, build, **arguments):
    plain, ahead = (
        make_loader(build(prefetch), mode="replicas", **arguments)
        for prefetch in (same, lambda pipe: pipe.bounded_prefetch(MIB))
    )
    for _ in range(2):
        assert list(ahead) == list(plain)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_stages_on_both_sides_may_draw_from_the_global_generators(make_loader, num_workers):
    def build(prefetch):
        return prefetch(numbers(100).sharding_filter().map(add_draws)).map(add_draws)

    assert_as_without_prefetch(make_loader, build, num_workers=num_workers)


def test_a_stage_may_own_a_generator_in_the_calling_process(make_loader):
    def build(prefetch):
        generator = random.Random(0)
        return prefetch(numbers(300).sharding_filter().map(lambda _: generator.random()))

    assert_as_without_prefetch(make_loader, build, num_workers=0)


def test_a_random_filter_before_the_sharding_point_stays_apart_from_later_draws(make_loader):
    def build(prefetch):
        return prefetch(numbers(400).filter(keep_half).sharding_filter()).map(add_draws)

    assert_as_without_prefetch(make_loader, build)


@pytest.mark.parametrize("load", [same, add_draws])
def test_cached_map_in_the_thread_stays_apart_from_later_draws(make_loader, load):
    def build(prefetch):
        return prefetch(prefetch(numbers(100).sharding_filter().cached_map(load, 3000))).map(add_draws)

    assert_as_without_prefetch(make_loader, build)


def test_a_cached_map_that_does_not_draw_is_read_ahead():
    pipe = numbers(20).cached_map(same, MIB)
    for _ in pipe.bounded_prefetch(MIB):
        wait_until(lambda: pipe.cache_info().entries == 20)


def test_a_break_ends_a_thread_that_waits_for_its_turn():
    for _ in numbers(20).cached_map(add_draws, MIB).bounded_prefetch(MIB).bounded_prefetch(MIB):
        break
    assert not threads()
