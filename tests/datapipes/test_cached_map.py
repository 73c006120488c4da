import collections
import copy
import dataclasses
import gc
import multiprocessing
import operator
import os
import pickle
import random
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    MIB,
    DieOnce,
    Filled,
    IterableWrapper,
    Log,
    StockLoader,
    assert_filled,
    assert_same,
    draws,
    indices,
    numbers,
    same,
    shared_bytes,
    wait_until,
)
from torchdata.dataloader2 import MultiProcessingReadingService

from torchdata_ext._system import shm
from torchdata_ext.datapipes.cached_map import CachedMap

FORK = multiprocessing.get_context("fork")
MODULE_GENERATOR = np.random.default_rng(5)


@dataclasses.dataclass
class Entry:
    path: Path
    tags: set


class Logged:
    def __init__(self, folder, fn=same):
        self.log, self.fn = Log(folder / "loads"), fn

    def __call__(self, item):
        self.log(repr(item).replace("\n", ""))
        return self.fn(item)

    def counts(self):
        return collections.Counter(self.log.lines())


class Noise:
    """Draws from every kind of generator."""

    def __init__(self, seed=0):
        self.owned = random.Random(seed), np.random.default_rng(seed), torch.Generator().manual_seed(seed)

    def numbers(self):
        python, numpy, tensors = self.owned
        own = python.random(), numpy.random(), torch.rand((), generator=tensors).item()
        return *own, MODULE_GENERATOR.random(), random.random(), np.random.randn(), torch.rand(()).item()

    def load(self, index):
        return index, self.numbers()

    def augment(self, sample):
        return *sample, self.numbers()


def once_each(count):
    return {str(index): 1 for index in range(count)}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"num_workers": 0},
        {"mode": "replicas"},
        {"mode": "pooled"},
        {"between_epochs": "restart"},
        {"cls": StockLoader},
    ],
    ids=str,
)
def test_data_that_fits_is_loaded_once_in_all(make_loader, tmp_path, arguments):
    load = Logged(tmp_path, Filled(100_000))
    cached = numbers(40).shuffle().sharding_filter().cached_map(load, max_bytes=4_100_000)
    loader = make_loader(cached.batch(4).collate(), **arguments)
    for _ in range(3):
        batches = list(loader)
        assert sorted(indices(batches)) == list(range(40))
        for batch in batches:
            assert_filled(batch)
    assert load.counts() == once_each(40)
    assert loader.reading_service.stats().mode == arguments.get("mode", "lanes")
    assert "cached_map(Logged, 3.9 MiB)" in loader.reading_service.explain()
    entries, size, limit = cached.cache_info()
    assert entries == 40 and 4_000_000 < size <= limit == 4_100_000


@pytest.mark.torchdata_makes_cycles
def test_one_cache_serves_other_loaders_and_no_loader(tmp_path):
    load = Logged(tmp_path)
    pipe = numbers(30).shuffle().sharding_filter().cached_map(load, "1MiB")
    with StockLoader(pipe, reading_service=MultiProcessingReadingService(2, "fork")) as stock:
        torchs = torch.utils.data.DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork")
        for loader in (stock, stock, torchs, pipe, copy.deepcopy(pipe)):
            assert sorted(loader) == list(range(30))
    assert load.counts() == once_each(30) and len(pipe) == 30


def test_workers_that_want_one_item_at_once_load_it_once(make_loader, tmp_path):
    load = Logged(tmp_path, Filled(MIB))
    pipe = numbers(20).cached_map(load, "32MiB").sharding_filter()
    assert [s["index"] for s in make_loader(pipe, num_workers=4, mode="replicas")] == list(range(20))
    assert load.counts() == once_each(20)


def test_a_cache_that_is_too_small_fills_and_then_holds(make_loader, tmp_path):
    load, before = Logged(tmp_path, Filled(100_000)), shared_bytes([os.getpid()])
    cached = numbers(40).shuffle().sharding_filter().cached_map(load, 1_050_000)
    loader = make_loader(cached)
    for _ in range(3):
        assert sorted(sample["index"] for sample in loader) == list(range(40))
    assert collections.Counter(load.counts().values()) == {1: 10, 3: 30}
    loader.shutdown()
    assert 1_000_000 < shared_bytes([os.getpid()]) - before <= shm.whole_pages(1_050_000)


def test_an_item_larger_than_the_cache_leaves_room_for_the_others(tmp_path):
    load = Logged(tmp_path, bytes)
    pipe = IterableWrapper([MIB, 10, 20]).cached_map(load, 1000)
    assert [list(map(len, pipe)) for _ in range(2)] == [[MIB, 10, 20]] * 2
    assert load.counts() == {str(MIB): 2, "10": 1, "20": 1}
    assert list(numbers(3).cached_map(same, 1)) == [0, 1, 2]


