"""However a loop, a loader or the program ends, nothing is left and nothing is printed."""

import contextlib
import functools
import gc
import inspect
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import psutil
import pytest
from mishaps import (
    COUNT,
    EVERY_PLAN,
    PLANS,
    At,
    assert_whole,
    graph_for,
    hold_the_gil_for_ever,
    notices,
    sleep_for_ever,
    worker_pids,
)
from support import (
    StockLoader,
    assert_filled,
    assert_same,
    indices,
    is_gone,
    run_script,
    slow,
    start_script,
    wait_until,
)
from torchdata.dataloader2 import ReadingServiceInterface, SequentialReadingService

import torchdata_ext
from torchdata_ext import DataLoader2, MemoryAwareReadingService
from torchdata_ext._engine.coordinator import teardown
from torchdata_ext._engine.processes import pool

BOTH_LOADERS = pytest.mark.parametrize("cls", [DataLoader2, StockLoader], ids=["ours", "torchdata"])
START_METHODS = pytest.mark.parametrize("start_method", ["fork", slow("forkserver"), "spawn"])
PACKAGE = os.path.dirname(torchdata_ext.__file__)


def unmanaged(pipe, cls=DataLoader2):
    return cls(pipe, reading_service=MemoryAwareReadingService(2, "fork"))


# ---- whole programs

# Its first epoch sticks at item 0. It says what happens, and follows the orders that it is given.
PROGRAM = """
    import multiprocessing, os, pathlib, signal, sys
    from mishaps import At, assert_whole, graph_for, hold_the_gil_for_ever, worker_pids
    from torchdata_ext import DataLoader2, MemoryAwareReadingService

    def say(text):
        print(text, flush=True)

    if __name__ == "__main__":
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
        stuck = At(0, hold_the_gil_for_ever, pathlib.Path("stuck"))
        service = MemoryAwareReadingService(2, sys.argv[1])
        loader = DataLoader2(graph_for("pooled", stuck), reading_service=service)
        batches = iter(loader)
        stuck.pid()
        try:
            say("waiting")
            next(batches)
        except KeyboardInterrupt:
            say("interrupted")
        assert_whole(list(loader))
        pids = worker_pids(loader)
        try:
            say("idle")
            sys.stdin.readline()
        except KeyboardInterrupt:
            say("interrupted")
        assert_whole(list(loader))
        assert worker_pids(loader) == pids
        batches = iter(loader)
        kept = next(batches)
        say("mid-epoch")
        sys.stdin.readline()
"""


class Program:
    def __init__(self, process):
        self.process, self.family = process, set()

    def expect(self, line):
        found = self.process.stdout.readline().strip()
        assert found == line, found or self.process.stderr.read()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.family |= set(psutil.Process(self.process.pid).children(recursive=True))

    def wait_until_blocked(self):
        """Python sees a signal that comes just before a blocking call only after that call."""
        process = psutil.Process(self.process.pid)
        while not all(process.status() == psutil.STATUS_SLEEPING and not time.sleep(0.01) for _ in range(5)):
            pass

    def finish(self):
        """Return the exit code and stderr, once all of its processes are gone."""
        errors = self.process.communicate()[1]
        wait_until(lambda: all(is_gone(child.pid) for child in self.family))
        return self.process.returncode, errors


@contextlib.contextmanager
def running(tmp_path, source, *arguments):
    with start_script(tmp_path, source, *arguments, start_new_session=True) as process:
        try:
            yield Program(process)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def in_dev_shm(program):
    """What the program's processes have open or mapped there. Other programs may use the folder too."""
    found = []
    for process in (psutil.Process(program.process.pid), *program.family):
        with contextlib.suppress(psutil.NoSuchProcess, AttributeError):
            found += [entry.path for entry in (*process.open_files(), *process.memory_maps())]
    return [path for path in found if path.startswith("/dev/shm/")]


@START_METHODS
def test_ctrl_c_twice_and_then_an_end_mid_epoch_without_shutdown(tmp_path, start_method):
    with running(tmp_path, PROGRAM, start_method) as program:
        for state in ("waiting", "idle"):
            program.expect(state)
            program.wait_until_blocked()
            os.killpg(program.process.pid, signal.SIGINT)
            program.expect("interrupted")
        program.expect("mid-epoch")
        assert in_dev_shm(program) == []
        assert program.finish() == (0, "")


