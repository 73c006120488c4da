"""Released, bounded, and a delivered batch never changes."""

import functools
import gc
import os
import sys
import time
import warnings

import numpy as np
import psutil
import pytest
import support
import torch
from support import (
    MIB,
    Filled,
    Log,
    anonymous_bytes,
    assert_filled,
    indices,
    numbers,
    shared_bytes,
    wait_until,
)
from torch.utils.data import IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext._system import heap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
BOTH_MODES = pytest.mark.parametrize("mode", ["pooled", "replicas"])
NOTHING = 256 << 10  # the workers' status pages


def batches_of(count, sample_bytes, size=4):
    return numbers(count).shuffle().sharding_filter().map(Filled(sample_bytes)).batch(size).collate()


def pids(loader):
    return loader.reading_service.stats().worker_pids


@functools.cache
def memoised(index):
    return np.full(MIB, index % 256, np.uint8)


def memoise(index):
    return {"data": memoised(index), "memory": anonymous_bytes(os.getpid()), "pid": os.getpid()}


@functools.cache
def large_state():
    return np.ones(200 * MIB, np.uint8)


def aligned_tensors(index):
    return torch.full((3, 256, 256), float(index)), torch.full((256, 256), index)


class Hooked:
    def __init__(self, log):
        self.log, self.epoch = log, None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def release(self):
        self.log(os.getpid())


class HookedPipe(Hooked, IterDataPipe):
    def __iter__(self):
        yield from [self.epoch] * 8


def test_a_memoising_map_peaks_no_higher_in_later_epochs(make_loader):
    loader = make_loader(numbers(400).shuffle().sharding_filter().map(memoise).batch(4).collate())
    peaks = []
    with pytest.warns(UserWarning, match=r"keeps growing.*cached_map.*'keep'") as caught:
        for _ in range(6):
            latest = {}
            for batch in loader:
                latest.update(zip(batch["pid"].tolist(), batch["memory"].tolist(), strict=True))
            peaks.append(sum(latest.values()))
    assert peaks[5] < peaks[0] + 100 * MIB  # workers that stayed would hold 390 MiB more
    assert len([warning for warning in caught if "growing" in str(warning.message)]) == 1


@pytest.mark.filterwarnings("error:.*growing")
def test_workers_that_grew_once_serve_every_epoch(make_loader):
    loader = make_loader(numbers(40).sharding_filter().map(lambda i: int(large_state()[i])))
    served = {(sum(loader), pids(loader)) for _ in range(4)}
    assert served == {(40, pids(loader))}


@pytest.mark.filterwarnings("error:.*growing")
@pytest.mark.parametrize("cached", [True, False])
def test_deliberate_caches_are_kept(make_loader, cached):
    pipe = numbers(200).sharding_filter().map(memoised)
    loader = make_loader(pipe.in_memory_cache()) if cached else make_loader(pipe, between_epochs="keep")
    assert len({(sum(1 for _ in loader), pids(loader)) for _ in range(3)}) == 1


@BOTH_MODES
def test_freed_heap_goes_back_at_the_end_of_an_epoch(make_loader, mode):
    pipe = numbers(200).sharding_filter().map(aligned_tensors).batch(25).collate()
    loader = make_loader(pipe, mode=mode)
    for _ in range(2):
        assert sum(len(images) for images, _ in loader) == 200
        assert all(anonymous_bytes(pid) < anonymous_bytes(os.getpid()) + 12 * MIB for pid in pids(loader))


@BOTH_MODES
def test_the_idle_one_of_two_loaders_holds_no_batch_memory(make_loader, mode):
    loaders = [make_loader(batches_of(32, MIB), mode=mode) for _ in range(2)]
    for loader in loaders * 2:
        for batch in loader:  # the other loader's last batch is still alive when this one forks
            assert_filled(batch)
        assert loader.reading_service.stats().bytes_in_flight == 0
        assert support.shared_bytes_after_a_fork() < 4 * MIB + NOTHING
    del batch
    assert support.shared_bytes_after_a_fork() < NOTHING


@BOTH_MODES
def test_break_releases_the_epoch(make_loader, mode):
    loader = make_loader(batches_of(400, MIB), mode=mode)
    for _ in loader:
        break
    del _
    assert shared_bytes() < NOTHING


def test_a_shuffle_buffer_is_emptied_after_a_break(make_loader):
    loader = make_loader(numbers(400).sharding_filter().map(Filled(MIB)).shuffle(buffer_size=60))
    batches = iter(loader)
    next(batches), next(batches)
    full = [anonymous_bytes(pid) for pid in pids(loader)]
    del batches
    assert all(
        anonymous_bytes(pid) < before - 50 * MIB for pid, before in zip(pids(loader), full, strict=True)
    )


