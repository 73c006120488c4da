"""Wakes a thread that waits in ``poll``, from any thread or finalizer, without a lock."""

import contextlib
import os
import socket
from multiprocessing.util import Finalize

from torchdata_ext._system import forks, sockets


class _SocketPair:
    """Closes when its last user lets go of it, so that no thread can write to a reused descriptor."""

    def __init__(self) -> None:
        self.reader, self.writer = map(forks.private, socket.socketpair())
        for end in (self.reader, self.writer):
            end.setblocking(False)
            Finalize(self, end.close)  # unlike weakref's, this still runs while the interpreter exits


class Waker:
    """What the scheduler's thread, which owns it, polls beside its workers."""

    def __init__(self) -> None:
        self.napping = False  # the thread will soon look for news by itself
        self._pair: _SocketPair | None = _SocketPair()
        self.fileno, self._pid = self._pair.reader.fileno, os.getpid()
        self._receiver = sockets.Receiver(self._pair.reader, 4096, 0)

    def wake(self) -> None:
        if not self.napping and self._pid == os.getpid() and (pair := self._pair) is not None:
            try:  # noqa: SIM105
                sockets.send(pair.writer, b"\0")
            except OSError:  # the socket is full, so the thread will wake anyway
                pass

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._receiver.receive()

    def close(self) -> None:
        self._pair = None
