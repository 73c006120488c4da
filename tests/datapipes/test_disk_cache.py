"""`CachedDataset`, and the cache on disk that it shares with `cached_map`."""

import collections
import fcntl
import itertools
import multiprocessing
import os
import pickle
import random
import re
import resource
import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import MIB, Log, assert_same, in_forked_child, numbers, seeds
from torch.utils import data

from torchdata_ext import CachedDataset, DataLoader, WorkerError, rng
from torchdata_ext._system import shm
from torchdata_ext.datapipes import _cache_folder

FORK = multiprocessing.get_context("fork")
INDEX, VALUES = "torchdata-ext-cache-1.index", "torchdata-ext-cache-1.values"


class Rows:
    """Notes each load. A sample shows its index, plus `shift`, in all its bytes."""

    def __init__(self, folder, count=20, size=1000, shift=0):
        self.log, self.count, self.size, self.shift = Log(folder / "loads"), count, size, shift

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.log(range(self.count)[index])
        return np.full(self.size // 4, index + self.shift, np.int32)

    def loads(self):
        """Since the last call."""
        lines = self.log.lines()
        self.log.path.write_text("")
        return sorted(map(int, lines))


class Made:
    def __init__(self, make):
        self.make = make

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.make(index)


def read_all(dataset, order=None):
    for index in order or range(len(dataset)):
        assert (dataset[index] == index).all()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "cache"


@pytest.mark.parametrize("cls", [DataLoader, data.DataLoader])
def test_without_a_folder_workers_share_one_cache_in_memory(cls, tmp_path):
    rows = Rows(tmp_path)
    cached = CachedDataset(rows, "1MiB")
    for _ in range(2):
        assert sorted(torch.cat(list(cls(cached, 4, True, num_workers=2)))[:, 0].tolist()) == list(range(20))
    assert cached[np.int64(3)][0] == cached[torch.tensor(3)][0] == 3
    assert rows.loads() == list(range(20)) and cached.cache_info().entries == 20


def test_a_later_run_loads_only_each_workers_first_hit(tmp_path, folder, start_method):
    rows = Rows(tmp_path, size=100_000)
    for loads in (list(range(20)), [0, 4]):
        cached = CachedDataset(rows, "10MiB", folder)
        loader = DataLoader(cached, 4, num_workers=2, multiprocessing_context=start_method)
        assert torch.cat(list(loader))[:, -1].tolist() == list(range(20))
        assert rows.loads() == loads
    assert cached.cache_info() == (20, size_of(folder), 10 * MIB)


@pytest.mark.parametrize("arguments", [{}, {"mode": "pooled"}, {"concurrency": 3}], ids=str)
def test_cached_map_keeps_its_results_for_the_next_graph(make_loader, tmp_path, folder, arguments):
    rows = Rows(tmp_path)
    for most in (20, 2 * arguments.get("concurrency", 1)):
        pipe = numbers(20).shuffle().sharding_filter().cached_map(rows.__getitem__, MIB, folder=folder)
        assert sorted(row[0] for row in make_loader(pipe, **arguments)) == list(range(20))
        assert 0 < len(rows.loads()) <= most


def varied(index):
    image = Image.fromarray(np.full((4, 6, 3), index, np.uint8))
    large = torch.full((200, 100), index, dtype=torch.float32).T
    return {"image": image, "large": large, "small": np.arange(index), "text": f"é{index}", "none": None}


@pytest.mark.skipif(np.__version__ < "2", reason="it holds an array of a newer NumPy, which is a miss")
def test_a_folder_of_version_1_opens_with_all_its_entries(folder):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "cache_v1", folder)
    loads = []
    cached = CachedDataset(Made(lambda index: loads.append(index) or varied(index)), MIB, folder)
    for index in range(2):
        assert_same(cached[index], varied(index))
    pipe = numbers(1).map("key {}".format).cached_map(lambda key: loads.append(key) or 7, MIB, folder=folder)
    assert list(pipe) == [7]
    assert loads == [0, "key 0"] and cached.cache_info().entries == 3


