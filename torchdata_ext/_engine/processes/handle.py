"""The loader's handle on one worker process."""

import contextlib
import io
import os
import select
import socket
import time

import psutil

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.processes.fork_server import Role
from torchdata_ext._engine.processes.growth import MemoryGrowth
from torchdata_ext._engine.processes.launcher import Launcher
from torchdata_ext._system import forks, shm, syscalls
from torchdata_ext._transport.buffers import Buffer
from torchdata_ext._transport.channel import Channel

_ORPHAN_EXIT_S = 10.0


class WorkerHandle:
    """Starts one process, and holds its channel, status page and lifeline."""

    def __init__(
        self, launcher: Launcher, lock: io.FileIO, role: Role, slot: int, workers: int, reports_costs: bool
    ) -> None:
        self.role, self.slot = role, slot
        self.alive, self.started_at = True, time.monotonic()
        self.exit_code: int | None = None
        self.ready = False  # it has started up
        self.begun = False  # it is in the current epoch
        self.retiring = False  # it gets no more tasks, and is replaced once it is idle
        self.leaving = False  # it gets no more tasks, and exits by itself, since fewer workers will do
        self.has_answered = False
        self.unanswered = 0  # tasks
        self.growth = MemoryGrowth()
        self._attached: set[int] = set()
        self._pidfd: io.FileIO | None = None
        name = "the process before the sharding point" if role is Role.HEAD else f"worker {slot}"
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            near, far = socket.socketpair()
            theirs.enter_context(far)
            self.channel = Channel(ours.enter_context(near), blocking=False)
            child = launcher.start(role, far)
            ours.callback(child.reap)
            self.pid, self._reap, self.name = child.pid, child.reap, f"{name.capitalize()} (pid {child.pid})"
            # The lifeline is made after the start, so that no child inherits its far end.
            near, far = socket.socketpair()
            self._lifeline = forks.private(ours.enter_context(near))
            # macOS may shut down a socket in flight that no process has open, so it stays until `started`.
            self._far_lifeline = forks.private(ours.enter_context(far))
            page = theirs.enter_context(shm.create(status.BYTES))
            self.status = status.StatusPage.open(page)
            self.status.position = status.NOWHERE
            self.channel.send(m.Setup(slot, workers, name, reports_costs), [page, far, lock, *child.files])
            with contextlib.suppress(OSError):
                self._pidfd = forks.private(syscalls.pidfd_open(self.pid))
            ours.pop_all()

    @property
    def available(self) -> bool:
        return self.begun and not (
            self.retiring or self.leaving or (self.status.recalled and self.unanswered)
        )

    @property
    def busy(self) -> bool:
        """Whether it is in the user's code."""
        return self.status.phase in (status.WORKING, status.RELEASING)

    @property
    def is_stopped(self) -> bool:
        """By SIGSTOP or a debugger, so that nothing comes of waiting for it."""
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    @property
    def sentinel(self) -> int | None:
        """Readable once the process is dead, even if a child of its own keeps the channel open."""
        return None if self._pidfd is None else self._pidfd.fileno()

    def started(self, memory: int) -> None:
        self.ready = True
        self._far_lifeline.close()
        self.growth.started(memory)

    def send(self, message: object) -> None:
        if self.status.recalled and not self.unanswered:
            self.status.recalled = False
        self.channel.put(message)

    def submit(self, task: m.Task) -> None:
        self.send(task)
        self.unanswered += 1

    def recall(self, positions: range) -> bool:
        """If the worker is loading one of these, have it decline its later tasks, and say that it will.

        It leaves its position before it replies, and looks for a recall after that. Here the order is the
        reverse, so at least one of the two sees the other's mark.
        """
        if self.status.position in positions:
            self.status.recalled = True
            status.fence()
        return bool(self.status.recalled) and self.status.position in positions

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
        self.status.cancelled = status.ALL_EPOCHS
        status.fence()
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)
        return self.status.phase != status.STARTING

    def send_signal(self, number: int) -> None:
        if self.alive:  # then it has not been collected, so the pid is still its own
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
        if code is None:  # its parent is gone, so only closing its lifeline can end it
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)
            self.await_exit(_ORPHAN_EXIT_S)
        self.channel.close()
        self._lifeline.close()
        if self._pidfd is not None:
            self._pidfd.close()
        return code