def test_only_what_is_filled_takes_memory_and_it_goes_with_the_pipe(tmp_path):
    gc.collect()
    before = shared_bytes([os.getpid()])
    pipe = numbers(5000).cached_map(operator.neg, 10**18)
    assert list(pipe) == list(pipe) == [-i for i in range(5000)]
    assert pipe.cache_info().entries == 5000
    assert 0 < shared_bytes([os.getpid()]) - before < MIB
    del pipe
    assert shared_bytes([os.getpid()]) == before


def test_changing_a_result_changes_neither_the_cache_nor_what_the_function_holds():
    def sample():
        large = torch.ones(300, 300)
        return {"list": [1], "small": np.ones(3), "large": large.numpy()[::2], "tensor": large[:, ::3]}

    held, strides = sample(), set()
    pipe = numbers(1).cached_map(lambda _: held, "8MiB")
    for _ in range(3):
        (result,) = pipe
        assert_same(result, sample())
        strides.add((result["large"].strides, result["tensor"].stride()))
        result["list"].append(2)
        for name in ("small", "large", "tensor"):
            result[name] += 1
    assert_same(held, sample())
    assert len(strides) == 1


def test_equal_keys_meet_and_different_ones_do_not():
    text, grid = "ab" * 3, np.arange(4).reshape(2, 2)
    groups = [
        [(text, text), (text, "".join(["ab"] * 3))],
        [{"a": 1, "b": [2]}, {"b": [2], "a": 1}],
        [Entry(Path("a/b"), {0, 8}), Entry(Path("a") / "b", {8, 0})],
        [grid, np.asfortranarray(grid)],
        [torch.arange(4)[:2], torch.arange(2)],
        *([key] for key in (0, 1, -1, 2**70, "1", b"1", 1.0, True, None, (1,), [1], "a/b", Path("a/b"))),
        *([key] for key in (grid.T, grid.ravel(), grid.view(np.uint64), torch.arange(1, 3), {"a": 2})),
    ]
    calls = iter(range(100))
    pipe = IterableWrapper([key for group in groups for key in group], deepcopy=False)
    results = list(pipe.cached_map(lambda _: next(calls), "1MiB"))
    assert results == [number for number, group in enumerate(groups) for _ in group]


def test_key_picks_the_identity():
    items = IterableWrapper([{"id": i % 2, "lock": threading.Lock(), "n": i} for i in range(4)], False)
    pipe = items.cached_map(operator.itemgetter("n"), "1MiB", key=operator.itemgetter("id"))
    assert list(pipe) == [0, 1, 0, 1]
    with pytest.raises(TypeError, match=r"cannot use \{'id': 0.* as a key .*lock.* Pass key="):
        list(items.cached_map(len, "1MiB"))


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"cannot store what <lambda> returned for 0 .*lock"):
        list(numbers(1).cached_map(lambda _: threading.Lock(), "1MiB"))
    with pytest.raises(ValueError, match="max_bytes=0 is not a size"):
        numbers(1).cached_map(same, 0)
    with pytest.raises(TypeError, match="fn='load'"):
        numbers(1).cached_map("load", 100)
    with pytest.raises(TypeError, match="key='id' is not a function"):
        numbers(1).cached_map(same, 100, "id")
    with pytest.raises(TypeError, match=r"got list.*from_dataset"):
        CachedMap([1], same, 100)


def test_an_exception_is_not_cached():
    divisors = iter([0, 2])
    pipe = numbers(1).cached_map(lambda _: 1 / next(divisors), "1MiB")
    with pytest.raises(ZeroDivisionError):
        list(pipe)
    assert list(pipe) == list(pipe) == [0.5]


def test_a_pickle_holds_no_entry_and_opens_empty_without_the_cache():
    pipe = numbers(4).cached_map(Filled(MIB), "8MiB")
    list(pipe)
    state = pickle.dumps(pipe)
    assert len(state) < 2000 and pickle.loads(state).cache_info().entries == 4
    del pipe
    again = pickle.loads(state)
    assert again.cache_info() == (0, 0, 8 * MIB)
    assert [sample["index"] for sample in again] == [0, 1, 2, 3]


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_output_does_not_depend_on_what_is_cached(make_loader, mode):
    def run(max_bytes, num_workers=2):
        MODULE_GENERATOR.bit_generator.state = start
        noise = Noise()
        pipe = numbers(12).shuffle().sharding_filter().cached_map(noise.load, max_bytes).map(noise.augment)
        loader = make_loader(pipe, mode=mode, num_workers=num_workers)
        return [list(loader) for _ in range(2)]

    start = MODULE_GENERATOR.bit_generator.state
    first, second = epochs = run("1MiB")
    assert epochs == run(1) == run(1000)
    assert mode == "replicas" or epochs == run("1MiB", 0)
    assert sorted(sample[:2] for sample in first) == sorted(sample[:2] for sample in second)
    assert len({number for sample in first for number in sample[1]}) == 12 * 7
    assert len({number for sample in first + second for number in sample[2]}) == 24 * 7


