"""The loader's handle on one worker process."""

from __future__ import annotations

import contextlib
import io
import os
import select
import socket
from collections import deque
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.processes.growth import MemoryGrowth
from torchdata_ext._engine.processes.launcher import ForkLauncher, SpawnLauncher
from torchdata_ext._system import forks, shm
from torchdata_ext._transport.buffers import Buffer
from torchdata_ext._transport.channel import Channel


class Link:
    def __init__(self, slot: int, job: int, launcher: ForkLauncher | SpawnLauncher) -> None:
        self.slot = slot
        self.alive = True
        self.exit_code: int | None = None
        self.ready = False  # it has started up
        self.begun = False  # it is in the current epoch
        self.retiring = False  # it gets no more tasks, and is replaced once it is idle
        self.stateful = False  # the user's objects in it hold state from earlier epochs
        self.lacks_state = False  # it replaces such a worker
        self.tasks: deque[Any] = deque()  # the scheduler's records of what awaits a reply
        self.growth = MemoryGrowth()
        self._attached: set[int] = set()
        self._pidfd: io.FileIO | None = None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            near, far = socket.socketpair()
            theirs.enter_context(far)
            self.channel = Channel(ours.enter_context(near), blocking=False)
            child = launcher.start(job, far)
            ours.callback(child.reap)
            self.pid, self._reap = child.pid, child.reap
            # Made after the start, so that no child inherits the far end.
            near, far = socket.socketpair()
            self._lifeline = forks.private(ours.enter_context(near))
            # macOS may shut down a socket in flight that no process has open, so it stays until `started`.
            self._far_lifeline = forks.private(ours.enter_context(far))
            page = theirs.enter_context(shm.create(status.BYTES))
            self.status = status.Status(page)
            self.status.cells[status.POSITION] = status.NOWHERE
            self.channel.send(m.Setup(slot), [page, far, *child.files])
            with contextlib.suppress(AttributeError, OSError):
                self._pidfd = forks.private(io.FileIO(os.pidfd_open(self.pid)))
            ours.pop_all()

    @property
    def _recalled(self) -> bool:
        return bool(self.status.cells[status.RECALLED])

    @property
    def available(self) -> bool:
        return self.begun and not self.retiring and not (self._recalled and self.tasks)

    @property
    def busy(self) -> bool:
        """Whether it is in the user's code."""
        return self.status.cells[status.PHASE] in (status.WORKING, status.RELEASING)

    @property
    def sentinel(self) -> int | None:
        """Readable once the process is dead, even if a child of its own keeps the channel open."""
        return None if self._pidfd is None else self._pidfd.fileno()

    def started(self, memory: int) -> None:
        self.ready = True
        self._far_lifeline.close()
        self.growth.started(memory)

    def send(self, message: object) -> None:
        if self._recalled and not self.tasks:
            self.status.cells[status.RECALLED] = 0
        self.channel.put(message)

    def recall(self, positions: range) -> bool:
        """If the worker is loading one of these, have it decline its later tasks, and say that it will.

        It leaves its position before it replies, and looks for a recall after that. Here the order is the
        reverse, so at least one of the two sees the other's mark.
        """
        cells = self.status.cells
        if cells[status.POSITION] in positions:
            cells[status.RECALLED] = 1
            status.fence()
        return self._recalled and cells[status.POSITION] in positions

    def attach(self, buffer: Buffer) -> None:
        if buffer.number not in self._attached:
            self._attached.add(buffer.number)
            self.channel.put(m.Attach(buffer.number), [buffer.file])

    def forget(self, number: int) -> None:
        if self.alive and number in self._attached:
            self._attached.remove(number)
            self.send(m.Forget(number))

    def ask_to_exit(self) -> bool:
        """Have it exit after its current sample. Say whether it has run any of the user's code."""
        self.status.cells[status.CANCELLED] = status.DISMISSED
        status.fence()
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        return self.status.cells[status.PHASE] != status.STARTING

    def send_signal(self, number: int) -> None:
        if self.alive:  # so it has not been collected, and the pid is still its own
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def await_exit(self, seconds: float) -> None:
        self._far_lifeline.close()
        poller = select.poll()
        poller.register(self._lifeline if self.sentinel is None else self.sentinel, select.POLLIN)
        poller.poll(max(0.0, seconds) * 1000)

    def stop(self) -> int | None:
        """End the process and return its exit code. Afterwards it writes to no buffer."""
        self.alive = self.begun = False
        self._far_lifeline.close()
        code = self.exit_code = self._reap()
        if code is None:  # its parent is gone
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            self.await_exit(10.0)
        self.channel.close()
        self._lifeline.close()
        if self._pidfd is not None:
            self._pidfd.close()
        return code