def test_a_class_of_the_main_script_is_stored_by_name(folder, monkeypatch):
    def run():
        point = collections.namedtuple("Point", "x", module="__main__")
        monkeypatch.setattr("__main__.Point", point, raising=False)
        loads = multiprocessing.Value("i")

        def load(index, point=point):
            loads.value += 1
            return point(index)

        dataset = CachedDataset(Made(load), MIB, folder)
        assert [type(one) for one in DataLoader(dataset, None, num_workers=1, mode="auto")] == [point] * 8
        return loads.value

    in_forked_child(run)
    assert run() == 1


def test_runs_and_threads_fill_one_folder_at_once_within_the_limit(tmp_path, folder):
    rows, limit, start = Rows(tmp_path, 300, 2000), 400_000, FORK.Barrier(3)

    def run():
        start.wait()
        cached = CachedDataset(rows, limit, folder)
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(read_all, [cached] * 2, [range(300), random.sample(range(300), 300)]))

    runs = [FORK.Process(target=run) for _ in range(3)]
    for process in runs:
        process.start()
    for process in runs:
        process.join()
    assert [process.exitcode for process in runs] == [0] * 3
    assert limit - 2300 < size_of(folder) <= limit
    rows.loads()
    read_all(cached := CachedDataset(rows, limit, folder))
    misses = 300 - cached.cache_info().entries
    assert misses < len(rows.loads()) <= misses + len(runs) < 130


@pytest.mark.parametrize("writes", range(11))
def test_a_kill_in_any_write_costs_only_that_entry(tmp_path, folder, writes):
    rows = Rows(tmp_path, 4, 100_000)

    def run():
        counter, write = itertools.count(), shm.write

        def dying(file, part, offset):
            if next(counter) == writes:
                write(file, part[: len(part) // 2], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            write(file, part, offset)

        shm.write = dying
        read_all(CachedDataset(rows, MIB, folder))

    process = FORK.Process(target=run)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    read_all(CachedDataset(rows, MIB, folder))
    rows.loads()
    read_all(CachedDataset(rows, MIB, folder))
    assert rows.loads() in ([0], [0, 1], [0, 2])  # one hit from each writer


@pytest.mark.parametrize("seed", seeds(40, 400))
def test_whatever_is_damaged_is_loaded_again_and_then_kept(tmp_path, folder, seed):
    draw, rows = random.Random(seed), Rows(tmp_path, size=40)
    read_all(cached := CachedDataset(rows, MIB, folder))
    path = folder / draw.choice([INDEX, VALUES])
    content = bytearray(path.read_bytes())
    start = draw.randrange(len(content))
    end = min(len(content), start + draw.choice([1, 8, 300, MIB]))
    content[start:end] = draw.choice(
        [draw.randbytes(end - start), bytes(end - start), b"\1" * (end - start), b""]
    )
    path.write_bytes(content)
    if seed % 10 == 0:
        path.unlink()
    if seed % 2 == 0:
        cached = CachedDataset(rows, MIB, folder)
    for _ in range(2):
        read_all(cached)
    rows.loads()
    read_all(cached)
    assert rows.loads() == []


def test_one_flipped_bit_loads_one_entry_again(tmp_path, folder):
    rows = Rows(tmp_path)
    read_all(CachedDataset(rows, MIB, folder))
    content = bytearray((folder / VALUES).read_bytes())
    content[content.index(np.full(250, 7, np.int32).tobytes()) + 500] ^= 1
    (folder / VALUES).write_bytes(content)
    rows.loads()
    read_all(CachedDataset(rows, MIB, folder))
    assert rows.loads() == [0, 7]


@pytest.mark.parametrize("room", [300, 5500])
def test_a_full_disk_gives_one_warning_for_all_workers_and_epochs(tmp_path, folder, room):
    said = multiprocessing.SimpleQueue()

    def run():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: str(folder) in str(message) and said.put(str(message))

        def fill_the_disk(*_):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))

        cached = CachedDataset(Made(lambda index: np.full(250, index, np.int32)), MIB, folder)
        loader = DataLoader(cached, 2, num_workers=2, worker_init_fn=fill_the_disk)
        for _ in range(2):
            assert torch.cat(list(loader))[:, 0].tolist() == list(range(8))
        assert cached.cache_info().entries == room // 1200

    in_forked_child(run)
    assert "cannot be written" in said.get() and said.empty()
    said.close()
    rows = Rows(tmp_path, 8)
    read_all(cached := CachedDataset(rows, MIB, folder))
    assert cached.cache_info().entries == 8 and size_of(folder) < 8 * 1350