@pytest.mark.parametrize("normals", [1, 2])
def test_the_callers_generators_stay_as_they_were(normals):
    def next_draws(between):
        noise = Noise()
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        np.random.randn(normals)  # an odd number leaves a spare one
        between(noise)
        own_python, own_numpy, own_torch, _, *global_ones = noise.numbers()
        return own_python, own_numpy, own_torch, global_ones, np.random.rand(700).tolist()

    assert next_draws(lambda noise: list(numbers(3).cached_map(noise.load, "1MiB"))) == next_draws(id)


def test_the_seed_of_a_generator_that_the_function_owns_matters():
    one, same_seed, other = (next(iter(numbers(1).cached_map(Noise(s).load, 1)))[1][:3] for s in (1, 1, 2))
    assert one == same_seed and not set(one) & set(other)


def test_a_function_that_draws_is_isolated_in_a_background_thread_too():
    pipe, results = numbers(5).cached_map(draws, 1), []
    thread = threading.Thread(target=results.extend, args=(pipe,))
    thread.start()
    thread.join()
    assert_same(results, list(pipe))


def test_the_cache_outlives_a_worker_that_dies_while_it_loads(make_loader, tmp_path):
    load = Logged(tmp_path, DieOnce(tmp_path, {7}))
    loader = make_loader(numbers(20).sharding_filter().cached_map(load, "1MiB"))
    with pytest.warns(Warning, match="SIGKILL"):
        assert list(loader) == list(range(20))
    assert list(loader) == list(range(20))
    assert load.counts() == {**once_each(20), "7": 2}


def _hang(started):
    started.set()
    signal.pause()


def _is_blocked_on_a_lock(pid):
    return any("->" in line and f" {pid} " in line for line in Path("/proc/locks").read_text().splitlines())


def test_a_process_takes_over_an_item_whose_loader_is_killed():
    started = FORK.Event()
    pipe = numbers(1).cached_map(lambda _: "second" if started.is_set() else _hang(started), "1MiB")
    first, second = (FORK.Process(target=list, args=(pipe,), daemon=True) for _ in range(2))
    first.start()
    started.wait()
    second.start()
    wait_until(lambda: _is_blocked_on_a_lock(second.pid))
    first.kill()
    first.join(), second.join()
    assert pipe.cache_info().entries == 1 and list(pipe) == ["second"]


def _die_in_write(pipe, number):
    """Die halfway through the `number`th write to the cache."""
    real, calls = os.pwrite, iter(range(100))

    def pwrite(fd, data, offset):
        if next(calls) == number:
            real(fd, data[: len(data) // 2 if len(data) > 16 else None], offset)
            os.kill(os.getpid(), signal.SIGKILL)
        return real(fd, data, offset)

    os.pwrite = pwrite
    list(pipe)


@pytest.mark.parametrize("number", range(8))
def test_a_writer_that_is_killed_leaves_no_lock_and_no_half_entry(tmp_path, number):
    load = Logged(tmp_path, Filled(100_000))
    pipe = IterableWrapper([1, 2, 3]).cached_map(load, "1MiB")
    child = FORK.Process(target=_die_in_write, args=(pipe, number))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    for _ in range(2):
        assert_same(list(pipe), [load.fn(index) for index in (1, 2, 3)])
    assert sorted(load.counts().values()) == [1, 1, 2]


def _check_every_item(keys, load):
    os._exit(any(load(key) != str(key) * (key % 50) for key in keys))


def test_many_writers_and_readers_at_once():
    pipe = numbers(0).cached_map(lambda key: str(key) * (key % 50), "8MiB")
    orders = [random.Random(seed).sample(range(1000), 1000) for seed in range(4)]
    children = [FORK.Process(target=_check_every_item, args=(keys, pipe._function())) for keys in orders]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert pipe.cache_info().entries == 1000


@pytest.mark.parametrize("size", [10, MIB])
def test_a_read_only_result_can_be_changed_in_place(size):
    pipe = IterableWrapper([size, size]).cached_map(lambda n: [np.frombuffer(bytes(n), np.uint8)], 4 * MIB)
    for (array,) in pipe:
        array += 1
        assert array.sum() == size
    assert pipe.cache_info().entries == 1
