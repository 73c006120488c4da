"""The measurements behind the findings: what they show, and that the user's code does not notice them."""

import collections
import gc
import mmap
import os
import pickle
import random
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
from diagnosed import Items, findings
from support import READS_STACKS

from torchdata_ext import DataLoader
from torchdata_ext._compat import frames
from torchdata_ext._objects import holders
from torchdata_ext._objects.places import Named
from torchdata_ext._report import stack_sampler
from torchdata_ext._system.private_pages import PrivatePages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


class Record:
    def __init__(self, **fields):
        vars(self).update(fields)


def random_value(draws, depth):
    kind = draws.choice(["text", "array", "float"] + ["list", "dict", "record", "deque"] * depth)
    if kind in ("text", "array", "float"):
        size = draws.randrange(100, 2000)
        return {
            "text": lambda: os.urandom(size).hex(),
            "array": lambda: np.ones(size),
            "float": random.random,
        }[kind]
    parts = {f"field{n}": random_value(draws, depth - 1) for n in range(draws.randrange(1, 5))}
    make = {"list": lambda d: list(d.values()), "deque": lambda d: collections.deque(d.values())}
    make |= {"dict": dict, "record": lambda d: Record(**d)}
    return lambda: make[kind]({name: part() for name, part in parts.items()})


@pytest.mark.parametrize("seed", range(12))
def test_an_estimate_is_near_what_the_allocator_gave(seed):
    make = random_value(draws := random.Random(seed), 2)
    tracemalloc.start()
    records = [make() for _ in range(500)]
    owner = Record(records=dict(enumerate(records)) if draws.random() < 0.5 else records)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.6 < holders.measure([Named("owner", owner)])["Record.records"].bytes / allocated < 1.6


def test_a_look_calls_none_of_the_users_code_and_survives_cycles_and_depth():
    calls = []

    class Watchful(list):
        def __getattribute__(self, name):
            calls.append(name)

        __len__ = __iter__ = __getitem__ = __sizeof__ = __eq__ = __repr__ = lambda *_: calls.append("method")
        __hash__ = None

    deep = []
    for _ in range(5000):
        deep = [deep, Record(inner=deep)]
    owner = Record(watchful=Watchful([bytes(1000)]), deep=deep)
    owner.itself = [owner]
    assert holders.measure([Named("owner", owner)])["Record.watchful"].bytes > 1000 and not calls


def test_only_the_pages_that_a_child_has_written_to_are_private():
    array = np.ones(64 * mmap.PAGESIZE, np.uint8)
    addresses = [array.ctypes.data + page * mmap.PAGESIZE for page in range(2, 62)]
    read, write = os.pipe()
    if not (child := os.fork()):
        array[5 * mmap.PAGESIZE] = array[40 * mmap.PAGESIZE] = 2
        private = PrivatePages(10.0)
        os.write(write, pickle.dumps([n for n, address in enumerate(addresses, 2) if address in private]))
        os._exit(0)
    os.waitpid(child, 0)
    os.close(write)
    with open(read, "rb") as pipe:
        assert pickle.load(pipe) == [5, 40]


def test_a_look_at_variables_keeps_none_alive_and_leaves_the_users_locals_alone():
    def look():
        return list(frames.variables(next(frames.callers())[2]))

    def function(holds_its_locals):
        batch = Record()
        alive, mine = weakref.ref(batch), locals() if holds_its_locals else {}
        assert "batch" in look()
        del batch
        return alive() is not None, "batch" in mine

    assert function(False) == (False, False) and function(True) == (True, True)


@READS_STACKS
def test_the_stack_of_a_thread_that_runs_is_read_whole():
    def recurse(depth):
        return [recurse(depth - 1), Record()] if depth else None

    def run():
        while not done:
            recurse(20)

    done, usual = False, sys.getswitchinterval()
    (thread := threading.Thread(target=run)).start()
    gc.enable()
    sys.setswitchinterval(1e-5)
    try:
        stacks = [frames.stack_of(thread.ident) for _ in range(2000)]
    finally:
        done = True
        sys.setswitchinterval(usual)
        thread.join()
    assert {stack[-1][0].co_name for stack in stacks} == {"_bootstrap"} and gc.isenabled()
    assert frames.stack_of(thread.ident) == []