def test_restart_and_keep(make_loader):
    restarting = make_loader(batches_of(32, MIB), between_epochs="restart")
    seen = set()
    for _ in range(2):
        workers = {pids(restarting) for _ in restarting}.pop()
        assert len(workers) == 2 and seen.isdisjoint(workers)
        assert not any(map(psutil.pid_exists, workers))
        seen.update(workers)
    keeping = make_loader(batches_of(32, MIB), between_epochs="keep")
    assert sum(1 for _ in keeping) == 8
    assert keeping.reading_service.stats().bytes_in_flight >= 4 * MIB
    assert shared_bytes() >= 4 * MIB


@pytest.mark.parametrize("workers", [0, 2])
@BOTH_MODES
def test_a_datasets_hooks_are_called_where_it_runs(make_loader, tmp_path, workers, mode):
    log = Log(tmp_path / "released")
    loader = make_loader(
        SequenceWrapper(Hooked(log)).shuffle().sharding_filter(), num_workers=workers, mode=mode, hooks=True
    )
    assert [list(loader) for _ in range(3)] == [[epoch] * 8 for epoch in range(3)]
    assert sorted(map(int, log.lines())) == sorted((pids(loader) or (os.getpid(),)) * 3)


def test_a_heads_hooks_are_called_in_its_own_process(make_loader, tmp_path):
    log = Log(tmp_path / "released")
    loader = make_loader(HookedPipe(log).sharding_filter().batch(8), hooks=True)
    assert [list(loader) for _ in range(2)] == [[[epoch] * 8] for epoch in range(2)]
    (head,) = set(map(int, log.lines()))
    assert len(log.lines()) == 2 and head not in (os.getpid(), *pids(loader))


@BOTH_MODES
def test_a_consumer_that_stops_stays_within_the_budget(make_loader, mode):
    budget, batch_bytes = 70 * MIB, 16 * MIB
    pipe = batches_of(8000, MIB, size=16)
    loader = make_loader(pipe, num_workers=8, memory_budget=budget, prefetch_batches=100, mode=mode)
    start = support.private_bytes(support.tree())
    batches = iter(loader)
    for _ in range(3):
        assert_filled(next(batches))

    def agrees():
        counted = loader.reading_service.stats().bytes_in_flight
        return counted >= 4 * batch_bytes and abs(shared_bytes() - counted) < MIB

    wait_until(agrees)
    assert shared_bytes() <= budget
    assert loader.reading_service.stats().epochs[0].peak_bytes_in_flight <= budget + batch_bytes
    # A worker itself takes 8 to 13 MiB, depending on the heap that it was forked from: less than one batch.
    for_each_worker = batch_bytes * (4 if mode == "replicas" else 1)
    assert support.private_bytes(support.tree()) - start < 16 * MIB + 8 * for_each_worker


@BOTH_MODES
def test_prefetch_batches_limits_what_is_loaded_ahead(make_loader, tmp_path, mode):
    log = Log(tmp_path / "loads")
    loader = make_loader(
        numbers(400).sharding_filter().map(log).batch(4), num_workers=6, prefetch_batches=2, mode=mode
    )
    for taken, _ in enumerate(loader, 1):
        building = 6 if mode == "replicas" else 0
        assert len(log.lines()) <= 4 * (taken + 2 + building)
    assert loader.reading_service.stats().epochs[0].peak_batches_in_flight == 2


@BOTH_MODES
def test_samples_that_suddenly_grow_do_not_burst_the_budget(make_loader, mode):
    pipe = numbers(120).sharding_filter().map(lambda i: np.zeros(4 * MIB if i >= 60 else 10, np.uint8))
    loader = make_loader(pipe, memory_budget="10MiB", prefetch_batches=50, mode=mode)
    assert [time.sleep(0.002) or len(item) for item in loader] == [10] * 60 + [4 * MIB] * 60
    allowed = (10 + 5 + 2 * 4) * MIB  # the budget, the next batch, and a sample for each worker
    assert loader.reading_service.stats().epochs[0].peak_bytes_in_flight <= allowed


