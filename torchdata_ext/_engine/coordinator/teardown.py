"""The crew between epochs: every worker stops and releases, and those that keep growing leave."""

from __future__ import annotations

import threading
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.coordinator.shared_epoch import Run
from torchdata_ext._engine.coordinator.supervisor import retire, retire_if_over
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.processes import exit_report
from torchdata_ext._engine.processes.handle import Link
from torchdata_ext._engine.processes.pool import STOP_GRACE_S, WorkerPool
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.plan import Plan
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.channel import close_all

_RELEASE_S = 120.0  # for ``release()`` hooks, when there is no ``timeout``


class EpochTeardown:
    def __init__(
        self,
        crew: WorkerPool,
        waker: Waker,
        plan: Plan,
        settings: Settings,
        deferred: DeferredWarnings,
        closing: threading.Event,
    ) -> None:
        self._crew, self._waker, self._closing = crew, waker, closing
        self._plan, self._settings, self._deferred = plan, settings, deferred

    def _who(self, link: Link) -> str:
        return exit_report.who(link, self._plan.workers)

    def hear(self, link: Link, dead: bool) -> m.Ended | None:
        """Take a worker's news. Results that come now belong to an epoch that is over."""
        ended = None
        while link.channel.inbox:
            message, files = link.channel.inbox.popleft()
            close_all(files)
            if isinstance(message, m.Ready):
                link.started(message.memory)
            elif isinstance(message, m.Notice):
                self._deferred.warn_once(*message)
            elif isinstance(message, m.Ended):
                ended, link.begun = message, False
        if dead:
            code = self._crew.stop(link)
            if link.ready and not self._closing.is_set():
                self._deferred.warn(
                    f"{self._who(link)} {exit_report.how(code)} between epochs. It is replaced."
                )
        return ended

    def wind_down(self, run: Run, serial: int) -> None:
        """Have every worker stop and release. Afterwards none writes to a buffer."""
        crew, between = self._crew, self._settings.between_epochs
        for link in crew.living:
            link.status.cells[status.CANCELLED] = serial
            if link.begun:
                link.send(m.End(between != "keep"))
        started = time.monotonic()
        check_at = started + STOP_GRACE_S
        while True:
            now = time.monotonic()
            if now >= check_at:
                self._hurry(now - started)
                check_at = now + STOP_GRACE_S
            if not any(link.begun for link in crew.links):
                break
            for link, dead in crew.wait(self._waker, check_at - now):
                if (ended := self.hear(link, dead)) is not None and link.alive:
                    self._judge(link, ended, run)
        run.counters.restarts += sum(link.retiring for link in crew.living)
        crew.dismiss([link for link in crew.living if link.retiring or between == "restart"])
        for link in crew.links if between == "restart" else ():
            link.stateful = False  # the user has asked for new workers

    def _hurry(self, waited_s: float) -> None:
        limit_s = STOP_GRACE_S if self._closing.is_set() else self._settings.timeout or _RELEASE_S
        # Torch waits for a persistent worker however long it takes, and such a one cannot be replaced.
        spared = self._plan.fetching is not None and self._settings.keeps_workers
        for link in self._crew.links:
            if link.begun and link.status.cells[status.PHASE] == status.WORKING and not spared:
                self._crew.stop(link)
            elif link.begun and waited_s >= limit_s:
                self._crew.stop(link)
                self._deferred.warn(
                    f"{self._who(link)} did not end its epoch within {limit_s:g} s. It is replaced."
                )

    def _judge(self, link: Link, ended: m.Ended, run: Run) -> None:
        run.counters.parts[link.pid] = ended.usage
        if ended.failure is not None and run.release_error is None:
            run.release_error = ended.failure.rebuild()
        growth, between = link.growth.end_epoch(ended.memory), self._settings.between_epochs
        link.stateful |= ended.stateful
        if between != "restart":
            retire_if_over(link, run, self._plan.workers, self._deferred)
        if not self._plan.caches:
            run.counters.grown = max(run.counters.grown, growth)
        if growth and between == "release" and not (link.retiring or self._plan.caches):
            event = f"{self._who(link)} keeps growing ({format_size(growth)} more)"
            if retire(link, event, self._deferred):
                self._deferred.warn_once(
                    "growth",
                    f"{event}, so such workers are replaced between epochs. If that is a cache, use "
                    ".cached_map(fn, max_bytes=...), which keeps one copy for all workers, or pass "
                    "between_epochs='keep'.",
                )
