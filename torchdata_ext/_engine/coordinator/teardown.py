"""The end of an epoch: every worker stops and releases, and those that keep growing are replaced."""

import dataclasses
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.coordinator.shared_epoch import Latch, SharedEpoch
from torchdata_ext._engine.coordinator.supervisor import note_ended, retire, retire_if_over
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.processes import exit_report
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.processes.pool import STOP_GRACE_S, WorkerPool
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.plan import Plan, TorchPlan
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.channel import close_all

_REPLACED = "It is replaced."
_RELEASE_S = 120.0  # for ``release()`` hooks, when there is no ``timeout``


@dataclasses.dataclass
class EpochTeardown:
    """Ends each epoch in the workers, and hears them until the next. The scheduler's thread owns it."""

    pool: WorkerPool
    waker: Waker
    plan: Plan
    settings: Settings
    deferred: DeferredWarnings
    closing: Latch

    def hear(self, worker: WorkerHandle, dead: bool) -> m.Ended | None:
        """Take a worker's news. Results that come now belong to an epoch that is over."""
        ended = None
        while worker.channel.inbox:
            message, files = worker.channel.inbox.popleft()
            close_all(files)
            if isinstance(message, m.Ready):
                worker.started(message.memory)
            elif isinstance(message, m.Warn):
                self.deferred.warn_once(*message)
            elif isinstance(message, m.Ended):
                ended, worker.begun = message, False
            elif isinstance(message, m.StartFailed) and not (worker.ready or dead):
                self.pool.dismiss([worker])  # that is no death. Its replacement gives an epoch the error
        if dead:
            code = self.pool.stop(worker)
            if worker.ready and not (self.closing.is_set or worker.leaving):
                self.deferred.warn(f"{worker.name} {exit_report.how(code)} between epochs. {_REPLACED}")
        return ended

    def end_workers(self, shared: SharedEpoch, serial: int) -> None:
        """Have every worker stop and release. Afterwards none writes to a buffer."""
        pool, between = self.pool, self.settings.between_epochs
        for worker in pool.living:
            worker.status.cancelled = serial
            if worker.begun:
                worker.send(m.End(between != "keep" and not shared.is_guess))
        started = time.monotonic()
        check_at = started + STOP_GRACE_S
        while True:
            now = time.monotonic()
            if now >= check_at:
                self._kill_the_slow(now - started)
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
        pool.forget_the_gone()
        for worker in pool.all if between == "restart" else ():
            worker.stateful = False  # the user has asked for new workers, so no state is missed

    def _kill_the_slow(self, waited_s: float) -> None:
        limit_s = STOP_GRACE_S if self.closing.is_set else self.settings.timeout or _RELEASE_S
        # Torch waits for a persistent worker however long it takes, and such a one cannot be replaced.
        spared = isinstance(self.plan, TorchPlan) and self.settings.keeps_workers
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
        growth = worker.growth.end_epoch(ended.memory)
        worker.stateful |= ended.stateful
        if between != "restart":
            retire_if_over(worker, shared, self.deferred)
        if not self.plan.caches:
            counters.grown = max(counters.grown, growth)
        if growth and between in ("release", "prefetch") and not (worker.retiring or self.plan.caches):
            event = f"{worker.name} keeps growing ({format_size(growth)} more)"
            if retire(worker, event, self.deferred):
                self.deferred.warn_once(
                    "growth",
                    f"{event}, so such workers are replaced between epochs. If that is a cache, use "
                    ".cached_map(fn, max_bytes=...), which keeps one copy for all workers, or pass "
                    "between_epochs='keep'.",
                )
