import copy
import functools
import os
import pickle
import threading

import h5py
import numpy as np
import pytest
import torch
from support import in_forked_child
from torch.utils.data import DataLoader

from torchdata_ext.datapipes.handle_cache import HandleCache


class Handle:
    def __init__(self, key):
        if key == "missing":
            raise FileNotFoundError(key)
        self.key, self.pid, self.closes = key, os.getpid(), 0

    def close(self):
        self.closes += 1
        if self.key == "stuck":
            raise OSError("cannot close")


class Rows:
    def __init__(self, paths):
        self.paths = paths
        self.files = HandleCache(functools.partial(h5py.File, mode="r"), max_open=2)

    def __len__(self):
        return 10 * len(self.paths)

    def __getitem__(self, index):
        return self.files[self.paths[index // 10]]["rows"][index % 10]


@pytest.fixture
def hdf5_paths(tmp_path):
    paths = [tmp_path / f"часть {n}.h5" for n in range(4)]
    for path, rows in zip(paths, np.arange(4000).reshape(4, 10, 100), strict=True):
        with h5py.File(path, "w") as file:
            file.create_dataset("rows", data=rows, chunks=(1, 100), compression="gzip")
    return paths


def test_the_least_recently_used_handle_is_closed():
    cache = HandleCache(Handle, max_open=2)
    a, b = cache["a"], cache["b"]
    assert cache["a"] is a
    cache["c"]
    assert (a.closes, b.closes, len(cache)) == (0, 1, 2)
    assert "b" not in cache
    assert cache["b"] is not b


def test_room_is_made_before_opening():
    open_at_the_time = []
    cache = HandleCache(lambda key: open_at_the_time.append(len(cache)), max_open=2)
    for key in "abcd":
        cache[key]  # the handles are None, which has no close()
    assert open_at_the_time == [0, 1, 1, 1]


def test_a_failed_open_is_not_remembered():
    cache = HandleCache(Handle)
    with pytest.raises(FileNotFoundError):
        cache["missing"]
    assert len(cache) == 0


def test_close_reaches_every_handle_and_leaves_the_cache_usable():
    cache = HandleCache(Handle)
    handles = [cache[key] for key in ("a", "stuck", "b")]
    with pytest.raises(OSError, match="cannot close"):
        cache.close()
    cache.close()
    assert [handle.closes for handle in handles] == [1, 1, 1]
    assert cache["a"].closes == 0


def test_dropping_the_cache_closes_its_handles():
    cache = HandleCache(Handle)
    handle = cache["a"]
    del cache
    assert handle.closes == 1


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_starts_empty(clone):
    cache = HandleCache(Handle, max_open=1)
    original = cache["a"]
    twin = clone(cache)
    assert len(twin) == 0
    assert twin["a"] is not original
    twin["b"]
    assert (len(twin), original.closes) == (1, 0)


def test_the_first_pickled_form_still_opens():
    cache = HandleCache.__new__(HandleCache)
    cache.__setstate__({"version": 1, "open_fn": Handle, "max_open": 3, "attributes": {}})
    assert cache["a"].key == "a"
    with pytest.raises(ValueError, match="newer"):
        cache.__setstate__({"version": 99})


def test_a_forked_child_closes_its_copies_and_opens_its_own():
    cache, other = HandleCache(Handle), HandleCache(Handle)
    inherited = [cache["a"], other["stuck"]]

    def check():
        assert len(cache) == 0
        assert cache["a"].pid == os.getpid()
        assert [handle.closes for handle in inherited] == [1, 1]

    in_forked_child(check)
    assert cache["a"] is inherited[0]
    assert inherited[0].closes == 0
    with pytest.raises(OSError):
        other.close()


def test_a_fork_while_another_thread_is_opening_does_not_block_the_child():
    opening, finish = threading.Event(), threading.Event()

    def open_fn(key):
        if key == "slow":
            opening.set()
            finish.wait()
        return Handle(key)

    cache = HandleCache(open_fn)
    thread = threading.Thread(target=cache.__getitem__, args=["slow"])
    thread.start()
    try:
        opening.wait()
        in_forked_child(lambda: cache["a"])
    finally:
        finish.set()
        thread.join()


def test_hdf5_does_not_share_the_parents_open_file(hdf5_paths):
    cache = HandleCache(h5py.File)
    inherited = cache[hdf5_paths[0]]
    descriptor = inherited.id.get_vfd_handle()
    os.lseek(descriptor, 7, os.SEEK_SET)

    def check():
        os.lseek(cache[hdf5_paths[0]].id.get_vfd_handle(), 99, os.SEEK_SET)

    in_forked_child(check)
    assert os.lseek(descriptor, 0, os.SEEK_CUR) == 7
    cache.close()
    assert not inherited


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_read_hdf5_right_after_the_parent_has_read(hdf5_paths, method):
    dataset = Rows(hdf5_paths)
    dataset[0]
    order = np.random.default_rng(0).permutation(40).tolist()
    loader = DataLoader(dataset, batch_size=4, sampler=order, num_workers=2, multiprocessing_context=method)
    assert torch.equal(torch.cat(list(loader)), torch.arange(4000).view(40, 100)[order])
    assert dataset[9][0] == 900
    dataset.files.close()


def test_bad_arguments():
    with pytest.raises(TypeError, match="open_fn"):
        HandleCache("data.h5")
    with pytest.raises(ValueError, match="max_open"):
        HandleCache(Handle, max_open=0)
    with pytest.raises(TypeError, match="max_open"):
        HandleCache(Handle, max_open=None)
    with pytest.raises(TypeError, match="not iterable"):
        list(HandleCache(Handle))