@START_METHODS
def test_workers_go_when_the_parent_is_killed(tmp_path, start_method):
    with running(tmp_path, PROGRAM, start_method) as program:
        program.expect("waiting")
        assert len(program.family) >= 3
        program.process.kill()
        assert program.finish() == (-signal.SIGKILL, "")


def test_ctrl_c_while_workers_are_spawned_is_one_traceback(tmp_path):
    source = """
        import pathlib, signal, threading

        if __name__ != "__main__":
            pathlib.Path("importing").touch()
            threading.Event().wait()

        from mishaps import graph_for
        from torchdata_ext import DataLoader2, MemoryAwareReadingService

        signal.signal(signal.SIGINT, signal.default_int_handler)
        service = MemoryAwareReadingService(2, "spawn")
        batches = iter(DataLoader2(graph_for("pooled"), reading_service=service))
        print("waiting", flush=True)
        next(batches)
    """
    with running(tmp_path, source) as program:
        program.expect("waiting")
        wait_until((tmp_path / "importing").exists)
        program.wait_until_blocked()
        os.killpg(program.process.pid, signal.SIGINT)
        code, errors = program.finish()
    assert code == -signal.SIGINT
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")


# ---- a forked process as the program, which saves importing torch


def several_stuck_loaders(folder, handler):
    teardown.STOP_GRACE_S = pool.STOP_GRACE_S = 0.2
    os.setsid()
    signal.signal(signal.SIGTERM, handler)
    stuck = [At(0, hold_the_gil_for_ever, folder / f"stuck-{index}") for index in range(len(PLANS))]
    iterators = [iter(unmanaged(graph_for(plan, at))) for plan, at in zip(PLANS, stuck, strict=True)]
    for at in stuck:
        at.pid()
    (folder / "ready").touch()
    while iterators:
        time.sleep(0.01)


def exit_with_3(*_):
    sys.exit(3)


@pytest.mark.each_value_once
@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["process", "group"])
@pytest.mark.parametrize(
    ("handler", "code"), [(signal.SIG_DFL, -signal.SIGTERM), (exit_with_3, 3)], ids=["default", "handled"]
)
def test_sigterm_leaves_nothing_of_several_stuck_loaders(tmp_path, capfd, send, handler, code):
    process = multiprocessing.get_context("fork").Process(
        target=several_stuck_loaders, args=(tmp_path, handler)
    )
    process.start()
    try:
        wait_until((tmp_path / "ready").exists)
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, signal.SIGTERM)
        process.join()
        wait_until(lambda: all(is_gone(child.pid) for child in family))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.exitcode == code
    assert "Traceback" not in capfd.readouterr().err


def fork_a_bystander_and_wait(folder):
    os.setsid()
    batches = iter(loader := unmanaged(graph_for("pooled")))
    next(batches)
    if os.fork() == 0:
        (folder / "pids.part").write_text(" ".join(map(str, worker_pids(loader))))
        (folder / "pids.part").rename(folder / "pids")
    sleep_for_ever()


def test_another_child_of_a_killed_parent_does_not_keep_its_workers_alive(tmp_path):
    process = multiprocessing.get_context("fork").Process(target=fork_a_bystander_and_wait, args=(tmp_path,))
    process.start()
    try:
        wait_until((tmp_path / "pids").exists)
        process.kill()
        pids = list(map(int, (tmp_path / "pids").read_text().split()))
        assert len(pids) == 2
        wait_until(lambda: all(map(is_gone, pids)))
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.join()


# ---- interrupts


@pytest.fixture
def interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def when_waiting_for_a_batch(action):
    """Return a thread that calls ``action`` once the calling thread waits inside the loader."""
    waiter = threading.get_ident()

    def waits():
        return sys._current_frames()[waiter].f_code.co_filename.startswith(PACKAGE) and not time.sleep(0.01)

    def watch():
        wait_until(lambda: waits() and waits())
        action()

    thread = threading.Thread(target=watch)
    thread.start()
    return thread


