"""``pin_memory=True``, with a stand-in for the accelerator that copies as pinning does."""

import functools
import gc
import itertools
import threading
import time
import weakref

import pytest
import torch
from mishaps import At, assert_whole, graph_for, notices, refuse, until_error
from support import MIB, DieOnce, Filled, assert_same, indices, numbers, wait_until
from toys import Samples

from torchdata_ext import DataLoader
from torchdata_ext._compat import torch_compat

BOTH_PLANS = pytest.mark.parametrize("plan", ["pooled", "replicas"])


class Device:
    def __init__(self):
        self.entered, self.pinned_on, self.copies = set(), set(), []
        self.releases = 0
        self.before_pin = lambda batch: None

    def enter_thread(self):
        self.entered.add(threading.current_thread())

    def pin(self, batch):
        self.before_pin(batch)
        self.pinned_on.add(threading.current_thread())
        copy = {key: tensor.clone() for key, tensor in batch.items()}
        self.copies.append(weakref.ref(copy["data"]))
        return copy

    def release(self):
        self.releases += 1

    def made(self, batch):
        return any(copy() is batch["data"] for copy in self.copies)

    def alive(self):
        return sum(copy() is not None for copy in self.copies)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(torch_compat.Accelerator, "current", lambda wanted=None: device)
    return device


@pytest.fixture
def load(make_loader):
    return functools.partial(make_loader, multiprocessing_context="fork", pin_memory=True)


@BOTH_PLANS
def test_batches_are_pinned_in_order_off_the_training_thread(load, device, plan):
    loader, plain = (load(graph_for(plan, shuffle=True), pin_memory=pin) for pin in (True, False))
    for _ in range(2):
        batches = list(loader)
        assert_same(batches, list(plain))
        assert all(map(device.made, batches))
    assert len(device.copies) == 2 * len(batches)
    assert threading.current_thread() not in device.pinned_on
    assert device.pinned_on <= device.entered