def test_a_disk_that_is_full_from_the_start_is_used_once_it_has_room(tmp_path, folder, monkeypatch):
    def refuse(file, *_):
        if os.fstat(file.fileno()).st_nlink:
            raise OSError(28, os.strerror(28))
        write(file, *_)

    write, rows = shm.write, Rows(tmp_path)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Free some space") as caught:
        patch.setattr(shm, "write", refuse)
        read_all(cached := CachedDataset(rows, MIB, folder))
    assert len(caught) == 1
    read_all(cached)
    rows.loads()
    read_all(CachedDataset(rows, MIB, folder))
    assert rows.loads() == [0]


def test_a_stopped_writer_holds_nobody_up(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(_cache_folder, "_PATIENCE_S", 0.05)
    read_all(cached := CachedDataset(Rows(tmp_path), MIB, folder), range(5))
    with open(folder / INDEX, "rb") as index:
        fcntl.flock(index, fcntl.LOCK_EX)
        read_all(cached)
        read_all(CachedDataset(Rows(tmp_path), MIB, folder))
        assert cached.cache_info().entries == 5
    read_all(cached)
    assert cached.cache_info().entries == 20


def test_a_folder_that_is_deleted_and_refilled_is_not_mixed_with_the_run_before(tmp_path, folder):
    old = CachedDataset(Rows(tmp_path), MIB, folder)
    read_all(old, [0, 0])
    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="cannot be written"):
        read_all(old, [1])
    new = CachedDataset(Rows(tmp_path, shift=100), MIB, folder)
    assert [new[index][0] for index in (2, 2)] == [102, 102]
    read_all(old)
    assert [new[index][0] for index in range(20)] == list(range(100, 120))


@pytest.mark.parametrize("make", [lambda n: np.full(3, n), lambda n: Image.new("L", (3, 3), n), str])
def test_a_first_hit_that_differs_names_the_folder_and_no_later_hit_is_used(folder, make):
    before = CachedDataset(Made(make), MIB, folder)
    assert len([before[index] for index in range(8)]) == 8
    after = CachedDataset(Made(lambda index: make(index or 99)), MIB, folder)
    for index in (0, 1):
        with pytest.raises(ValueError, match=re.escape(f"The cache in {folder} differs")):
            after[index]


@pytest.mark.parametrize("from_a_pickle", [False, True])
def test_a_hit_on_a_new_entry_does_not_vouch_for_those_of_an_earlier_run(tmp_path, folder, from_a_pickle):
    stored = pickle.dumps(CachedDataset(Rows(tmp_path), MIB, folder))

    def run(shift):
        cached = pickle.loads(stored) if from_a_pickle else CachedDataset(Rows(tmp_path), MIB, folder)
        cached.dataset.shift = shift
        return cached

    read_all(run(0), [0])
    for changed in (run(100), run(100)):  # the first writes the entry that both then hit
        assert [changed[1][0], changed[1][0]] == [101, 101]
        for index in (0, 1):
            with pytest.raises(ValueError, match="differs"):
                changed[index]


def test_a_check_that_passes_does_not_undo_another_threads_that_has_failed(folder):
    def changed(index):
        if index == 0:
            with ThreadPoolExecutor(1) as thread, pytest.raises(ValueError, match="differs"):
                thread.submit(after.__getitem__, 1).result()
        return -index

    before = CachedDataset(Made(abs), MIB, folder)
    assert [before[index] for index in range(3)] == [0, 1, 2]
    after = CachedDataset(Made(changed), MIB, folder)
    for index in (0, 2):
        with pytest.raises(ValueError, match="differs"):
            after[index]
    after.dataset.make = None  # it refers to the cache