@BOTH_LOADERS
@pytest.mark.parametrize("plan", ["pooled", "replicas with dispatch"])
def test_a_notebook_interrupt_leaves_the_loader_usable(make_loader, tmp_path, interruptible, cls, plan):
    go_on = tmp_path / "go on"
    held_up = At(0, functools.partial(wait_until, go_on.exists), tmp_path / "met")
    loader = make_loader(graph_for(plan, held_up), cls=cls)
    batches = iter(loader)
    held_up.pid()
    thread = when_waiting_for_a_batch(functools.partial(os.kill, os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    thread.join()
    go_on.touch()
    assert_whole(list(loader))


class InterruptAt:
    """Raises KeyboardInterrupt at the nth place in the package where Python could act on a signal."""

    def __init__(self, place):
        self.left, self.pid = place, os.getpid()

    def __call__(self, frame, event, argument):
        inside = frame.f_code.co_filename.startswith(PACKAGE) and os.getpid() == self.pid
        if inside and event in ("call", "c_return") and not self._in_finalizer(frame):
            self.left -= 1
            if self.left == -1:
                raise KeyboardInterrupt

    @staticmethod
    def _in_finalizer(frame):  # where Python drops any exception
        if frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be running only to be closed
            return True
        while frame is not None and frame.f_globals.get("__name__") != "weakref":
            frame = frame.f_back
        return frame is not None


@pytest.mark.parametrize("plan", ["pooled", slow("replicas")])
def test_an_interrupt_anywhere_in_an_epoch_leaves_the_loader_usable(make_loader, plan):
    loader = make_loader(graph_for(plan, count=8), between_epochs="keep", memory_budget="64MiB")
    expected = list(loader)
    for place in itertools.count(0, 7):
        interrupt = InterruptAt(place)
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                batches = iter(loader)
                for _ in batches:
                    pass
            finally:
                sys.setprofile(None)
        if interrupt.left >= 0:
            break
        assert indices(loader) == indices(expected), place
    assert place > 100


# ---- loops and loaders


@EVERY_PLAN
def test_epochs_that_are_left_at_every_step(make_loader, plan):
    loader, undisturbed = (make_loader(graph_for(plan, shuffle=True, count=24)) for _ in range(2))
    for steps in range(1, 8):
        assert_same(list(itertools.islice(loader, steps)), list(undisturbed)[:steps])
    assert loader.reading_service.stats().restarts == 0


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_a_break_does_not_wait_for_ever_for_a_stuck_worker(make_loader, tmp_path, monkeypatch, mode):
    """A worker outside a pool gets longer, since it may keep something."""
    monkeypatch.setattr(teardown, "_RELEASE_S", 1.0)
    monkeypatch.setattr(teardown, "STOP_GRACE_S", 1.0)
    stuck = At(4, hold_the_gil_for_ever, tmp_path / "stuck")
    loader = make_loader(graph_for(mode, stuck), mode=mode)
    with notices() as said:
        iterator = iter(loader)
        pid = stuck.pid()
        loader.reading_service.finalize_iteration()
        with pytest.raises(RuntimeError, match="ended early"):
            next(iterator)
        assert_whole(list(loader))
    assert is_gone(pid) and len(said) == (mode == "replicas")


@pytest.mark.each_value_once
@BOTH_LOADERS
@pytest.mark.parametrize("steps", [0, 3, None], ids=["untouched", "mid-epoch", "after the epoch"])
@pytest.mark.parametrize("in_a_cycle", [False, True], ids=["dropped", "collected"])
def test_a_loader_that_is_forgotten_stops_its_workers(cls, steps, in_a_cycle):
    loader = unmanaged(graph_for("pooled with a head"), cls)
    batches = iter(loader)
    kept = list(itertools.islice(batches, steps))
    pids = worker_pids(loader)
    if in_a_cycle:
        loader.cycle = batches
    del loader, batches
    if in_a_cycle:
        gc.collect()
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))
    for batch in kept:
        assert_filled(batch)


class Collects(ReadingServiceInterface):
    def initialize(self, datapipe):
        return datapipe

    def initialize_iteration(self, seed_generator, iter_reset_fn=None):
        gc.collect()


def test_an_old_iterator_that_is_collected_while_an_epoch_starts_does_not_end_it():
    services = SequentialReadingService(MemoryAwareReadingService(2, "fork"), Collects())
    with DataLoader2(graph_for("pooled"), reading_service=services) as loader:
        cycle = [iter(loader)]
        cycle.append(cycle)
        next(cycle[0])
        gc.collect()  # into the oldest generation, so that only the next full collection takes it
        del cycle
        assert_whole(list(loader))


