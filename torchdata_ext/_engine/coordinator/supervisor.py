"""Keeps the workers at work through one epoch, and replaces those that die or grow too much."""

import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.coordinator.resizer import Observer
from torchdata_ext._engine.coordinator.shared_epoch import SharedEpoch
from torchdata_ext._engine.coordinator.stuck_watch import StuckWatch
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.processes import exit_report
from torchdata_ext._engine.processes.fork_server import Role
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.processes.pool import RunFork, WorkerPool
from torchdata_ext._engine.scheduling.interfaces import TaskSource
from torchdata_ext._engine.scheduling.remote_order import RemoteOrder
from torchdata_ext._engine.scheduling.scheduler import Scheduler
from torchdata_ext._engine.settings import Settings
from torchdata_ext._report import trace
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._state.cursor import CannotResume, replay_differs
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.channel import close_all

_START_UP_S = 120.0  # added to ``timeout`` while a worker starts
_STACK_DUMP_S = 2.0
_STALL_S = 10.0  # without any progress, after a worker has died
_STALL_BATCHES = 10  # or as long as so many of the slowest so far
_LOST = "A worker has died or was killed, and a new one cannot take its place."
AFRESH = "Whatever your code keeps that its latest batch does not show starts afresh."


def growth_past_limit(worker: WorkerHandle, shared: SharedEpoch) -> str | None:
    """Words for that, if the worker has."""
    growth, limit = worker.growth.latest - worker.growth.at_start, shared.growth_limit_bytes
    if limit is None or growth <= limit:
        return None
    shared.start.counters.grown = max(shared.start.counters.grown, growth)
    return (
        f"{worker.name} grew by {format_size(growth)}, past the worker_memory_limit of {format_size(limit)}"
    )


def retire_for_limit(worker: WorkerHandle, event: str, deferred: DeferredWarnings) -> None:
    worker.retiring = True
    text = f"{event}. Such workers are replaced. Look for a leak in the graph, or raise worker_memory_limit."
    deferred.warn_once("limit", text)


def note_ended(worker: WorkerHandle, ended: m.Ended, shared: SharedEpoch) -> None:
    worker.begun, shared.start.counters.parts[worker.pid] = False, ended.usage
    if ended.error is not None and shared.release_error is None:
        shared.release_error = ended.error.rebuild()