def test_batches_are_pinned_without_workers_too(load, device):
    batches = list(load(graph_for("pooled"), num_workers=0))
    assert_whole(batches)
    assert all(map(device.made, batches))


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_pinned_copies_count_in_the_budget(load, device, mode):
    pipe = numbers(160).sharding_filter().map(Filled(MIB // 4)).batch(4).collate()
    loader = load(pipe, mode=mode, memory_budget=9 * MIB, prefetch_batches=32)
    most = 0
    for step, _ in enumerate(loader, 1):
        wait_until(lambda step=step: len(device.copies) >= min(step + 3, 40))
        most = max(most, len(device.copies) - step)
    assert most <= 4  # each takes 1 MiB twice
    assert 6 * MIB <= loader.reading_service.stats().epochs[0].peak_bytes_in_flight <= 11 * MIB


@BOTH_PLANS
@pytest.mark.parametrize(("between_epochs", "releases"), [("release", True), ("keep", False)])
def test_a_break_drops_the_copies_that_wait(load, device, plan, between_epochs, releases):
    loader = load(graph_for(plan), prefetch_batches=6, between_epochs=between_epochs)
    gc.disable()
    try:
        for batch in loader:  # noqa: B007
            wait_until(lambda: device.alive() > 3)
            break
        assert device.alive() == 1 and device.made(batch)
    finally:
        gc.enable()
    assert bool(device.releases) == releases
    assert_whole(list(loader))


def test_a_failure_to_pin_comes_in_order_and_the_next_epoch_works(load, device, tmp_path):
    at = At(8, refuse, tmp_path / "met")
    device.before_pin = lambda batch: at(int(batch["index"][0]))
    loader = load(graph_for("pooled"))
    assert indices(until_error(loader, ValueError)[0]) == list(range(8))
    assert_whole(list(loader))


@BOTH_PLANS
def test_deaths_and_exceptions_pass_through_the_pinning_thread(load, device, tmp_path, plan):
    with notices() as said:
        assert_whole(list(load(graph_for(plan, DieOnce(tmp_path, {20})))))
    assert len(said) == 1
    assert len(until_error(load(graph_for(plan, At(16, refuse))), ValueError)[0]) == 4


def test_shutdown_after_an_interrupt_waits_for_the_pinning_thread(load, device, monkeypatch):
    pinning, go_on = threading.Event(), threading.Event()

    def slow(batch):
        pinning.set()
        go_on.wait(0.5)

    def interrupt(*_):
        raise KeyboardInterrupt

    device.before_pin = slow
    loader = load(graph_for("pooled"))
    batches = iter(loader)
    pinning.wait()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("torchdata_ext._engine.consumer.parallel.ParallelRunner.next", interrupt)
        next(batches)
    loader.shutdown()
    left = [thread for thread in device.entered if thread.is_alive()]
    go_on.set()
    assert not left


@pytest.mark.parametrize("workers", [0, 2])
def test_without_an_accelerator_it_warns_once_and_carries_on(load, monkeypatch, workers):
    monkeypatch.setattr(torch_compat.Accelerator, "current", lambda wanted=None: None)
    loader = load(graph_for("pooled"), num_workers=workers)
    with notices() as said:
        for _ in range(2):
            assert_whole(list(loader))
    assert len(said) == 1 and "no accelerator" in said[0]


def test_the_real_accelerator_pins_every_tensor_or_is_absent(load):
    with notices() as said:
        batches = list(itertools.islice(load(graph_for("pooled")), 3))
    present = torch_compat.Accelerator.current() is not None
    assert present or not torch.cuda.is_available()
    assert len(said) == (not present)
    assert not present or all(tensor.is_pinned() for batch in batches for tensor in batch.values())


class Allocator(Device):
    """It rounds each tensor up to a power of two and keeps freed blocks, as torch's pinned allocator does."""

    def __init__(self):
        super().__init__()
        self.free, self.reserved, self.threads = [], 0, set()

    def pin(self, batch):
        self.threads.add(torch.get_num_threads())
        copy = super().pin(batch)
        for tensor in copy.values():
            size = 1 << (tensor.numel() * tensor.element_size() - 1).bit_length()
            if size in self.free:
                self.free.remove(size)
            else:
                self.reserved += size
            weakref.finalize(tensor, self.free.append, size)
        return copy

    def release(self):
        while self.free:
            self.reserved -= self.free.pop()


@pytest.fixture
def allocator(monkeypatch):
    allocator = Allocator()
    monkeypatch.setattr(torch_compat.Accelerator, "current", lambda wanted=None: allocator)
    return allocator


SIZES = {  # of batch n, in KiB
    "just above a power of two": lambda n: 1030,
    "in phases": lambda n: (70, 140, 270, 530, 1030)[n // 24],
    "mixed": lambda n: 70 + n * 389 % 960,
}


@pytest.mark.each_value_once
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("mode", ["auto", "torch"])
def test_pinned_memory_counts_as_the_allocator_takes_it(allocator, mode, sizes):
    def collate(numbers):
        return {"data": torch.zeros(SIZES[sizes](numbers[0]) << 10, dtype=torch.uint8)}

    limits = {"memory_budget": 12 * MIB, "prefetch_factor": 16, "multiprocessing_context": "fork"}
    loader = DataLoader(range(120), num_workers=2, collate_fn=collate, pin_memory=True, mode=mode, **limits)
    threads, most = torch.get_num_threads(), 0
    for step, _ in enumerate(map(len, loader), 1):  # each batch is dropped at once
        wait_until(lambda step=step: len(allocator.copies) >= min(120, step + 1))
        time.sleep(0.003)  # so that the window fills
        most = max(most, allocator.reserved)
    assert 2 * MIB <= most <= (8 + 2 * 2) * MIB  # its share, the batch in use, and one that is being pinned
    assert loader.stats().epochs[0].peak_bytes_in_flight >= most - 2 * 2 * MIB
    assert allocator.reserved == 0
    assert allocator.threads == {1} and torch.get_num_threads() == threads


@pytest.mark.parametrize("arguments", [{}, {"mode": "torch"}, {"between_epochs": "keep"}], ids=str)
@pytest.mark.filterwarnings("ignore:.*no accelerator")
def test_pinned_memory_is_released_without_workers_too(device, arguments):
    loader = DataLoader(Samples(Filled(64)), 4, pin_memory=True, **arguments)
    list(loader)
    loader.shutdown()
    assert device.releases


def test_pinned_memory_is_released_on_other_accelerators_too(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch._C, "_accelerator_emptyHostCache", lambda: calls.append(1), raising=False)
    torch_compat.Accelerator(0).release()
    assert calls == [1]
