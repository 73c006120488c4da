"""The end of an epoch: every worker stops and releases, and those that keep growing are replaced."""

import dataclasses
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.coordinator.shared_epoch import Latch, SharedEpoch
from torchdata_ext._engine.coordinator.supervisor import (
    AFRESH,
    growth_past_limit,
    note_ended,
    retire_for_limit,
)
from torchdata_ext._engine.plan_interface import PlanInterface
from torchdata_ext._engine.processes import exit_report
from torchdata_ext._engine.processes.fork_server import Role
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.processes.pool import STOP_GRACE_S, WorkerPool
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._engine.scheduling.worker_log import WorkerLog, WorkerLogs
from torchdata_ext._engine.settings import Settings
from torchdata_ext._report.clues import Clues
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.channel import close_all

_REPLACED = "It is replaced."
_KEPT = (
    "but it is not replaced, because a new one would lack whatever its stream keeps from earlier epochs. "
    "Look for a leak, give the stream a state_dict(), or pass between_epochs='restart' for new workers in "
    "each epoch."
)
_RENEWED = (
    "so such workers are replaced between epochs. If that is a cache, use .cached_map(fn, max_bytes=...), "
    "which keeps one copy for all workers, or pass between_epochs='keep'."
)
_RELEASE_S = 120.0  # for ``release()`` hooks and for a lane's last batch, when there is no ``timeout``


@dataclasses.dataclass
class Teardown:
    """Ends each epoch in the workers, and hears them until the next. The scheduler's thread owns it."""

    pool: WorkerPool
    waker: Waker
    plan: PlanInterface
    settings: Settings
    deferred: DeferredWarnings
    closing: Latch
    logs: WorkerLogs | None = None  # of the latest epoch
    clues: Clues | None = None  # likewise

    def _log_of(self, worker: WorkerHandle) -> WorkerLog | None:
        if self.logs is None or worker.role is Role.HEAD:
            return self.logs.head if self.logs else None
        return self.logs.workers[worker.slot] if self.logs.workers else None

    def hear(self, worker: WorkerHandle, dead: bool) -> m.Ended | None:
        """Take a worker's news. Results that come now belong to an epoch that is over."""
        ended = None
        while worker.channel.inbox:
            message, files = worker.channel.inbox.popleft()
            close_all(files)
            if isinstance(message, m.Ready):
                worker.started(message.memory)
            elif isinstance(message, m.Caution):
                self.deferred.warn_once(*message)
            elif isinstance(message, m.Ended):
                ended, worker.begun = message, False
            elif isinstance(message, m.StartFailed) and not (worker.ready or dead):
                self.pool.dismiss([worker])  # that is no death. Its replacement gives an epoch the error
        if dead:
            code = self.pool.stop(worker)
            if worker.ready and not (self.closing.is_set or worker.leaving):
                if self.clues is not None:
                    stack = exit_report.stack(worker)
                    self.clues.deaths += (exit_report.death(worker, code, "between epochs", stack, False),)
                afresh = f" {AFRESH}" if self._log_of(worker) else ""
                self.deferred.warn(
                    f"{worker.name} {exit_report.how(code)} between epochs. {_REPLACED}{afresh}"
                )
        return ended

    def end_workers(self, shared: SharedEpoch, serial: int) -> None:
        """Have every worker stop and release. Afterwards none writes to a buffer."""
        pool, between, self.clues = self.pool, self.settings.between_epochs, shared.start.counters.clues
        for worker in pool.living:
            worker.status.cancelled = serial
            if worker.begun:
                worker.send(m.End(between != "keep" and not shared.is_guess))
        started = time.monotonic()
        check_at = started + STOP_GRACE_S
        while True:
            now = time.monotonic()
            if now >= check_at:
                self._kill_the_slow(now - started, shared.is_aborted or shared.is_last)
                check_at = now + STOP_GRACE_S
            if not any(worker.begun for worker in pool.all):
                break
            for worker, dead in pool.wait(self.waker, check_at - now):
                if (ended := self.hear(worker, dead)) is not None and (worker.alive or worker.leaving):
                    self._on_ended(worker, ended, shared)
        shared.start.counters.restarts += sum(worker.retiring for worker in pool.living)
        pool.dismiss([worker for worker in pool.living if worker.retiring or between == "restart"])
        pool.dismiss(
            [worker for worker in pool.living if worker.leaving or worker in pool.workers[pool.wanted :]]
        )
        # One that was stopped on its way to a place is neither new nor there.
        pool.dismiss([w for w in pool.living if (log := self._log_of(w)) and log.replaying is w])
        pool.forget_the_gone()

    def _kill_the_slow(self, waited_s: float, is_urgent: bool) -> None:
        limit_s = STOP_GRACE_S if self.closing.is_set else self.settings.timeout or _RELEASE_S
        # Torch and stock wait for a worker that stays, and a new one might lack what its lane keeps.
        spared = self.settings.keeps_workers and not (self.plan.interchangeable or is_urgent)
        for worker in self.pool.all:
            if worker.begun and worker.status.phase == status.WORKING and not spared:
                self.pool.stop(worker)
            elif worker.begun and waited_s >= limit_s:
                self.pool.stop(worker)
                self.deferred.warn(f"{worker.name} did not end its epoch within {limit_s:g} s. {_REPLACED}")

    def _on_ended(self, worker: WorkerHandle, ended: m.Ended, shared: SharedEpoch) -> None:
        counters, between = shared.start.counters, self.settings.between_epochs
        note_ended(worker, ended, shared)
        if shared.is_guess or worker.leaving:
            return
        counters.growing[worker.slot] = worker.growth.lately(ended.memory)
        growth = worker.growth.end_epoch(ended.memory)
        if not self.plan.caches:
            counters.grown = max(counters.grown, growth)
        if between == "restart":
            return
        log, too_much = self._log_of(worker), growth_past_limit(worker, shared)
        may_replace = log is None or self.plan.renews_workers
        keeps_growing = growth and between != "keep" and not self.plan.caches and may_replace
        if not ((too_much and (may_replace or self.settings.limits_growth)) or keeps_growing):
            return
        event = too_much or f"{worker.name} keeps growing ({format_size(growth)} more)"
        if log is not None and not log.can_hand_over:
            self.deferred.warn_once("kept", f"{event}, {_KEPT}")
            return
        if log is not None:
            log.hand_over()
        if too_much:
            retire_for_limit(worker, event, self.deferred)
        elif not worker.retiring:
            worker.retiring = True
            self.deferred.warn_once("growth", f"{event}, {_RENEWED}")
