"""In every set-up, an epoch's memory goes back when it ends, and the workers when the loader does.

The fixture `nothing_is_left` then checks for processes, threads, descriptors and mappings.
"""

import itertools
import multiprocessing
import os
import resource
import sys

import numpy as np
import psutil
import pytest
import support
import torch
from mishaps import BOTH_MODES
from setups import (
    COUNT,
    ONE_OF_EACH_PLAN,
    WITH_WORKERS,
    content,
    each_setup,
    items,
    make,
)
from support import (
    MIB,
    Filled,
    Log,
    anonymous_bytes,
    assert_filled,
    in_forked_child,
    indices,
    is_gone,
    numbers,
    shared_bytes,
    shared_bytes_after_a_fork,
)
from torch.utils.data import IterDataPipe
from torchdata.datapipes.map import SequenceWrapper
from toys import Samples, Stream

from torchdata_ext import DataLoader

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
NOTHING = 256 << 10  # the workers' status pages
LARGE = 128 << 10  # so that one batch is more than that


def to_the_end(loader):
    assert len(content(loader)) == 12


def by_a_break(loader):
    for _ in loader:
        break


def by_an_exception(loader):
    with pytest.raises(ZeroDivisionError):
        for step, _ in enumerate(loader):
            1 / (step - 2)


@each_setup(lambda setup: setup.has_workers and setup.is_ours)
def test_however_a_loop_is_left_no_batch_memory_is_held(setup):
    loader = setup.loader(size=LARGE)
    for leave in (to_the_end, by_a_break, by_an_exception):
        leave(loader)
        assert loader.stats().bytes_in_flight == 0 and shared_bytes_after_a_fork() < NOTHING, leave
        assert len(loader.stats().worker_pids) == 2 * setup.keeps_workers
    assert sorted(items(content(loader))) == list(range(COUNT)) and not loader.stats().restarts


@WITH_WORKERS
@pytest.mark.each_value_once
@pytest.mark.parametrize("steps", [0, 3], ids=["untouched", "in mid-epoch"])
def test_a_loader_that_is_dropped_stops_its_workers_without_the_cycle_collector(setup, steps):
    batches = iter(loader := setup.loader())
    pids = loader.stats().worker_pids
    kept = list(itertools.islice(batches, steps))
    del loader, batches
    assert len(pids) == 2 and all(map(is_gone, pids))
    assert content(kept) == setup.unbroken()[0][:steps]


VIEWS = [
    lambda data: data,
    lambda data: data[1:, 5:],
    lambda data: data.detach(),
    lambda data: data.numpy()[:, ::2],
    np.from_dlpack,
    lambda data: torch.empty(0, dtype=data.dtype).set_(data.untyped_storage()),
    None,  # a batch whose buffer can be used again
]


@each_setup(quick=ONE_OF_EACH_PLAN)
def test_kept_views_never_change(setup):
    keeps_buffers = {"between_epochs": "keep"} if setup.plan == "pooled" else {}
    loader, kept = setup.loader(count=120, prefetch_batches=2, **keeps_buffers), []
    for _ in range(2):
        for batch, view_of in zip(loader, itertools.cycle(VIEWS)):
            if view_of:
                kept.append((view := view_of(batch["data"]), np.asarray(view).copy()))
    del loader, batch
    assert len(kept) == 52 and all(np.array_equal(view, copy) for view, copy in kept)


# ---- corners


def batches_of(count, sample_bytes, size=4):
    return numbers(count).shuffle().sharding_filter().map(Filled(sample_bytes)).batch(size).collate()


def pids(loader):
    return loader.reading_service.stats().worker_pids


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


def test_keeping_labels_or_whole_batches_needs_no_descriptors():
    def loader(size):
        pipe = numbers(2000).sharding_filter().map(Filled(size))
        return make("service", pipe, 2, prefetch_batches=500)

    def check():
        most = psutil.Process().num_fds() + 240
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        labels = [batch["index"] for batch in loader(100_000)]
        assert [int(label[0]) for label in labels] == list(range(0, 2000, 2)) and shared_bytes() < NOTHING
        kept = list(loader(40_000))
        for batch in kept:
            assert_filled(batch)
        assert len(kept) == 1000

    in_forked_child(check)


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


def test_kept_batches_stay_whole_as_another_loaders_dataset():
    def sample(index):
        return {"data": np.full(20_000, index, np.int32), "index": index}

    kept = list(DataLoader(Samples(sample, 200), 1, num_workers=2))
    batches = iter(DataLoader(kept, None, num_workers=2, prefetch_batches=1, sampler=range(200)))
    found = [next(batches)]
    kept.clear()
    found += batches
    assert indices(found) == list(range(200))
    for batch in found:
        assert_filled(batch)


class HoldsASlot(Stream):
    def __iter__(self):
        with self.load:
            yield from itertools.count()


@pytest.mark.parametrize("mode", ["auto", "torch"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_is_left_early_is_closed(mode, workers):
    slots = multiprocessing.Semaphore(1)
    loader = DataLoader(HoldsASlot(slots), num_workers=workers, mode=mode)
    next(iter(loader))
    assert slots.acquire(block=False)
