"""Start and collect worker processes, by each of multiprocessing's start methods."""

from __future__ import annotations

import contextlib
import io
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchdata_ext._engine import job as jobs
from torchdata_ext._engine import worker
from torchdata_ext._engine.template import Template, TemplateLost
from torchdata_ext._system import forks
from torchdata_ext._transport import codec


class Child(NamedTuple):
    pid: int
    files: list[io.FileIO]  # for its Setup message
    reap: Callable[[], int | None]  # kills it unless it is dead; returns its exit code if that is known


@contextlib.contextmanager
def _interrupts_blocked() -> Iterator[None]:
    """A child inherits the block, so Ctrl-C cannot hit it before it has set its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Forker:
    def __init__(self, work: list[jobs.Job]) -> None:
        self._jobs = work
        scopes = [job.scope() for job in work]
        codec.share_classes((id(cls), cls) for scope in scopes for cls in scope.classes)
        # Workers may read these, and some may be another loader's batches: their leases must not end.
        self._inherited = [scope.arrays for scope in scopes]
        self._template = self._new_template()

    def _new_template(self) -> Template:
        with _interrupts_blocked():
            return Template(self._jobs)

    def start(self, job: int, sock: socket.socket) -> Child:
        try:
            pid = self._template.fork(job, sock)
        except TemplateLost:
            self._template = self._new_template()
            raise
        template = self._template

        def reap() -> int | None:
            try:
                return template.reap(pid)
            except TemplateLost:
                return None  # closing its lifeline ends it

        return Child(pid, [], reap)

    def close(self) -> None:
        self._template.close()


class Spawner:
    def __init__(self, work: list[jobs.Job], method: str) -> None:
        self._jobs, self._method = work, method
        multiprocessing.resource_tracker.ensure_running()  # its start would lift the block on SIGINT
        if method == "forkserver":  # not later from the scheduler's thread, whose block it would pass on
            multiprocessing.forkserver.ensure_running()
        self._saved: list[jobs.Saved | None] = []
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            for saved in map(jobs.save, work):
                self._saved.append(saved)
                if saved:
                    forks.private(saved.file)
            on_error.pop_all()

    def start(self, job: int, sock: socket.socket) -> Child:
        saved = self._saved[job]
        context: Any = multiprocessing.get_context(self._method)
        arguments = (sock, None, saved.segments) if saved else (sock, jobs.Inherited(self._jobs[job]), [])
        process = context.Process(target=_spawned, args=arguments, name="torchdata_ext worker", daemon=True)
        # A fork server would pass the block on to the user's own processes.
        with _interrupts_blocked() if self._method == "spawn" else contextlib.nullcontext():
            process.start()

        def reap() -> int | None:
            if process.is_alive():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            process.join()
            code = process.exitcode
            with contextlib.suppress(ValueError):  # another thread's multiprocessing call has collected it
                process.close()
            return code

        return Child(process.pid, [saved.file] if saved else [], reap)

    def close(self) -> None:
        while self._saved:
            if saved := self._saved.pop():
                saved.file.close()


def _spawned(sock: socket.socket, job: bytes | None, shared_memory: object) -> None:
    """The job finds ``shared_memory`` by name: being among the arguments has brought it here."""
    worker.main(sock, job)


def launcher(work: list[jobs.Job], method: str | None) -> Forker | Spawner:
    method = (
        method
        or multiprocessing.get_start_method(allow_none=True)
        or multiprocessing.get_all_start_methods()[0]
    )
    return Forker(work) if method == "fork" else Spawner(work, method)
