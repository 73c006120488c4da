"""Findings about storage, on files that the kernel really reads.

A test cannot shrink the page cache, so it has the kernel drop its files instead.
"""

import itertools
import mmap
import os
import re
import resource
import shutil
import sys
import threading
import time

import numpy as np
import pytest
from diagnosed import Items, findings, goes_with_the_advised_number
from support import MIB

from torchdata_ext import BlockShuffleSampler, DataLoader, MemmapArray, VideoFrames
from torchdata_ext._system import activity, resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts reads as Linux does")


def read_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


waits_on_the_disk = threading.Event()


@pytest.fixture(autouse=True)
def the_slow_disk_shows_as_a_disk(monkeypatch):
    def slowed(*arguments):
        now = real(*arguments)
        return now._replace(on_storage=now.on_storage or waits_on_the_disk.is_set())

    real = activity.WatchedThread.activity
    monkeypatch.setattr(activity.WatchedThread, "activity", slowed)


def on_a_slow_disk(count, load):
    """This machine's disk may be as quick as memory, so each byte that is really read takes its time."""

    def slowly(index):
        before, sample = read_bytes(), load(index)
        waits_on_the_disk.set()
        time.sleep((read_bytes() - before) / (32 * MIB))
        waits_on_the_disk.clear()
        return sample

    return Items(count, slowly)


def drop(folder):
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "probe").write_bytes(bytes(MIB))
    drop(tmp_path)
    before = read_bytes()
    (tmp_path / "probe").read_bytes()
    if read_bytes() - before < MIB:
        pytest.skip("the temporary folder is not on a disk")
    return tmp_path


def files(folder, count=12):
    for number in range(count):
        (folder / str(number)).write_bytes(bytes(MIB))
    return on_a_slow_disk(count, lambda index: len((folder / str(index)).read_bytes()))


def memory_maps(folder):
    for number in range(12):
        np.save(folder / f"{number}.npy", np.ones((1, MIB), np.uint8))
    arrays = [MemmapArray(folder / f"{number}.npy") for number in range(12)]
    return on_a_slow_disk(12, lambda index: arrays[index][0])


def videos(folder):
    av = pytest.importorskip("av")
    paths = [folder / f"{number}.avi" for number in range(12)]
    with av.open(paths[0], "w") as video:
        stream = video.add_stream("rawvideo", rate=25, width=320, height=240)
        for _ in range(9):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ones((240, 320, 3), np.uint8), "rgb24")))
    for path in paths[1:]:
        shutil.copy(paths[0], path)
    clips = VideoFrames(paths, clip_length=9, size=(8, 8))
    return on_a_slow_disk(len(clips), clips.__getitem__)


@pytest.mark.parametrize(("workers", "mode"), [(0, "auto"), (0, "torch"), (1, "auto")])
def test_loading_that_waits_on_storage_gets_enough_workers(folder, workers, mode):
    def diagnosed(workers):
        drop(folder)
        return findings(DataLoader(dataset, num_workers=workers, mode=mode), 0.015)

    dataset = files(folder, 16)
    found = diagnosed(workers)
    assert "page-cache" not in found and "MemmapArray" not in found["storage"].change
    assert goes_with_the_advised_number(found, "storage", diagnosed)


@pytest.mark.parametrize("data", [memory_maps, videos])
def test_a_second_epoch_that_is_slower_because_its_data_has_left_the_page_cache(folder, data):
    loader = DataLoader(data(folder), num_workers=1)
    assert not findings(loader).keys() & {"storage", "page-cache"}
    drop(folder)
    found = findings(loader)
    assert "does not stay in the page cache" in found["page-cache"].summary and "slowdown" not in found
    assert "more memory" in found["page-cache"].change and "num_workers" not in found["page-cache"].change
    assert data is memory_maps or "MemmapArray" not in found["page-cache"].change
    assert not findings(loader).keys() & {"storage", "page-cache"}  # now the cache has kept it


@pytest.mark.parametrize("refaults", [True, False])
def test_epochs_that_all_read_blame_the_page_cache_only_if_the_kernel_says_so(folder, refaults, monkeypatch):
    def with_refaults(path):  # pages that are dropped on request count as none
        made_up = f"workingset_refault_file {refaults * read_bytes() // mmap.PAGESIZE}"
        return made_up if str(path).endswith("/vmstat") else read(path)

    read, loader = resources.read, DataLoader(files(folder))
    monkeypatch.setattr(resources, "read", with_refaults)
    for _ in range(2):
        drop(folder)
        found = findings(loader)
    assert "storage" in found and ("page-cache" in found) == refaults


def test_small_rows_of_a_memory_map_are_told_not_to_read_ahead(folder):
    def diagnosed(advice):
        rows = MemmapArray(folder / "rows.npy", advice=advice)
        drop(folder)
        return findings(DataLoader(on_a_slow_disk(96, lambda index: rows[index * 128]), 8, num_workers=1))

    np.save(folder / "rows.npy", np.ones((96 * 128, 4096), np.uint8))
    if "storage" not in (found := diagnosed("normal")):
        pytest.skip("this disk reads little ahead")
    assert "advice='random'" in found["storage"].change
    assert not any("MemmapArray" in finding.change for finding in diagnosed("random").values())


@pytest.mark.slow
def test_waits_on_the_real_disk_are_told_from_others_in_a_job_that_reads_as_much(folder):
    def diagnosed(count, size, sleep_s):
        def load(index):
            with open(folder / "pages", "rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                file.readinto(memoryview(buffer)[:size])
            time.sleep(sleep_s)
            return index

        drop(folder)
        return findings(DataLoader(Items(count, load), num_workers=1))

    (folder / "pages").write_bytes(buffer := bytearray(os.urandom(8 * MIB)))
    assert "storage" not in diagnosed(16, MIB, 0.05)
    (finding,) = diagnosed(250, 8 * MIB, 0.0).values()
    on_storage, on_others = map(int, re.findall(r"(?:on storage|else) for (\d+)%", finding.evidence))
    if on_storage + on_others < 15:
        pytest.skip("this disk is as quick as memory")
    assert on_storage > on_others


def test_scattered_rows_of_a_memory_map_are_told_to_come_in_blocks(folder):
    def diagnosed(**order):
        drop(folder)
        loader = DataLoader(dataset, 8, num_workers=1, **order)
        for _ in itertools.islice(loader, 16):
            time.sleep(0.005)
        return findings(loader, epochs=0)

    np.save(folder / "rows.npy", np.ones((4096, 16384), np.uint8))
    rows = MemmapArray(folder / "rows.npy", advice="normal")
    dataset = on_a_slow_disk(len(rows), rows.__getitem__)
    if "storage" not in (found := diagnosed(shuffle=True)):
        pytest.skip("this disk reads little ahead")
    assert "sampler=torchdata_ext.BlockShuffleSampler(dataset, block_size=256" in found["storage"].change
    assert "BlockShuffleSampler" not in str(diagnosed(sampler=BlockShuffleSampler(dataset)))