class Supervisor:
    """Stands between the workers and the scheduler for one epoch. The scheduler's thread owns it."""

    def __init__(
        self,
        pool: WorkerPool,
        scheduler: Scheduler,
        head_order: RemoteOrder | None,
        shared: SharedEpoch,
        settings: Settings,
        deferred: DeferredWarnings,
        observer: Observer | None,
    ) -> None:
        self._pool, self._scheduler, self._shared, self._observer = pool, scheduler, shared, observer
        self._plan, self._settings, self._deferred = scheduler.context.plan, settings, deferred
        self._head_order, self._counters = head_order, shared.start.counters
        self._deaths = self._replayed = 0
        self._deadly: set[tuple[Role, int, int]] = set()  # where processes have died
        self._mid_epoch = False  # ``iter()`` has returned, so the caller may have changed the dataset
        # Torch's workers do not wait for each other, and the start of one may depend on the others' batches.
        self._under_way = not self._plan.policy.seeds_globals
        self._stuck = StuckWatch(self._counters)
        self._timeout_from = 0.0  # the timeout counts from no earlier than this
        self._progress: tuple[object, float] = None, 0.0  # a mark of it, and when to look again
        self._moved_at, self._made_at = 0.0, self._counters.started

    def _source(self, worker: WorkerHandle) -> TaskSource:
        return (self._head_order if worker.role is Role.HEAD else None) or self._scheduler

    def bring_workers_in(self, run_fork: RunFork) -> None:
        """Start and begin workers. At an epoch's start they wait for each other, so a broken one shows."""
        if self._scheduler.done:
            return
        for worker in self._pool.all:
            if worker.retiring and worker.alive and not (worker.unanswered or worker.leaving):
                self._pool.dismiss([worker])
                self._counters.restarts += 1
        self._pool.fill(self._mid_epoch, run_fork)
        self._mid_epoch = True
        self._under_way = self._under_way or all(worker.ready for worker in self._pool.living)
        for worker in self._pool.all if self._under_way else ():
            if worker.ready and worker.alive and not (worker.begun or worker.leaving):
                self._begin(worker)

    def _begin(self, worker: WorkerHandle) -> None:
        worker.begun, start = True, self._source(worker).join(worker)
        if start is not None:
            worker.send(
                m.Begin(
                    self._scheduler.context.serial,
                    self._shared.start.epoch,
                    start,
                    self._counters.clues.is_looked_at,
                )
            )

    def hear(self, worker: WorkerHandle, dead: bool) -> None:
        """Take a worker's messages, and then its death if it has died."""
        inbox = worker.channel.inbox
        while inbox and worker.alive:
            message, files = inbox.popleft()
            if isinstance(message, m.Reply):
                self._note_reply(worker, message)
                self._source(worker).on_reply(worker, message, files)
                if self._observer is not None and message.cost is not None:
                    self._observer.note_cost(message, message.cost)
                worker.has_answered = True
                self._have_checked(worker)
            elif isinstance(message, m.Diverged):
                self._on_diverged(worker, message.problem)
            elif isinstance(message, m.Ended):
                note_ended(worker, message, self._shared)
            elif isinstance(message, m.NeedItems):
                self._scheduler.on_need(worker)
            elif isinstance(message, m.Ready):
                worker.started(message.memory)
                self._timeout_from = time.monotonic()
                self._pool.slowest_s = max(self._pool.slowest_s, self._timeout_from - worker.started_at)
            elif isinstance(message, m.Caution):
                self._deferred.warn_once(*message)
            elif isinstance(message, m.StartFailed):
                self._scheduler.fail(None, message.error.rebuild())
            close_all(files)
        if dead and worker.alive:
            self._on_death(worker)

    def _let_go(self, worker: WorkerHandle) -> None:
        self._pool.dismiss([worker])
        self._source(worker).on_lost(worker)

    def _have_checked(self, worker: WorkerHandle) -> None:
        log = self._source(worker).log_of(worker)
        if log is not None and log.wants_repeat and not log.has_ended:
            self._let_go(worker)
        elif log is not None and log.cannot_be_checked:
            self._counters.clues.note_loss()
            self._scheduler.fail(None, WorkerError(f"{_LOST} {replay_differs('The stream')}"))

    def _on_diverged(self, worker: WorkerHandle, problem: str) -> None:
        source = self._source(worker)
        log = source.log_of(worker)
        self._let_go(worker)
        if log is not None and not log.try_from_origin():
            error = WorkerError(f"{_LOST} {problem}") if log.follows_a_loss(worker) else CannotResume(problem)
            self._counters.clues.note_loss()
            source.give_up(worker, status.NOWHERE, error)

    def _note_reply(self, worker: WorkerHandle, reply: m.Reply) -> None:
        self._counters.messages += 1
        worker.unanswered -= 1
        worker.growth.note(reply.memory, has_loaded=type(reply.result) not in (m.Exhausted, m.Declined))
        self._pool.slowest_s = max(self._pool.slowest_s, reply.busy_s)
        if self._shared.stopped:  # torch's workers are finishing, and each batch has the whole timeout
            self._timeout_from = time.monotonic()
        if reply.usage is not None:
            self._counters.parts[worker.pid] = reply.usage
            self._counters.growing[worker.slot] = worker.growth.lately(reply.memory)
        if trace.recording is not None:
            row = trace.HEAD if worker.role is Role.HEAD else trace.FIRST_WORKER + worker.slot
            joined, epoch = max(worker.started_at, self._made_at), self._counters.epoch
            trace.recording.note_task(
                self._plan.loader, epoch, row, joined, reply.idle_s, reply.busy_s, reply.at
            )
        is_in_pool = self._plan.interchangeable and worker.role is Role.WORKER and not worker.leaving
        if is_in_pool and (event := growth_past_limit(worker, self._shared)):
            retire_for_limit(worker, event, self._deferred)

    def _doing(self, worker: WorkerHandle) -> str:
        if (position := worker.status.position) != status.NOWHERE:
            return self._source(worker).doing(position)
        return "waiting for work" if worker.ready else "starting"

    def _on_death(self, worker: WorkerHandle) -> None:
        scheduler, code = self._scheduler, self._pool.stop(worker)
        if scheduler.done or (worker.leaving and not worker.unanswered):
            return
        position, most = worker.status.position, self._settings.max_restarts
        # A pooled position means the same item in every worker; a replica's is within its own shard.
        place = worker.role, 0 if self._plan.interchangeable else worker.slot, position
        when, stack, clues = f"while {self._doing(worker)}", exit_report.stack(worker), self._counters.clues
        event = f"{worker.name} {exit_report.how(code)} {when}."
        self._deaths += 1
        self._source(worker).on_lost(worker)
        if not worker.ready and code is not None and code > 0:
            verdict = "It cannot start."
        elif position != status.NOWHERE and place in self._deadly and not self._plan.overlaps_samples:
            verdict = "The same item has now killed two workers."
        elif self._deaths > most:
            verdict = f"That is death {self._deaths} of this epoch, and max_restarts={most}."
        else:
            clues.deaths += (exit_report.death(worker, code, when, stack, is_fatal=False),)
            self._deadly.add(place)
            self._counters.restarts += 1
            reading = exit_report.last_reading(worker)
            afresh = f" {AFRESH}" if self._source(worker).log_of(worker) else ""
            self._deferred.warn(f"{event} It is replaced and its work is done again.{afresh} {reading}")
            return
        clues.deaths += (exit_report.death(worker, code, when, stack, is_fatal=True),)
        details = exit_report.last_reading(worker), exit_report.advice(worker, code, stack)
        error = WorkerError(" ".join([event, verdict, *details]))
        if position == status.NOWHERE:
            scheduler.fail(None, error)
        else:
            self._source(worker).give_up(worker, position, error)

    def deadline(self) -> float | None:
        """When the consumer will have waited too long."""
        since, timeout = self._shared.waiting_since, self._settings.timeout
        if since is None or timeout is None or not self._scheduler.starved:
            return None
        starting = not all(worker.ready for worker in self._pool.living)
        return max(since, self._timeout_from) + timeout + self._scheduler.held_s + _START_UP_S * starting

    def time_out(self) -> None:
        living, order = self._pool.living, self._head_order
        replayed = (order.passed_over if order else 0) + sum(worker.status.replayed for worker in living)
        if replayed != self._replayed:  # a replay may take long, as long as it moves
            self._replayed, self._timeout_from = replayed, time.monotonic()
            return
        stuck = self._awaited()
        event = f"No batch came within timeout={self._settings.timeout:g} s. Fix the item, or raise timeout."
        lines = [event, *self._stacks(stuck, "was")]
        for worker in stuck:
            self._pool.stop(worker)
        self._scheduler.fail(None, WorkerError("\n".join(lines)))

    def _awaited(self) -> list[WorkerHandle]:
        living = self._pool.living
        busy = [worker for worker in living if not worker.ready or worker.busy]
        return [worker for worker in living if self._source(worker).is_awaited(worker)] or busy

    def watch_for_stuck_items(self, now: float) -> float | None:
        """Return when to call this again at the latest."""
        if not self._scheduler.starved:
            return None
        if now >= self._stuck.due:
            self._stuck.look(now, self._awaited(), self._doing)
        return self._stuck.due

    def _stacks(self, workers: list[WorkerHandle], verb: str) -> list[str]:
        doing = {worker: self._doing(worker) for worker in workers}
        asked = [worker for worker in workers if worker.status.phase != status.STARTING]
        for worker in asked:
            worker.send_signal(status.DUMP_SIGNAL)
        deadline = time.monotonic() + _STACK_DUMP_S
        for worker in asked:
            worker.status.await_stack(deadline)
        return [f"{w.name} {verb} {task}. {exit_report.stack(w)}" for w, task in doing.items()]

    def watch_for_lost_locks(self, now: float) -> float | None:
        """Fail if nothing moves after a worker's death. Return when to call this again at the latest."""
        if not self._pool.may_have_lost_a_lock or self._scheduler.done:
            return None
        before, due = self._progress
        if now < due:
            return due
        busy = [worker for worker in self._pool.living if worker.busy]
        mark = self._counters.messages, [(w.pid, w.status.position, w.status.replayed) for w in busy]
        limit_s = max(_STALL_S, _STALL_BATCHES * self._pool.slowest_s)
        if mark != before or not (busy and self._scheduler.starved):
            self._moved_at = now
        elif now - self._moved_at >= limit_s:
            event = (
                f"No worker has moved for {limit_s:.0f} s, after one died or was killed. It probably held a "
                "lock, or was writing to a queue, that the others wait for. Iterating again needs a new lock "
                "or queue."
            )
            self._counters.clues.note_loss()
            error = WorkerError("\n".join([event, *self._stacks(busy[:2], "was")]))
            for worker in busy:
                self._pool.stop(worker)
            self._scheduler.fail(None, error)
            return now
        self._progress = mark, now + _STALL_S / 10
        return self._progress[1]
