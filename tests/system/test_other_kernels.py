"""Where the kernels of gVisor and macOS differ from Linux, forced on in the caller and its forked workers."""

import contextlib
import errno
import itertools
import mmap
import os
import select
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from mishaps import PLANS, assert_whole, graph_for, notices
from support import MIB, numbers, wait_until

from torchdata_ext._system import heap, lifeline, resources, shm, sockets
from torchdata_ext._transport.channel import Channel, close_all

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="imitates other kernels with Linux's /proc")


# ---- no count of shared pages


@pytest.fixture
def gvisor(monkeypatch):
    """Its `statm` has the size and the resident pages, and then zeros."""
    pread = os.pread

    def read(descriptor, size, offset):
        data = pread(descriptor, size, offset)
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith("/statm"):
            return b" ".join([*data.split()[:2], b"0 0 0 0 0\n"])
        return data

    monkeypatch.setattr(os, "pread", read)


@pytest.fixture
def macos(monkeypatch, tmp_path):
    """It has no `/proc`, and psutil gives no `shared`."""
    memory_info = psutil.Process.memory_info
    monkeypatch.setattr(resources, "PROC", tmp_path / "absent")
    monkeypatch.setattr(
        psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=memory_info(self).rss)
    )


def filled(memory):
    np.frombuffer(memory, np.uint8)[:] = 1
    return memory


@pytest.mark.parametrize("system", ["gvisor", "macos"])
def test_the_gauge_counts_the_heap_and_not_shared_buffers(request, system):
    request.getfixturevalue(system)
    gauge = heap.Gauge()
    before = gauge.read()
    with shm.create(64 * MIB) as file, contextlib.ExitStack() as mappings:
        for _ in range(2):  # as the worker and the loader both do
            filled(mappings.enter_context(mmap.mmap(file.fileno(), 64 * MIB)))
        assert gauge.read() - before < 16 * MIB
        with filled(mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE)):
            assert 48 * MIB < gauge.read() - before < 80 * MIB
        assert gauge.read() - before < 16 * MIB


def test_the_gauge_does_not_count_the_mappings_for_every_task(gvisor, monkeypatch):
    paths, read = [], resources.read
    monkeypatch.setattr(resources, "read", lambda path: paths.append(path) or read(path))
    gauge = heap.Gauge()
    assert all(gauge.read() > 0 for _ in range(100))
    assert 1 <= len(paths) <= 2


class Keeps:
    """Keeps 2 MiB more of mapped memory for each item."""

    def __init__(self, flags):
        self.flags, self.kept = flags, []

    def __call__(self, item):
        self.kept.append(filled(mmap.mmap(-1, 2 * MIB, self.flags)))
        return item


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE], ids=["shared", "private"])
def test_under_gvisor_only_private_memory_is_a_leak(gvisor, make_loader, flags):
    pipe = numbers(40).sharding_filter().map(Keeps(flags))
    loader = make_loader(pipe, num_workers=1, worker_memory_limit="32MiB", multiprocessing_context="fork")
    with notices() as said:
        assert list(loader) == list(range(40))
    assert any("worker_memory_limit" in text for text in said) == (flags == mmap.MAP_PRIVATE)


# ---- sockets


@pytest.fixture
def fussy_sockets(monkeypatch):
    """Large writes are refused, and so are descriptors at first, as when the socket has no room for them."""
    send, sendmsg, tries = sockets.send, socket.socket.sendmsg, itertools.count(1)

    def refuse_if(condition):
        if condition:
            raise OSError(errno.EMSGSIZE, os.strerror(errno.EMSGSIZE))

    def fussy_send(sock, data):
        refuse_if(len(data) > 8192)
        return send(sock, data)

    def fussy_sendmsg(sock, buffers, control, flags):
        refuse_if(len(buffers[0]) > (64 if control else 8192))
        refuse_if(control and next(tries) % 20)
        return sendmsg(sock, buffers, control, flags)

    monkeypatch.setattr(sockets, "send", fussy_send)
    monkeypatch.setattr(socket.socket, "sendmsg", fussy_sendmsg)


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("count", [0, 1, 250])
def test_a_refused_message_arrives_whole_with_its_files(fussy_sockets, blocking, count):
    near, far = socket.socketpair()
    message = bytes(range(256)) * 200
    with (
        contextlib.closing(Channel(near, blocking=blocking)) as sender,
        contextlib.closing(Channel(far, blocking=True)) as receiver,
        shm.create(123) as file,
    ):
        sender.send(message, [file] * count)
        sender.send("next")
        while sender.backlog and not blocking:
            sender.flush()
        assert not sender.backlog
        arrived, files = receiver.receive()
        sizes = [os.fstat(copy.fileno()).st_size for copy in files]
        close_all(files)
        assert (arrived, sizes, receiver.receive()) == (message, [123] * count, ("next", []))


@pytest.mark.parametrize("plan", PLANS)
def test_an_epoch_is_whole_although_messages_are_refused(fussy_sockets, make_loader, plan):
    loader = make_loader(graph_for(plan), multiprocessing_context="fork")
    assert_whole(list(loader))
    assert loader.reading_service.stats().restarts == 0


def open_sockets(pid):
    found = set()
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(entry))
    return found


def test_a_workers_lifeline_is_kept_open_while_it_is_in_flight(make_loader, monkeypatch, tmp_path):
    caller, poll, die_with = os.getpid(), select.poll, lifeline.die_with

    def note_that_workers_have_started():
        (tmp_path / "started").touch()
        return poll()

    def receive_late(line):
        wait_until((tmp_path / "started").exists)
        name = os.readlink(f"/proc/self/fd/{line.fileno()}")
        (tmp_path / name).touch()
        if name not in open_sockets(caller):
            line.shutdown(socket.SHUT_RD)  # as macOS does to a socket that no process has open
        die_with(line)

    monkeypatch.setattr(select, "poll", note_that_workers_have_started)
    monkeypatch.setattr(lifeline, "die_with", receive_late)
    loader = make_loader(graph_for("pooled"), num_workers=1, multiprocessing_context="fork")
    assert_whole(list(loader))
    lifelines = {path.name for path in tmp_path.glob("socket:*")}
    assert loader.reading_service.stats().restarts == 0
    assert lifelines and not lifelines & open_sockets(caller)  # a copy would hide the worker's exit