def test_each_worker_checks_for_itself_also_where_errors_are_skipped(tmp_path, folder):
    rows = Rows(tmp_path)
    read_all(cached := CachedDataset(rows, MIB, folder), [*range(20), 0])
    rows.shift = 1
    with pytest.raises(WorkerError, match=re.escape(str(folder))):
        list(DataLoader(cached, 4, num_workers=1, on_error="skip", max_errors=3))


@pytest.mark.parametrize(
    ("name", "message"), [("cat.jpg", "holds 'cat.jpg'"), ("torchdata-ext-cache-2.index", "format 2")]
)
def test_a_folder_with_other_things_is_refused_and_left_alone(folder, name, message):
    folder.mkdir(parents=True)
    (folder / name).write_text("mine")
    changed = folder.stat().st_mtime_ns
    with pytest.raises(ValueError, match=message) as caught:
        numbers(3).cached_map(abs, MIB, folder=folder)
    assert str(folder) in str(caught.value)
    assert [path.read_text() for path in folder.iterdir()] == [
        "mine"
    ] and folder.stat().st_mtime_ns == changed
    with pytest.raises(OSError, match=f"Cannot keep a cache.*{name}"):
        CachedDataset(range(3), MIB, folder / name)


def test_a_pickle_and_a_change_of_directory_keep_the_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = Rows(tmp_path)
    read_all(cached := CachedDataset(rows, MIB, "cache"))
    monkeypatch.chdir("/")
    rows.loads()
    read_all(pickle.loads(pickle.dumps(cached)))
    assert rows.loads() == [0]
    assert len(list(CachedDataset(Rows(tmp_path, 5), MIB, tmp_path / "cache"))) == 5


def owning():
    generator = np.random.default_rng(0)
    return lambda index: generator.random()


@pytest.mark.parametrize("arguments", [{}, {"concurrency": 2}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda index: random.random(),
        lambda index: np.random.rand() if index == 5 else 0.0,
        lambda index: torch.rand(()),
        lambda index: rng().random(),
        owning(),
    ],
    ids=["python", "numpy, rarely", "torch", "rng()", "its own"],
)
@pytest.mark.filterwarnings("ignore:Loading has drawn")
def test_a_sample_that_draws_is_refused(make, arguments):
    with pytest.raises(ValueError, match=r"Made, whose sample . draws.*augment after the cache"):
        list(DataLoader(CachedDataset(Made(make), MIB), 2, mode="auto", **arguments))


@pytest.mark.filterwarnings("ignore:Loading has drawn")
def test_draws_after_the_cache_or_from_the_index_are_not_refused():
    generator = random.Random()

    def from_the_index(index):
        generator.seed(index)
        return generator.random()

    cached = CachedDataset(Made(from_the_index), MIB)
    loader = DataLoader(Made(lambda index: (cached[index], random.random())), 8, concurrency=4)
    (first, noise), (second, other_noise) = next(iter(loader)), next(iter(loader))
    assert torch.equal(first, second) and not torch.equal(noise, other_noise)


def test_a_dataset_that_awaits_is_cached_under_concurrency():
    async def load(index):
        return index

    cached = CachedDataset(Made(load), MIB)
    with pytest.raises(TypeError, match="Pass concurrency"):
        cached[0]
    assert list(DataLoader(cached, None, concurrency=2)) == [cached[n] for n in range(8)] == list(range(8))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((numbers(3), MIB), "use cached_map"),
        ((range(3), 0), "max_bytes=0"),
        ((range(3), "10%", "cache"), "share of the memory"),
        ((range(3), MIB, ""), "is not a path"),
        ((range(3), MIB, True), "is not a path"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CachedDataset(*arguments)
