"""Ctrl-C at any line of the package on the calling thread. `INTERRUPTS=500` tries more lines."""

import contextlib
import functools
import inspect
import os
import random
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from support import wait_until
from torch.utils import data

import torchdata_ext
from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

TRIES = int(os.environ.get("INTERRUPTS", 0))
PACKAGE = str(Path(torchdata_ext.__file__).parent)
ROWS = 8


class Indexed(data.Dataset):
    def __init__(self, draws):
        self.draws, self.own = draws, np.random.default_rng(0)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if self.draws:
            random.random(), np.random.rand(), torch.rand(()), self.own.random()
        return index


class Stream(data.IterableDataset):
    def __init__(self, draws):
        self.rows = Indexed(draws)

    def __iter__(self):
        info = data.get_worker_info()
        share = range(info.id, ROWS, info.num_workers) if info else range(ROWS)
        return map(self.rows.__getitem__, share)


async def awaited(row):
    return row


def loader_of(dataset, workers, **options):
    return DataLoader(dataset, 2, num_workers=workers, generator=torch.Generator(), **options)


def resumed(workers):
    """Its sampler draws from copies of the global generators, since the caller has not restored them."""
    first, second = (DataLoader(Indexed(False), 2, shuffle=True, num_workers=workers) for _ in range(2))
    torch.manual_seed(1)
    next(iter(first)), rows_of(first)
    state = first.state_dict()
    torch.manual_seed(2)
    second.load_state_dict(state)
    return second


def service_of(pipe, workers, **options):
    loader = DataLoader2(
        pipe.batch(2).collate(), reading_service=MemoryAwareReadingService(workers, **options)
    )
    loader.seed(0)
    return loader


# Without workers, the default mode draws from the caller's generators as torch does. So there nothing draws.
LOADERS = {
    "lanes": lambda n: loader_of(Indexed(n), n, shuffle=True),
    "persistent lanes": lambda n: loader_of(Indexed(n), n, persistent_workers=bool(n)),
    "resumed": resumed,
    "guessing": lambda n: loader_of(Indexed(n), n, shuffle=True, mode="auto", between_epochs="prefetch"),
    "cached": lambda n: service_of(
        from_dataset(range(ROWS)).sharding_filter().cached_map(abs, max_bytes="1MiB"), n
    ),
    "pool": lambda n: loader_of(Indexed(True), n, shuffle=True, mode="pooled"),
    "stream": lambda n: loader_of(Stream(n), n),
    "shards": lambda n: loader_of(Stream(True), n, num_shards=4),
    "threads": lambda n: loader_of(Indexed(False), n, concurrency=2),
    "coroutines": lambda n: service_of(from_dataset(range(ROWS)).sharding_filter().map(awaited), n),
    "service": lambda n: service_of(from_dataset(Indexed(True)).shuffle().sharding_filter(), n, mode="auto"),
    "service's head": lambda n: service_of(from_dataset(Stream(True)).sharding_filter().map(abs), n),
    "service's replicas": lambda n: service_of(from_dataset(Stream(True)), n),
}


@contextlib.contextmanager
def tracing(on_line):
    """Python 3.10 copies a traced frame's variables. The copies would hold what the frame has deleted."""
    pid, copies = os.getpid(), []

    def trace(frame, event, _):
        if os.getpid() != pid or not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "call" and sys.version_info < (3, 11) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            copies.append(frame.f_locals)
        if event == "line":
            on_line(f"{frame.f_code.co_filename[len(PACKAGE) :]}:{frame.f_lineno}")
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        for variables in copies:
            variables.clear()


def rows_of(loader):
    return sorted(row for batch in loader for row in batch.tolist())


def callers_state(loader):
    """Each epoch of a DataLoader2 takes a draw from torch's generator, so there only its seed counts."""
    is_ours = isinstance(loader, DataLoader)
    own = loader.dataset.own.bit_generator.state if is_ours and hasattr(loader.dataset, "own") else None
    of_torch = torch.get_rng_state().tolist() if is_ours else torch.initial_seed()
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return random.getstate(), repr(np.random.get_state()), of_torch, own, data.get_worker_info(), blocked


def running():
    threads = {thread for thread in threading.enumerate() if "torchdata_ext" in thread.name}
    return {child.pid for child in psutil.Process().children()} | threads


def interrupt(make, line):
    """At the line's first visit."""

    def on_line(here):
        if here == line:
            raise KeyboardInterrupt

    loader, at_first = make(), running()
    before = callers_state(loader)
    with contextlib.suppress(KeyboardInterrupt), tracing(on_line):
        rows_of(loader), rows_of(loader)
    assert callers_state(loader) == before
    assert rows_of(loader) == list(range(ROWS))
    del loader
    for thread in running() - at_first:
        if isinstance(thread, threading.Thread) and "scheduler" not in thread.name:
            thread.join(10)  # a sample's thread ends by itself, and nothing waits for it
    assert running() <= at_first


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", LOADERS)
def test_an_interrupt_at_any_line_leaves_the_caller_and_the_loader_sound(name, workers, monkeypatch):
    interrupt_some_lines(lambda: LOADERS[name](workers), name, 2 if workers else 12, monkeypatch)


@pytest.mark.filterwarnings("ignore")
def test_an_interrupt_just_after_a_system_call_leaves_no_descriptor(monkeypatch):
    interrupt_some_lines(lambda: LOADERS["lanes"](1), 0, 20, monkeypatch, within="/_system/syscalls.py")


@pytest.mark.parametrize("front", ["DataLoader", "service"])
def test_so_does_one_of_a_loader_on_an_executor(front, monkeypatch):
    def make():
        if front == "DataLoader":
            return loader_of(Indexed(True), 2, shuffle=True, executor=executor)
        return service_of(from_dataset(Stream(True)).sharding_filter().map(abs), 2, executor=executor)

    with ProcessPoolExecutor(2) as executor:
        interrupt_some_lines(make, front, 10, monkeypatch, "/remote/")


def interrupt_some_lines(make, seed, tries, monkeypatch, within="/"):
    # Python drops an interrupt that comes in a finalizer. Pytest would keep it, and with it the loader.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    lines, loader = set(), make()
    with tracing(lines.add):
        rows_of(loader), rows_of(loader)
    del loader
    lines = sorted(line for line in lines if within in line)
    for line in random.Random(seed).sample(lines, min(len(lines), TRIES or tries)):
        print("Interrupting at", line)
        interrupt(make, line)


@pytest.mark.filterwarnings("ignore")
def test_an_interrupt_while_a_fork_server_is_replaced_leaves_the_loader_sound():
    def after_a_loss(on_line):
        loader = loader_of(Indexed(False), 1, persistent_workers=True, mode="pooled")
        rows_of(loader)
        worker = psutil.Process(loader._iterator._workers[0].pid)
        for process in (worker.parent(), worker):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not any(one.is_alive() for one in loader._iterator._workers))
        with contextlib.suppress(KeyboardInterrupt), tracing(on_line):
            rows_of(loader)
        assert rows_of(loader) == list(range(ROWS))

    def interrupt_at(line, here):
        if here == line:
            raise KeyboardInterrupt

    lines = set()
    after_a_loss(lines.add)
    lines = sorted(line for line in lines if "/launcher.py" in line)
    assert lines
    for line in lines:
        after_a_loss(functools.partial(interrupt_at, line))