@BOTH_MODES
def test_a_batch_larger_than_the_budget_loads_alone_with_one_warning(make_loader, mode):
    loader = make_loader(batches_of(24, MIB), memory_budget="1MiB", mode=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [sorted(indices(loader)) for _ in range(2)] == [list(range(24))] * 2
    assert sum("more than the whole memory_budget" in str(warning.message) for warning in caught) == 1
    assert loader.reading_service.stats().epochs[1].peak_bytes_in_flight < 5 * MIB


VIEWS = {
    "batch": lambda data: data,
    "slice": lambda data: data[1:, 5:],
    "detach": lambda data: data.detach(),
    "numpy": lambda data: data.numpy()[:, ::2],
    "dlpack": lambda data: np.from_dlpack(data),
    "storage": lambda data: torch.empty(0, dtype=data.dtype).set_(data.untyped_storage()),
}


@BOTH_MODES
@pytest.mark.parametrize("between_epochs", ["release", "keep"])
def test_kept_views_never_change(make_loader, mode, between_epochs):
    loader = make_loader(
        batches_of(240, 100_000), mode=mode, prefetch_batches=1, between_epochs=between_epochs
    )
    kept, makers = [], [*VIEWS.values(), None]
    for _ in range(2):
        for step, batch in enumerate(loader):
            if make := makers[step % len(makers)]:
                view = make(batch["data"])
                kept.append((view, np.asarray(view).copy()))
    loader.shutdown()
    del batch
    gc.collect()
    assert len(kept) > 100
    assert all(np.array_equal(view, copy) for view, copy in kept)


def test_a_kept_field_does_not_pin_its_neighbours(make_loader):
    pipe = (
        numbers(160)
        .map(lambda i: (np.full(MIB, i, np.uint8), np.full(32 << 10, i, np.uint8)))
        .batch(4)
        .collate()
    )
    masks = [mask for _, mask in make_loader(pipe)]
    assert shared_bytes() < 160 * (32 << 10) + NOTHING
    assert torch.cat(masks)[:, -1].tolist() == list(range(160))


def test_a_forked_child_keeps_its_view_while_the_parent_goes_on(make_loader):
    batches = iter(make_loader(batches_of(200, 100_000), prefetch_batches=1))
    next(batches)
    batch = next(batches)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(0 if (batch["data"].numpy() == batch["index"].numpy()[:, None]).all() else 1)
    del batch
    assert sum(1 for _ in batches) == 48
    os.write(writer, b"!")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reader), os.close(writer)


def test_keeping_labels_or_whole_batches_needs_no_descriptors(tmp_path):
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        from support import Filled, assert_filled, numbers, shared_bytes
        from torchdata_ext import DataLoader2, MemoryAwareReadingService

        def loader(size):
            pipe = numbers(4000).sharding_filter().map(Filled(size)).batch(2).collate()
            return DataLoader2(pipe, reading_service=MemoryAwareReadingService(2, prefetch_batches=500))

        labels = [batch["index"] for batch in loader(500_000)]
        assert [int(label[0]) for label in labels] == list(range(0, 4000, 2))
        print(shared_bytes())
        kept = list(loader(40_000))
        for batch in kept:
            assert_filled(batch)
        print(len(kept))
    """
    held, kept = map(int, support.run_script(tmp_path, script).split())
    assert (held < NOTHING, kept) == (True, 2000)


def test_large_batches_use_no_dev_shm(make_loader):
    def in_dev_shm():
        processes = map(psutil.Process, support.tree())
        paths = {entry.path for one in processes for entry in (*one.memory_maps(), *one.open_files())}
        return {path for path in paths if path.startswith("/dev/shm/") and "sem." not in path}

    before = in_dev_shm()  # multiprocessing keeps its heap for good
    for batch in make_loader(batches_of(24, 4 * MIB, size=8)):
        assert_filled(batch)
        assert in_dev_shm() <= before


@pytest.mark.skipif(support.FREE_THREADED, reason="that build has another allocator")
def test_new_objects_land_on_few_pages_once_the_holes_are_plugged(tmp_path):
    script = """
        import gc
        from torchdata_ext._system import inherited_pages

        def pages_taken(plug):
            old = [bytes(300) for _ in range(10_000)]
            del old[::100]
            gc.freeze()
            plugs = inherited_pages.plug_holes() if plug else None
            new = [bytes(300) for _ in range(100)]
            return len({id(each) // 4096 for each in new}), old, new, plugs

        without = pages_taken(False)
        print(without[0], pages_taken(True)[0])
    """
    without, plugged = map(int, support.run_script(tmp_path, script).split())
    assert plugged < without / 2


def aligned_sample(index):
    return torch.full((MIB // 4,), float(index))


@pytest.mark.skipif(heap.GLIBC is None, reason="only glibc's heap is trimmed")
@pytest.mark.parametrize("size", [1, 4])
def test_a_workers_heap_does_not_grow_with_the_window(make_loader, size):
    pipe = numbers(400 * size).sharding_filter().map(aligned_sample).batch(size).collate()
    loader = make_loader(pipe, num_workers=1, memory_budget="512MiB", prefetch_batches=100)
    batches = iter(loader)
    next(batches)
    (pid,) = pids(loader)
    wait_until(lambda: loader.reading_service.stats().batches_in_flight >= 90)
    for _ in range(200):
        next(batches)
    assert anonymous_bytes(pid) - anonymous_bytes(psutil.Process(pid).ppid()) < 45 * MIB
