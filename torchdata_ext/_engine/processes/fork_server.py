"""The process that forks workers.

It is forked by the consumer's thread, as a rule at the start, and runs no user code. So a replacement can be
forked safely at any time, whatever threads or CUDA state the training process has gained since, and it
starts from the same state as the worker that it replaces.

The server collects a worker only when asked, so until then the worker's pid cannot be reused.
"""

import contextlib
import enum
import multiprocessing
import os
import signal
import socket
import traceback
from typing import cast

from torchdata_ext._compat import multiprocessing_compat
from torchdata_ext._engine import process_names
from torchdata_ext._engine.plan_interface import Job
from torchdata_ext._engine.worker import loop
from torchdata_ext._engine.worker.worker_signals import Handlers
from torchdata_ext._system import inherited_pages, open_files
from torchdata_ext._transport.channel import Channel, HasFileno, close_all

_ANSWER_TIMEOUT_S = 60.0
_NUDGE_S = 0.25  # a server that is silent for so long gets SIGCONT, in case it has been stopped


class Role(enum.Enum):
    """Which of a plan's jobs a process runs."""

    WORKER = enum.auto()
    HEAD = enum.auto()


class ForkServerLost(Exception):
    """Tells the pool that the fork server has died or does not answer."""


class ForkServer:
    """The loader's handle on that process."""

    def __init__(self, jobs: dict[Role, Job], handlers: Handlers) -> None:
        ours, self._far_end = socket.socketpair()
        self._channel = Channel(ours, blocking=True)
        ours.settimeout(_NUDGE_S)
        self._pid = 0  # until it has started
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve,
            args=(self._far_end, jobs, handlers, open_files.offsets()),
            name="torchdata_ext fork server",
            daemon=True,
        )

    def start(self) -> None:
        inherited_pages.forget_lookups()
        try:
            with self._far_end:
                multiprocessing_compat.start(self._process)
        except BaseException:
            self.close()
            raise
        self._pid = cast(int, self._process.pid)

    def fork(self, role: Role, sock: socket.socket) -> int:
        answer = self._ask(("fork", role), [sock])
        if isinstance(answer, OSError):  # the fork has failed
            raise answer
        return answer

    def reap(self, pid: int) -> int:
        """Kill a worker unless it is dead, and return its exit code."""
        return self._ask(("reap", pid), [])

    @property
    def lost(self) -> bool:
        return not self._pid or self._channel.socket.fileno() < 0

    def _ask(self, request: tuple[str, Role | int], files: list[HasFileno]) -> int:
        if self.lost:
            raise ForkServerLost
        with contextlib.suppress(EOFError, OSError):
            self._channel.send(request, files)
            for _ in range(int(_ANSWER_TIMEOUT_S / _NUDGE_S)):
                try:
                    return self._channel.receive()[0]
                except TimeoutError:
                    os.kill(self._pid, signal.SIGCONT)
        self.close()
        raise ForkServerLost

    def kill(self) -> None:
        if not self.lost:
            self._process.kill()

    def close(self) -> None:
        self._far_end.close()
        self._channel.close()
        multiprocessing_compat.kill_and_collect(self._process)


def _serve(
    sock: socket.socket, jobs: dict[Role, Job], handlers: Handlers, offsets: open_files.Offsets
) -> None:
    channel = Channel(sock, blocking=True)
    inherited_pages.freeze()
    process_names.take(process_names.FORK_SERVER, jobs[Role.WORKER].loader)
    sock.recv(1, socket.MSG_PEEK)  # a server that is only kept in reserve does no work at all
    loop.prepare_fork(handlers)
    _fillers = inherited_pages.plug_holes()
    while True:
        try:
            (verb, value), files = channel.receive()
        except EOFError:
            os._exit(0)
        if verb == "reap":
            os.kill(value, signal.SIGKILL)
            channel.send(os.waitstatus_to_exitcode(os.waitpid(value, 0)[1]))
            continue
        try:
            pid = os.fork()
        except OSError as error:
            channel.send(error)
        else:
            if pid == 0:
                _run_worker(loop.as_socket(files[0]), jobs[value], offsets)
            channel.send(pid)
        close_all(files)


def _run_worker(sock: socket.socket, job: Job, offsets: open_files.Offsets) -> None:
    try:
        loop.take_own_files(job, offsets)
        loop.main(sock, job)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
