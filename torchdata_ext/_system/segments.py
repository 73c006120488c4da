"""Shared memory that an object owns, and that follows the object into the processes that this one starts.

A process has at most one ``Segment``, and so one descriptor, for a piece of memory. A forked child inherits
it. A spawned child is sent the descriptor when the segment is pickled among its arguments, and keeps it
for life.
"""

from __future__ import annotations

import contextlib
import io
import multiprocessing.context
import multiprocessing.reduction
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchdata_ext._system import shm

_MAX_INHERITED_FDS = 128  # a fork server passes on fewer than 256 descriptors, the user's included

_open: weakref.WeakValueDictionary[bytes, Segment] = weakref.WeakValueDictionary()
_received: list[Segment] = []
_sent: weakref.WeakKeyDictionary[object, dict[int, Any]] = weakref.WeakKeyDictionary()
_thread = threading.local()


class Segment:
    """Owns and maps one shared-memory file, which ``token`` identifies in every process."""

    def __init__(self, file: io.FileIO, token: bytes | None = None) -> None:
        shm.on_death(self, file.close)
        self.file = file
        self.token = token or os.urandom(16)
        mapping = shm.Mapping(file)
        self.view = mapping.view(0, mapping.size).data
        _open[self.token] = self

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle a reference. Unless ``can_send()``, it opens only here, and while the segment lives."""
        if (listed := getattr(_thread, "listed", None)) is not None:
            listed[self.token] = self
        elif multiprocessing.context.get_spawning_popen() is not None:
            return _receive, (self.token, handle_for_child(self.file.fileno()))
        return _known, (self.token,)


class _ProcFd(NamedTuple):
    """A stand-in for ``DupFd``: the child opens the descriptor itself, through its parent's /proc folder."""

    path: str
    inode: int

    def detach(self) -> int:
        fd = os.open(self.path, os.O_RDWR)
        if os.fstat(fd).st_ino != self.inode:
            os.close(fd)
            raise OSError("Shared memory was freed before this process could open it.")
        return fd


def handle_for_child(fd: int) -> Any:
    """Return a handle to pickle for the process being started, where its ``detach()`` gives a descriptor."""
    child = multiprocessing.context.get_spawning_popen()
    handles = _sent.setdefault(child, {})  # a descriptor may be passed to a child only once
    if fd not in handles:
        too_many = len(handles) >= _MAX_INHERITED_FDS and getattr(child, "method", "") == "forkserver"
        if too_many and os.path.islink("/proc/self"):
            handles[fd] = _ProcFd(f"/proc/{os.readlink('/proc/self')}/fd/{fd}", os.fstat(fd).st_ino)
        else:
            handles[fd] = multiprocessing.reduction.DupFd(fd)
    return handles[fd]


def find(token: bytes) -> Segment | None:
    return _open.get(token)


def can_send() -> bool:
    """Whether what this thread is pickling goes to a process that will be given its segments."""
    listing = getattr(_thread, "listed", None) is not None
    return listing or multiprocessing.context.get_spawning_popen() is not None


@contextlib.contextmanager
def listing() -> Iterator[dict[bytes, Segment]]:
    """Collect the segments that this thread pickles. The pickle opens in any process that is sent them."""
    _thread.listed = listed = dict[bytes, Segment]()
    try:
        yield listed
    finally:
        _thread.listed = None


def _known(token: bytes) -> Segment:
    return _open[token]


def _receive(token: bytes, handle: Any) -> Segment:
    if token not in _open:
        fd = handle.detach()
        os.set_inheritable(fd, False)
        _received.append(Segment(io.FileIO(fd, "r+"), token))
    return _open[token]
