"""Start and collect worker processes, by each of multiprocessing's start methods."""

import abc
import contextlib
import functools
import io
import multiprocessing
import multiprocessing.resource_tracker
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext._compat import multiprocessing_compat
from torchdata_ext._engine.plan_interface import Job
from torchdata_ext._engine.processes.fork_server import ForkServer, ForkServerLost, Role
from torchdata_ext._engine.worker import job_pickling, loop, worker_signals
from torchdata_ext._objects import user_state
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._system import forks, inherited_pages, open_files, threads
from torchdata_ext._transport import codec

# Under "forkserver", Python 3.14's default, each worker would otherwise import torch for itself.
_PRELOADED = __name__, "torchdata_ext.reading_service"


class Child(NamedTuple):
    """A process that a launcher has started, for its ``WorkerHandle`` to keep."""

    pid: int
    files: list[io.FileIO]  # for its Setup message
    reap: Callable[[], int | None]  # kills it unless it is dead; returns its exit code if that is known


class Launcher(abc.ABC):
    """Starts the processes of one plan."""

    needs_server = False  # no process can be started before the consumer's thread has forked a server
    pickles_at_each_start = False  # so a later worker would get the user's objects as they are by then

    def __init__(self) -> None:
        self._processes: set[Any] = set()  # from before they start until they are collected

    @abc.abstractmethod
    def open(self) -> None:
        """Get ready to start them. ``close`` works however far this has come."""

    @abc.abstractmethod
    def start(self, role: Role, sock: socket.socket) -> Child: ...

    def prepare_to_close(self) -> None:  # noqa: B027
        """Say that the workers are about to exit."""

    def _start(
        self, method: str, target: Callable[..., None], arguments: tuple[object, ...], files: list[io.FileIO]
    ) -> Child:
        context: Any = multiprocessing.get_context(method)
        process = context.Process(target=target, args=arguments, name="torchdata_ext worker", daemon=True)
        self._processes.add(process)
        multiprocessing_compat.start(process)
        return Child(process.pid, files, functools.partial(_reap, self._processes, process))

    def close(self) -> None:
        """Also end any process that an interrupt has kept from getting a handle."""
        for process in list(self._processes):
            _reap(self._processes, process)


def _reap(processes: set[Any], process: Any) -> int | None:
    processes.discard(process)
    return multiprocessing_compat.kill_and_collect(process)


class ForkLauncher(Launcher):
    """Forks workers from a fork server.

    The first ``direct`` workers are forked from this process, as torch's are, which is quicker. A server for
    their replacements is then started right after them, or only when it is needed.
    """

    def __init__(self, jobs: dict[Role, Job], direct: int) -> None:
        super().__init__()
        self._jobs, self._direct = jobs, direct
        self._server: ForkServer | None = None
        self._server_is_used = False
        self.may_start_server = True  # in mid-epoch, and although the workers that are left would do

    def open(self) -> None:
        self._look_at_objects()
        if not self._direct:
            self.start_server()

    def _scan(self) -> UserObjectScan:
        roots = (root for job in self._jobs.values() for root in job.part.roots())
        return UserObjectScan(roots, nearby=True, sampled=True)

    def _look_at_objects(self) -> None:
        scan = self._scan()
        codec.share_classes((id(cls), cls) for cls in scan.classes)
        self._fingerprint = user_state.fingerprint(scan)
        self._handlers = worker_signals.timer_handlers()
        threads.find_native_pools()

    def renew(self) -> None:
        """Start a fork server that has the user's objects as they are now."""
        self._look_at_objects()
        self.start_server()

    def start_server(self) -> None:
        self.may_start_server = False
        if self._server is not None:  # an interrupt may have left it half started
            self._server.close()
        self._server = ForkServer(self._jobs, self._handlers)
        with worker_signals.Blocked():
            self._server.start()

    def prepare_to_close(self) -> None:
        """Let a server that has no workers exit while they do."""
        if self._server is not None and not self._server_is_used:
            self._server.kill()

    @property
    def needs_server(self) -> bool:  # type: ignore[override]
        return not self._direct and (self._server is None or self._server.lost)

    def outdated(self) -> bool:
        """Whether a new fork server would have other data than the first workers got."""
        return user_state.fingerprint(self._scan()) != self._fingerprint

    def start(self, role: Role, sock: socket.socket) -> Child:
        if (server := self._server) is None:
            self._direct -= 1
            inherited_pages.forget_lookups()
            with worker_signals.Blocked():
                return self._start(
                    "fork", _forked, (sock, self._jobs[role], self._handlers, open_files.offsets()), []
                )
        pid, self._server_is_used = server.fork(role, sock), True

        def reap() -> int | None:
            try:
                return server.reap(pid)
            except ForkServerLost:
                return None  # closing its lifeline ends it

        return Child(pid, [], reap)

    def close(self) -> None:
        super().close()
        if self._server is not None:
            self._server.close()


class SpawnLauncher(Launcher):
    """Starts workers under ``"spawn"`` and ``"forkserver"``, from a pickle."""

    def __init__(self, jobs: dict[Role, Job], method: str) -> None:
        super().__init__()
        self._jobs, self._method = jobs, method
        self._saved: dict[Role, job_pickling.PickledJob | None] = {}

    def open(self) -> None:
        multiprocessing.resource_tracker.ensure_running()  # starting it later would lift the block on SIGINT
        if self._method == "forkserver":  # started from the scheduler's thread, it would inherit that block
            multiprocessing_compat.start_fork_server([name for name in _PRELOADED if name in sys.modules])
        for role, job in self._jobs.items():
            saved = self._saved[role] = job_pickling.save(job)
            if saved:
                forks.private(saved.file)
        self.pickles_at_each_start = self._saved[Role.WORKER] is None

    def start(self, role: Role, sock: socket.socket) -> Child:
        saved = self._saved[role]
        job, shared = (None, saved.segments) if saved else (job_pickling.PickledAtStart(self._jobs[role]), [])
        survived = worker_signals.meant_for_the_caller()
        # Not under multiprocessing's fork server, which would pass the block on to the user's own processes.
        with worker_signals.Blocked() if self._method == "spawn" else contextlib.nullcontext():
            return self._start(
                self._method, _spawned, (survived, sock, job, shared), [saved.file] if saved else []
            )

    def close(self) -> None:
        super().close()
        while self._saved:
            if saved := self._saved.popitem()[1]:
                saved.file.close()


def _forked(
    sock: socket.socket, job: Job, handlers: worker_signals.Handlers, offsets: open_files.Offsets
) -> None:
    loop.take_own_files(job, offsets)
    loop.prepare_fork(handlers)
    loop.main(sock, job)


def _spawned(survived: set[int], sock: socket.socket, job: bytes | None, shared_memory: object) -> None:
    """The job finds ``shared_memory`` by name: being among the arguments has brought it here."""
    worker_signals.outlive(survived)
    loop.main(sock, job)


def make_launcher(jobs: dict[Role, Job], method: str | None, direct: int) -> Launcher:
    default = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    method = method or default
    return ForkLauncher(jobs, direct) if method == "fork" else SpawnLauncher(jobs, method)