def test_shutdown_from_another_thread_ends_the_consumers_wait(make_loader, tmp_path):
    go_on = tmp_path / "go on"
    loader = make_loader(graph_for("pooled", At(0, functools.partial(wait_until, go_on.exists))))
    batches = iter(loader)
    thread = when_waiting_for_a_batch(loader.shutdown)
    with pytest.raises(RuntimeError, match="ended early"):
        next(batches)
    go_on.touch()
    thread.join()


def test_a_loader_outlives_the_thread_that_started_it(make_loader):
    loader = make_loader(graph_for("pooled"))
    thread = threading.Thread(target=list, args=(loader,))
    thread.start()
    thread.join()
    pids = worker_pids(loader)
    assert_whole(list(loader))
    assert worker_pids(loader) == pids


def test_several_loaders_run_side_by_side_and_end_in_any_order(make_loader):
    expected = [list(make_loader(graph_for(plan))) for plan in PLANS]
    loaders = [make_loader(graph_for(plan)) for plan in PLANS]
    iterators, found = [], [[] for _ in PLANS]
    for loader, batches in zip(loaders, found, strict=True):  # each starts while the others are mid-epoch
        iterators.append(iter(loader))
        batches.append(next(iterators[-1]))
    for index in (1, 0, 3, 2):
        found[index] += iterators[index]
        pids = worker_pids(loaders[index])
        loaders[index].shutdown()
        assert not any(map(psutil.pid_exists, pids))
    assert_same(found, expected)


def test_loaders_that_start_and_stop_in_several_threads_at_once():
    found = []

    def run(plan):
        for _ in range(3):
            with unmanaged(graph_for(plan)) as loader:
                found.append(sorted(indices(loader)))

    threads = [threading.Thread(target=run, args=(plan,), daemon=True) for plan in PLANS]
    with notices() as said:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert found == [list(range(COUNT))] * 3 * len(PLANS) and not said


def test_a_forked_child_cannot_use_or_end_its_parents_loader(make_loader):
    loader = make_loader(graph_for("pooled"))
    batches = iter(loader)
    first, pids = next(batches), worker_pids(loader)

    def child():
        with pytest.raises(RuntimeError, match="started in another process"):
            next(batches)
        loader.shutdown()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
    assert_whole([first, *batches])
    assert worker_pids(loader) == pids


# ---- no shutdown


LEAVES_THEM_RUNNING = """
    import sys
    {imports}
    import torchdata_ext  # this reference makes Python empty the package's modules before the loaders go
    from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset
    from torchdata_ext._compat import worker_info
    from torch.utils.data import IterableDataset
    from torchdata import dataloader2
    from torchdata.datapipes.iter import IterableWrapper

    class Stream(IterableDataset):
        def __iter__(self):
            yield from range(50)

    def twice(item):
        return [item, item]

    def graphs():
        yield IterableWrapper(range(50)).shuffle().sharding_filter().batch(4).collate()
        if workers == 0:  # these run their own clean-up in this process
            yield IterableWrapper(range(50)).sharding_filter().bounded_shuffle(999).bounded_prefetch(999)
            yield from_dataset(Stream()).flatmap(twice)

    if __name__ == "__main__":
        kept, workers = [], int(sys.argv[1])
        for cls in (DataLoader2, dataloader2.DataLoader2):
            for graph in graphs():
                service = MemoryAwareReadingService(workers, sys.argv[2])
                for advance, reader in ((list, service), (next, service), (next, None)):
                    batches = iter(cls(graph, reading_service=reader))
                    advance(batches)
                    kept.append(batches)
        kept.append(worker_info.iterate(Stream(), None))  # as a rank without workers reads its stream
        next(kept[-1])
        print(len(kept))
"""


@pytest.mark.parametrize(
    "imports", [slow(""), "import numpy, torch, unittest.mock"], ids=["alone", "after others"]
)
def test_loaders_without_workers_need_no_shutdown(tmp_path, imports):
    assert run_script(tmp_path, LEAVES_THEM_RUNNING.format(imports=imports), 0, "fork") == "19\n"


@START_METHODS
def test_loaders_with_workers_need_no_shutdown(tmp_path, start_method):
    assert run_script(tmp_path, LEAVES_THEM_RUNNING.format(imports=""), 1, start_method) == "7\n"
