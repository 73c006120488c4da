"""Wake a thread that waits in ``poll``, from any thread or finalizer."""

from __future__ import annotations

import contextlib
import os
import socket
import threading

from torchdata_ext._system import forks, sockets


class Waker:
    def __init__(self) -> None:
        self._reader, self._writer = map(forks.private, socket.socketpair())
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._receiver = sockets.Receiver(self._reader, 4096, 0)
        self._lock = threading.RLock()  # keeps a write off a descriptor that is being closed
        self._pid = os.getpid()
        self.napping = False  # the thread will soon look for news by itself

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        if not self.napping and self._pid == os.getpid():
            with self._lock:
                try:  # noqa: SIM105
                    sockets.send(self._writer, b"\0")
                except OSError:  # full, so the thread will wake; or closed
                    pass

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._receiver.receive()

    def close(self) -> None:
        with self._lock:
            self._writer.close()
            self._reader.close()
