"""The process that forks workers.

It is forked once, before the loader starts a thread, and then runs no user code. So a replacement can be
forked safely at any time, whatever threads or CUDA state the training process has gained since, and it
starts from the same state as the worker that it replaces.

The template collects a worker only when asked, so until then the worker's pid cannot be reused.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import multiprocessing.util
import os
import signal
import socket
import traceback
from typing import Any

from torchdata_ext._engine import worker
from torchdata_ext._engine.job import Job
from torchdata_ext._system import forks, inherited_pages
from torchdata_ext._transport.channel import Channel, HasFileno, close_all

_ANSWER_TIMEOUT_S = 60.0


class TemplateLost(Exception):
    pass


class Template:
    def __init__(self, jobs: list[Job]) -> None:
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours, blocking=True)
        ours.settimeout(_ANSWER_TIMEOUT_S)
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, jobs), name="torchdata_ext template", daemon=True
        )
        inherited_pages.forget_lookups()
        try:
            with theirs, forks.uncounted():
                self._process.start()
        except BaseException:
            self._channel.close()
            raise

    def fork(self, job: int, sock: socket.socket) -> int:
        answer = self._ask(("fork", job), [sock])
        if isinstance(answer, OSError):
            raise answer
        return answer

    def reap(self, pid: int) -> int:
        """Kill a worker unless it is dead, and return its exit code."""
        return self._ask(("reap", pid), [])

    def _ask(self, request: tuple[str, int], files: list[HasFileno]) -> Any:
        if self._channel.socket.fileno() < 0:
            raise TemplateLost
        try:
            self._channel.send(request, files)
            return self._channel.receive()[0]
        except (EOFError, OSError):
            self.close()
            raise TemplateLost from None

    def close(self) -> None:
        if self._channel.socket.fileno() >= 0:
            self._channel.close()
            self._process.kill()
            self._process.join()
            with contextlib.suppress(ValueError):  # another thread's multiprocessing call has collected it
                self._process.close()


def _serve(sock: socket.socket, jobs: list[Job]) -> None:
    gc.freeze()
    worker.prepare_process()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel = Channel(sock, blocking=True)
    _plugs = inherited_pages.plug_holes()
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
                _run_worker(worker.as_socket(files[0]), jobs[value])
            channel.send(pid)
        close_all(files)


def _run_worker(sock: socket.socket, job: Job) -> None:
    try:
        vars(multiprocessing.util)["_run_after_forkers"]()  # as multiprocessing does for its own children
        worker.main(sock, job)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
