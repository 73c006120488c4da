"""Threads of one process that share an array, a list, open files or a cache. Video has a file of its own."""

import ctypes
import gzip
import io
import itertools
import os
import pickle
import random
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import in_forked_child, numbers, wait_until

from torchdata_ext import HandleCache, MemmapArray, SharedList
from torchdata_ext._transport import codec
from torchdata_ext.datapipes import _cache_key
from torchdata_ext.datapipes._cache_store import Store

WAIT_S = 60


@pytest.fixture
def pool():
    """Eight threads, which take turns far more often than usual."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as threads:
        yield threads
    sys.setswitchinterval(interval)


def is_in(thread, function):
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_code.co_name == function


# MemmapArray and SharedList


@pytest.mark.parametrize("shape", [(64,), (64, 5), (64, 2000), (64, 0)], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_threads_read_an_array_from_its_first_use(tmp_path, pool, shape, order):
    values = np.asarray(np.random.default_rng(0).random(shape), order=order)
    np.save(tmp_path / "a.npy", values)
    for _ in range(5):
        array = MemmapArray(tmp_path / "a.npy")
        assert np.array_equal(list(pool.map(array.__getitem__, range(-64, 64))), [*values, *values])
    with pytest.raises(IndexError, match=r"a\.npy"):
        pool.submit(array.__getitem__, 64).result()


def test_only_threads_that_take_turns_read_a_small_row_without_the_gil(tmp_path, monkeypatch):
    values, touched = np.arange(40).reshape(10, 4), []
    np.save(tmp_path / "a.npy", values)
    array = MemmapArray(tmp_path / "a.npy")
    array[0]
    monkeypatch.setattr(ctypes, "memmove", lambda _, *source: touched.append(ctypes.string_at(*source)))
    with ThreadPoolExecutor(1) as other:
        assert np.array_equal(list(other.map(array.__getitem__, [3, 4, 5])), values[3:6])
    array[-1]
    assert touched == [values[3].tobytes(), values[9].tobytes()]


def test_threads_read_slice_and_pickle_a_shared_list(pool):
    records = SharedList({"n": n, "x": torch.full((100,), n)} for n in range(200))

    def read(n):
        return records[n]["x"][0].item(), pickle.loads(pickle.dumps(records[n:]))[0]["n"]

    assert list(pool.map(read, range(200))) == [(n, n) for n in range(200)]


# HandleCache


class Handles:
    """An ``open_fn`` that, like LMDB, refuses to open a key twice."""

    def __init__(self, on_open=lambda key: None, on_close=lambda key: None):
        self.on_open, self.on_close, self.open, self.opened = on_open, on_close, {}, []

    def __call__(self, key):
        handle = Handle(self, key)
        assert self.open.setdefault(key, handle) is handle
        self.opened.append(key)
        self.on_open(key)
        return handle


class Handle:
    def __init__(self, owner, key):
        self.owner, self.key, self.closed = owner, key, False

    def close(self):
        self.closed = True
        self.owner.on_close(self.key)
        del self.owner.open[self.key]


def test_threads_open_different_files_at_the_same_time(pool):
    together = threading.Barrier(8, timeout=WAIT_S)
    cache = HandleCache(Handles(lambda key: together.wait()))
    assert [handle.key for handle in pool.map(cache.__getitem__, range(8))] == list(range(8))


@pytest.mark.parametrize("slow", ["on_open", "on_close"])
def test_a_key_that_is_opening_or_closing_is_waited_for(pool, slow):
    started, go_on, found = threading.Event(), threading.Event(), []
    handles = Handles(**{slow: lambda key: key == "a" and (started.set(), go_on.wait(WAIT_S))})
    cache = HandleCache(handles, max_open=1)
    first = pool.submit(lambda: [cache[key] for key in ("a" if slow == "on_open" else "ab")])
    assert started.wait(WAIT_S)
    second = threading.Thread(target=lambda: found.append(cache["a"]))
    second.start()
    wait_until(lambda: is_in(second, "wait"))
    go_on.set()
    second.join()
    assert (found[0] is first.result()[0]) == (slow == "on_open")
    assert not found[0].closed


def test_a_threads_last_handles_stay_open_until_it_ends():
    cache = HandleCache(Handles(), max_open=4)
    with ThreadPoolExecutor(1) as other:
        theirs = list(other.map(cache.__getitem__, "abcde"))
        for key in range(20):
            cache[key]
        assert [handle.closed for handle in theirs] == [True, False, False, False, False]
        assert len(cache) == 8
    cache["one more"]
    assert all(handle.closed for handle in theirs)
    assert len(cache) == 4


def test_no_handle_is_closed_under_its_user(pool):
    handles = Handles()
    cache = HandleCache(handles, max_open=2)

    def use(seed):
        keys = random.Random(seed)
        for _ in range(200):
            pair = cache[keys.randrange(30)], cache[keys.randrange(30)]
            os.sched_yield()
            assert not any(handle.closed for handle in pair)

    list(pool.map(use, range(8)))
    assert len(handles.opened) > 30
    cache.close()
    assert not handles.open


@pytest.mark.parametrize("kind", ["bytes", "text", "gzip", "tar.gz", "zip", "npz"])
def test_a_child_closes_a_file_that_a_thread_was_reading_at_the_fork(tmp_path, pool, kind):
    path, reading, go_on = tmp_path / "data.npz", threading.Event(), threading.Event()
    np.savez(path, rows=np.arange(3))
    if "gz" in kind:
        tarfile.open(path, "w:gz").close()

    class SlowDisk(io.FileIO):
        def readall(self):
            if threading.current_thread().name.startswith("ThreadPoolExecutor"):
                reading.set()
                go_on.wait(WAIT_S)
            return super().readall()

    def open_slowly(*_):
        return file

    def child():
        cache["another"]
        assert file.closed

    openers = {
        "bytes": open_slowly,
        "text": lambda _: io.TextIOWrapper(file, "ascii"),
        "gzip": gzip.open,
        "tar.gz": lambda path: tarfile.open(path, "r:gz"),  # noqa: SIM115
        "zip": zipfile.ZipFile,
        "npz": np.load,
    }
    with io.BufferedReader(SlowDisk(path)) as file:
        cache = HandleCache(lambda key: openers[kind](key) if key == path else None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("builtins.open", open_slowly)
            patch.setattr("io.open", open_slowly)
            cache[path]
        pool.submit(file.read)
        try:
            assert reading.wait(WAIT_S)
            in_forked_child(child)
        finally:
            go_on.set()
        cache.close()


def test_a_failed_open_lets_the_next_thread_try(pool):
    attempts = itertools.count()
    cache = HandleCache(lambda key: 1 / next(attempts))
    errors = [future.exception() for future in [pool.submit(cache.__getitem__, "a") for _ in range(8)]]
    assert (sum(error is not None for error in errors), cache["a"]) == (1, 1.0)


# The store of cached_map


def fetch(store, key, load):
    """What ``cached_map`` does with its store."""
    digest = _cache_key.digest(key)
    if store.get(digest) is None:
        with store.loading(digest):
            if store.get(digest) is None:
                store.put(digest, codec.pack(load(key), writable=True))
    stream, *arrays = store.get(digest).parts
    return pickle.loads(stream.data, buffers=arrays)


def test_threads_load_each_entry_once_and_different_entries_at_the_same_time(pool):
    store, together, loads = Store.open(1 << 22), threading.Barrier(8, timeout=WAIT_S), []

    def load(key):
        loads.append(key)
        if key < 8:
            together.wait()
        return np.full(1000, key)

    keys = [*range(8), *(key for key in range(100) for _ in range(8))]
    assert [row[-1] for row in pool.map(lambda key: fetch(store, key, load), keys)] == keys
    assert (sorted(loads), store.totals()[0]) == (list(range(100)), 100)


def test_a_thread_waits_for_the_one_that_loads_but_a_forked_child_is_free(pool):
    store, started, go_on, found = Store.open(1 << 20), threading.Event(), threading.Event(), []

    def fail(key):
        started.set()
        go_on.wait(WAIT_S)
        raise KeyError(key)

    def child():
        assert fetch(store, "other", len) == 5

    first = pool.submit(fetch, store, "key", fail)
    assert started.wait(WAIT_S)
    second = threading.Thread(target=lambda: found.append(fetch(store, "key", len)))
    second.start()
    try:
        wait_until(lambda: is_in(second, "loading"))
        in_forked_child(child)
        assert not found
    finally:
        go_on.set()
        second.join()
    assert isinstance(first.exception(), KeyError)
    assert (found, fetch(store, "other", fail)) == ([3], 5)


def test_threads_share_one_cached_map(pool):
    pipe = numbers(100).cached_map(np.arange, "1MiB")
    expected = [list(range(n)) for n in range(100)]
    with ThreadPoolExecutor(1) as first:  # this call finds out that the function draws no random numbers
        first.submit(pipe._function(), 0).result()
    for _ in range(2):
        assert [row.tolist() for row in pool.map(pipe._function(), range(100))] == expected
    assert pipe.cache_info().entries == 100