@pytest.mark.parametrize("read", [frames.stack_of, frames.running])
@pytest.mark.parametrize("is_on", [False, True])
@READS_STACKS
def test_the_collector_is_off_while_a_stack_is_read_and_then_as_the_program_set_it(monkeypatch, read, is_on):
    def switch_at_the_last_moment(frame, event, function):
        if event == "c_return" and function is gc.isenabled and frame.f_globals is vars(frames):
            gc.disable()  # as another thread could
            switched.append(True)

    seen, switched, current_frames = [], [], sys._current_frames
    monkeypatch.setattr(sys, "_current_frames", lambda: seen.append(gc.isenabled()) or current_frames())
    (gc.enable if is_on else gc.disable)()
    sys.setprofile(switch_at_the_last_moment)
    try:
        assert read(threading.get_ident())
        assert gc.isenabled() == (is_on and not switched) and set(seen) == {False}
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.mark.parametrize("workers", [0, 1])
@READS_STACKS
def test_the_users_timer_profiler_and_sleeps_are_undisturbed(workers):
    import ctypes

    def load(index):
        alarms, threads = [], set()
        before = signal.signal(signal.SIGVTALRM, lambda *_: alarms.append(1))
        signal.setitimer(signal.ITIMER_VIRTUAL, 100)
        sys.setprofile(profiler := lambda *_: threads.add(threading.get_ident()))
        was_cut_short = ctypes.CDLL(None).usleep(50_000)
        is_kept = sys.getprofile() is profiler
        sys.setprofile(None)
        is_running = signal.setitimer(signal.ITIMER_VIRTUAL, 0)[0] > 90
        signal.signal(signal.SIGVTALRM, before)
        return is_kept and is_running and len(threads) == 1 and not (alarms or was_cut_short)

    usual, threads = sys.getswitchinterval(), psutil.Process().num_threads()
    loader = DataLoader(Items(12, load), num_workers=workers)
    assert [(is_fine, sys.getswitchinterval()) for is_fine in loader] == [(True, usual)] * 12
    assert "usleep" in findings(loader, epochs=0)["bottleneck"].evidence
    assert sys.getswitchinterval() == usual and not stack_sampler._samplers
    while psutil.Process().num_threads() > threads:
        time.sleep(0.01)


@pytest.mark.parametrize("workers", [0, 1])
@READS_STACKS
def test_the_sampler_of_an_idle_loader_sleeps(workers):
    def switches():
        threads = (f"/proc/{pid}/task/{tid}/schedstat" for tid in os.listdir(f"/proc/{pid}/task"))
        return [Path(path).read_text().split()[2] for path in threads if f"task/{os.getpid()}/" not in path]

    batches = iter(loader := DataLoader(Items(100, lambda n: time.sleep(0.02) or n), num_workers=workers))
    for _ in range(10):
        next(batches)
    pid, before = (*loader.stats().worker_pids, os.getpid())[0], None
    while before != (before := switches()):
        time.sleep(0.4)
    for _ in range(20):
        next(batches)
    del batches
    assert "time.sleep(0.02)" in findings(loader, epochs=0)["bottleneck"].evidence


def test_healthy_epochs_measure_no_object(monkeypatch, tmp_path):
    monkeypatch.setattr(holders, "measure", lambda *_: (tmp_path / "looked").touch() or {})
    for workers in (0, 2):
        findings(DataLoader(Items(64, lambda _: np.ones(1000)), 4, num_workers=workers), 0.003, epochs=2)
    assert not (tmp_path / "looked").exists()


def test_a_batch_that_was_glanced_at_can_still_be_resized():
    for batch in DataLoader(Items(8, lambda index: np.full(3, index)), 2):
        assert len(batch.resize_(1000)) == 1000
