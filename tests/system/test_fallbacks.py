"""Systems that lack what Linux with glibc has, forced on in the caller and so in its forked workers."""

import contextlib
import errno
import fcntl
import mmap
import multiprocessing
import os
import signal
import tempfile

import numpy as np
import psutil
import pytest
from mishaps import (
    PLANS,
    At,
    assert_whole,
    fork_server_pid,
    graph_for,
    kill,
    notices,
    sleep_for_ever,
    until_error,
    worker_pids,
)
from support import MIB, DieOnce, assert_same, is_gone, wait_until

from torchdata_ext import DataLoader2, MemoryAwareReadingService, WorkerError
from torchdata_ext._system import heap, resources, shm, sockets, syscalls


def not_implemented(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


LACKS = {
    "memfd_create": lambda patch, _: patch.setattr(syscalls, "memfd_create", not_implemented),
    "pidfd_open": lambda patch, _: patch.setattr(syscalls, "_SYS_PIDFD_OPEN", -1),
    "libc's system calls": lambda patch, _: patch.setattr(syscalls, "_libc", object()),
    "/proc": lambda patch, folder: patch.setattr(resources, "PROC", folder / "absent"),
    "glibc": lambda patch, _: patch.setattr(heap, "GLIBC", None),
    "F_SETSIG": lambda patch, _: patch.delattr(fcntl, "F_SETSIG", raising=False),
    "MADV_REMOVE": lambda patch, _: patch.delattr(mmap, "MADV_REMOVE", raising=False),
    "MSG_NOSIGNAL": lambda patch, _: patch.setattr(sockets, "SEND_FLAGS", 0),
    "Linux's msghdr": lambda patch, _: patch.setattr(sockets, "_NATIVE", False),
    "SCHED_BATCH": lambda patch, _: patch.delattr(os, "SCHED_BATCH", raising=False),
    "sched_getaffinity": lambda patch, _: patch.delattr(os, "sched_getaffinity", raising=False),
}


@pytest.fixture
def lack(monkeypatch, tmp_path):
    """`lack(*names)` takes those away, and `lack()` everything. It returns the temporary folder."""

    def take_away(*names):
        for name in names or reversed(LACKS):
            LACKS[name](monkeypatch, tmp_path)
        (tmp_path / "temporary").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
        return tmp_path / "temporary"

    return take_away


def open_in(folder):
    process = psutil.Process()
    mapped = [entry.path for entry in process.memory_maps()] if hasattr(process, "memory_maps") else []
    return [path for path in mapped if path.startswith(str(folder))]


@pytest.mark.filterwarnings("ignore:.*It is replaced")
@pytest.mark.parametrize(
    ("names", "plan"),
    [*(pytest.param([name], "pooled", id=name) for name in LACKS), *(([], plan) for plan in PLANS)],
)
def test_batches_recovery_and_kept_views_are_the_same(make_loader, lack, tmp_path, names, plan):
    reference = make_loader(graph_for(plan, shuffle=True))
    expected = [list(reference), list(reference)]
    lack(*names)
    loader = make_loader(graph_for(plan, DieOnce(tmp_path, {20}), shuffle=True))
    found = [list(loader), list(loader)]
    assert loader.reading_service.stats().restarts == 1
    loader.shutdown()
    assert_same(found, expected)


def test_buffers_without_memfd_create_have_no_name_and_are_let_go(make_loader, lack):
    folder = lack("memfd_create")
    with shm.create(MIB) as file:
        status = os.fstat(file.fileno())
        assert (status.st_nlink, status.st_dev) == (0, folder.stat().st_dev)
    loader = make_loader(graph_for("pooled"))
    descriptors = psutil.Process().num_fds()
    assert_whole(list(loader))
    loader.shutdown()
    assert not list(folder.iterdir()) and not open_in(folder)
    assert psutil.Process().num_fds() <= descriptors


def test_a_python_that_lacks_the_calls_in_os_still_has_buffers_in_memory_and_sees_deaths(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)  # as conda's does
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    with shm.create(MIB) as file, syscalls.pidfd_open(os.getpid()) as process:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:torchdata_ext")
        assert "pidfd" in os.readlink(f"/proc/self/fd/{process.fileno()}")
        assert not (os.get_inheritable(file.fileno()) or os.get_inheritable(process.fileno()))


def test_a_spawned_worker_gets_its_graph_without_memfd_create(make_loader, lack):
    list(make_loader(graph_for("pooled", count=1), multiprocessing_context="forkserver"))  # it makes a folder
    lack()
    assert_whole(list(make_loader(graph_for("pooled"), multiprocessing_context="forkserver")))


def test_the_defaults_need_no_proc(lack):
    lack()
    with DataLoader2(graph_for("pooled"), reading_service=MemoryAwareReadingService()) as loader:
        assert loader.reading_service.num_workers == os.cpu_count()
        assert "In flight: at most" in loader.reading_service.explain()
    assert 0 < resources.memory().available <= psutil.virtual_memory().total


class Leak:
    def __init__(self):
        self.kept = []

    def __call__(self, item):
        self.kept.append(np.ones(MIB, np.uint8))
        return item


def test_a_leak_is_noticed_without_proc(make_loader, lack):
    lack()
    with notices() as said:
        assert_whole(list(make_loader(graph_for("pooled", Leak()), worker_memory_limit="12MiB")))
    assert any("worker_memory_limit" in text for text in said)


def test_a_timeout_shows_the_stack(make_loader, lack, tmp_path):
    lack()
    stuck = At(0, sleep_for_ever, tmp_path / "stuck")
    batches = iter(make_loader(graph_for("pooled", stuck), timeout=0.2))
    stuck.pid()
    assert "in sleep_for_ever" in until_error(batches, WorkerError)[1]


def test_workers_whose_fork_server_has_died_are_stopped(make_loader, lack):
    lack()
    loader = make_loader(graph_for("pooled"))
    list(loader)
    pids = worker_pids(loader)
    kill(fork_server_pid(loader))
    loader.shutdown()
    wait_until(lambda: all(map(is_gone, pids)))


def wait_for_a_batch(pipe):
    os.setsid()
    next(iter(DataLoader2(pipe, reading_service=MemoryAwareReadingService(2, "fork"))))


def test_workers_go_when_the_parent_is_killed(lack, tmp_path):
    lack()
    stuck = At(0, sleep_for_ever, tmp_path / "stuck")
    parent = multiprocessing.get_context("fork").Process(
        target=wait_for_a_batch, args=(graph_for("pooled", stuck),)
    )
    parent.start()
    try:
        stuck.pid()
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        wait_until(lambda: all(is_gone(child.pid) for child in family))
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.join()
