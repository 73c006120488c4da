"""The worker processes of one loader: start them, wait on all at once, and stop them."""

import contextlib
import functools
import select
import time
from collections.abc import Callable

from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.plan_interface import Job, PlanInterface
from torchdata_ext._engine.processes.fork_server import ForkServerLost, Role
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.processes.launcher import ForkLauncher, make_launcher
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._system import forks, resources, shm

STOP_GRACE_S = 5.0  # for a worker to finish its sample and run its finalizers, as under torch
_FORK_SERVER_TRIES = 5
_MOST_DIRECT = 8
_ADVICE = "The system has probably run out of memory: lower num_workers or memory_budget."
_NO_SERVER = "the process that forks them has died"
_DESCRIPTORS_EACH = 16  # a worker takes three, and the buffers and the program need the rest
_LONGEST_WAIT_S = 86_400.0  # poll takes a 32-bit count of milliseconds

RunFork = Callable[[Callable[[], None]], bool]  # calls a function that forks, and says whether it did


class WorkerPool:
    """A plan's workers, and its head process if it has one. The scheduler's thread owns it."""

    def __init__(
        self, plan: PlanInterface, method: str | None, for_one_epoch: bool, first: int | None
    ) -> None:
        """``first`` is the count to start with, if it may change later. Nothing starts before ``start``."""
        self.wanted = first or plan.workers  # the slots to keep filled
        self._is_resized = first is not None
        self.workers: list[WorkerHandle] = []  # by slot; a replacement takes its predecessor's
        self.head: WorkerHandle | None = None
        self.may_have_lost_a_lock = False  # a worker has died or been killed
        self.slowest_s = 0.0  # that a batch, or a worker's start, has taken
        self._plan, self._as_torch = plan, plan.policy.as_torch
        jobs: dict[Role, Job] = {Role.WORKER: plan.worker_job()}
        if (head_job := plan.head_job()) is not None:
            jobs[Role.HEAD] = head_job
        jobs = {role: job._replace(loader=plan.loader) for role, job in jobs.items()}
        self._has_head = head_job is not None
        # Workers that come from a server share more pages, which matters more if they are many or stay long.
        self._is_direct = for_one_epoch and (self._as_torch or self.wanted <= _MOST_DIRECT)
        self._launcher = make_launcher(jobs, method, (self.wanted + len(jobs) - 1) * self._is_direct)
        self._lock_file = forks.private(shm.create(0))  # for ``worker_lock``

    def start(self, was_brief: bool) -> None:
        """``was_brief`` says that the last epoch was too short to be worth a fork server in reserve."""
        self._launcher.open()
        if self._is_direct and isinstance(self._launcher, ForkLauncher):
            self.fill(False, lambda fork: False)
            has_spares = self._plan.interchangeable and self._plan.workers > 1
            can_go_on = has_spares and not (self._has_head or self._is_resized)
            if not (self._as_torch or (was_brief and can_go_on)):  # 5 MiB would put the peak above torch's
                self._launcher.start_server()

    @property
    def all(self) -> list[WorkerHandle]:
        return self.workers if self.head is None else [*self.workers, self.head]

    @property
    def living(self) -> list[WorkerHandle]:
        return [worker for worker in self.all if worker.alive]

    @property
    def has_large_replies(self) -> bool:
        """Whether a worker would wait on its full socket if its replies went unread for a moment."""
        return any(worker.channel.is_busy for worker in self.living)

    @property
    def can_begin_alone(self) -> bool:
        """Whether the workers could begin an epoch without the consumer's thread."""
        return not self._launcher.needs_server

    def fill(self, mid_epoch: bool, run_fork: RunFork) -> None:
        """Start each process that is missing or dead. They start up side by side."""
        failures = 0
        while (vacancy := self._vacancy()) is not None:
            if isinstance(self._launcher, ForkLauncher) and self._launcher.needs_server:
                if mid_epoch and not self._launcher.may_start_server and self._can_do_without_more():
                    return
                if (failures := failures + 1) >= _FORK_SERVER_TRIES:
                    event = f"The process that forks the workers died {failures} times in a row."
                    raise WorkerError(f"{event} {_ADVICE}")
                if not (mid_epoch or self._as_torch) and self._launcher.outdated():
                    self.dismiss(self.living)
                if not run_fork(functools.partial(self._renew, self._launcher, mid_epoch)):
                    return
                continue
            role, slot = vacancy
            with contextlib.suppress(ForkServerLost):
                new = self._start(role, slot)
                if role is Role.HEAD:
                    self.head = new
                else:
                    self.workers[slot : slot + 1] = [new]

    def _start(self, role: Role, slot: int) -> WorkerHandle:
        reports_costs = self._is_resized and role is Role.WORKER
        workers = self._plan.workers if self._plan.interchangeable else self.wanted  # shards are dealt by it
        return WorkerHandle(self._launcher, self._lock_file, role, slot, workers, reports_costs)

    @property
    def can_add_later(self) -> bool:
        """Whether a worker that starts later gets the same data as the first ones."""
        return not self._launcher.pickles_at_each_start

    def add(self) -> str | None:
        """Start one more worker, or say why that cannot be done. The epoch can go on without it."""
        if self._launcher.needs_server:
            return _NO_SERVER
        if (self.wanted + 1) * _DESCRIPTORS_EACH > resources.descriptor_limit():
            return "more would need a higher `ulimit -n`"
        try:
            self.workers.append(self._start(Role.WORKER, self.wanted))
        except ForkServerLost:
            return _NO_SERVER
        except OSError as error:
            return f"the system refused to start another ({error})"
        self.wanted += 1
        return None

    def forget_the_gone(self) -> None:
        while len(self.workers) > self.wanted and not self.workers[-1].alive:
            self.workers.pop()

    def _vacancy(self) -> tuple[Role, int] | None:
        """The role and slot of a process to start."""
        for worker in self.workers[: self.wanted]:
            if not worker.alive:
                return Role.WORKER, worker.slot
        if len(self.workers) < self.wanted:
            return Role.WORKER, len(self.workers)
        lacks_head = self._has_head and not (self.head and self.head.alive)
        return (Role.HEAD, 0) if lacks_head else None

    def _can_do_without_more(self) -> bool:
        has_worker = any(worker.alive for worker in self.workers)
        return self._plan.interchangeable and has_worker and (self.head is None or self.head.alive)

    def _renew(self, launcher: ForkLauncher, mid_epoch: bool) -> None:
        """Replace a dead fork server. All workers of one epoch must have the same dataset."""
        if (mid_epoch or self._as_torch) and launcher.outdated():
            launcher.may_start_server = False
            if self._can_do_without_more():
                return
            raise WorkerError(
                "A worker died, and there is no process left to fork it from. The dataset has changed "
                f"since the workers started, so a new one cannot take its place. {_ADVICE}"
            )
        launcher.renew()

    def note_wait(self, seconds: float) -> None:
        """The consumer's wait shows the time of a batch that a worker has made before it was asked for it."""
        self.slowest_s = max(self.slowest_s, seconds)

    def forget(self, buffer: int) -> None:
        for worker in self.all:
            worker.forget(buffer)

    def wait(self, waker: Waker, seconds: float | None) -> list[tuple[WorkerHandle, bool]]:
        """Send what is queued, then sleep until a worker has news. Return those, and which are dead."""
        poller, owners = select.poll(), {}
        poller.register(waker, select.POLLIN)
        for worker in self.living:
            channel = worker.channel
            channel.flush()
            owners[channel.socket.fileno()] = worker
            poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.backlog else 0))
            if worker.sentinel is not None:
                owners[worker.sentinel] = worker
                poller.register(worker.sentinel, select.POLLIN)
        news: dict[WorkerHandle, bool] = {}
        for fd, _ in poller.poll(None if seconds is None else 1000 * min(max(0.0, seconds), _LONGEST_WAIT_S)):
            if fd not in owners:
                waker.clear()
                continue
            worker = owners[fd]
            exited = fd == worker.sentinel
            while not worker.channel.ended and worker.channel.read() and exited:
                pass  # read all that it sent before it died
            news[worker] = news.get(worker, False) or exited or worker.channel.ended
        return list(news.items())

    def dismiss(self, workers: list[WorkerHandle]) -> None:
        """Let workers finish their sample and exit by themselves, and kill those that take too long."""
        waited_for = [worker for worker in workers if worker.ask_to_exit()]
        deadline = time.monotonic() + STOP_GRACE_S
        for worker in waited_for:
            worker.await_exit(deadline - time.monotonic())
        for worker in workers:
            self.stop(worker)

    def dismiss_head(self) -> None:
        self.dismiss([worker for worker in self.living if worker is self.head])

    def stop(self, worker: WorkerHandle) -> int | None:
        """End a worker at once, and return its exit code."""
        code = worker.stop()
        self.may_have_lost_a_lock |= code != 0
        return code

    def prepare_to_close(self) -> None:
        self._launcher.prepare_to_close()

    def close(self) -> None:
        try:
            self.dismiss(self.living)
        finally:
            self._lock_file.close()
            self._launcher.close()
