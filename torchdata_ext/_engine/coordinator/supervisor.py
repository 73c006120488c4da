"""Keeps a crew at work through one epoch: enlists workers, and replaces the dead and the bloated."""

from __future__ import annotations

import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.coordinator.shared_epoch import LOOK_AT_NOTICES, Run
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.processes import exit_report
from torchdata_ext._engine.processes.handle import Link
from torchdata_ext._engine.processes.pool import WorkerPool
from torchdata_ext._engine.scheduling.scheduler import Scheduler
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.plan import Plan
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.channel import close_all

_START_UP_S = 120.0  # added to ``timeout`` while a worker starts
_STACK_DUMP_S = 2.0
_STALL_S = 4.0  # without any progress, after a worker has died


def retire(link: Link, event: str, deferred: DeferredWarnings) -> bool:
    """Have a worker that has grown replaced, unless that would lose state. Say whether it will be."""
    link.retiring = not link.stateful
    if link.stateful:
        deferred.warn_once(
            "kept",
            f"{event}, but it is not replaced, because it holds state from earlier epochs that a new worker "
            "would lack. Look for a leak. With between_epochs='restart', each epoch has new workers.",
        )
    return link.retiring


def retire_if_over(link: Link, run: Run, workers: int, deferred: DeferredWarnings) -> None:
    growth, limit = link.growth.latest - link.growth.at_start, run.growth_limit
    if limit is not None and growth > limit:
        run.counters.grown = max(run.counters.grown, growth)
        event = (
            f"{exit_report.who(link, workers)} grew by {format_size(growth)}, past the "
            f"worker_memory_limit of {format_size(limit)}"
        )
        if retire(link, event, deferred):
            deferred.warn_once(
                "limit",
                f"{event}. Such workers are replaced, and no batch changes. "
                "Look for a leak in the graph, or raise worker_memory_limit.",
            )


class Supervisor:
    def __init__(
        self,
        crew: WorkerPool,
        scheduler: Scheduler,
        run: Run,
        serial: int,
        plan: Plan,
        settings: Settings,
        deferred: DeferredWarnings,
    ) -> None:
        self._crew, self._scheduler, self._run, self._serial = crew, scheduler, run, serial
        self._plan, self._settings, self._deferred = plan, settings, deferred
        self._deaths = 0
        self._under_way = False
        self._last_ready = 0.0
        self._replayed = 0
        self._progress: tuple[object, float] = None, 0.0  # a mark of it, and when to look again

    def enlist(self) -> None:
        """Bring workers into the epoch: all together at its start, so that a broken one always shows."""
        links = self._crew.links
        if self._scheduler.done:
            return
        for link in links:
            if link.retiring and link.alive and not link.tasks:
                self._crew.dismiss([link])
                self._run.counters.restarts += 1
        self._crew.fill(self._under_way)
        self._under_way = self._under_way or all(link.ready for link in links)
        for link in links if self._under_way else ():
            if link.ready and link.alive and not link.begun:
                self._begin(link)

    def _begin(self, link: Link) -> None:
        scheduler = self._scheduler
        link.begun, skip = True, scheduler.begin(link)
        if skip is None:
            return
        if link.lacks_state and (obstacle := scheduler.cannot_replace(link)):
            event = f"Worker {link.slot} died or was stopped since the last epoch began."
            scheduler.fail(None, WorkerError(f"{event} {obstacle}"))
            return
        if self._plan.fetching is not None:
            link.stateful = True  # every batch moves its generators
        elif link.lacks_state and not skip:  # otherwise the replay shows whether that state mattered
            self._deferred.warn_once(
                "replay",
                f"{exit_report.who(link, self._plan.workers)} replaces one that held state from earlier "
                "epochs, such as a counter or a shuffled list, so items may be lost or repeated. Derive that "
                "state from the epoch given to set_epoch(), or save it with a state_dict() of its own.",
            )
        link.lacks_state = False
        link.send(m.Begin(self._serial, self._run.epoch, skip, scheduler.replay(link)))

    def hear(self, link: Link, dead: bool) -> None:
        inbox = link.channel.inbox
        while inbox:
            message, files = inbox.popleft()
            if isinstance(message, m.Ready):
                link.started(message.memory)
                self._last_ready = time.monotonic()
            elif isinstance(message, m.Notice):
                self._deferred.warn_once(*message)
            elif isinstance(message, m.Broken):
                self._scheduler.fail(None, message.failure.rebuild())
            else:
                if isinstance(message, m.Reply):
                    self._note_reply(link, message)
                self._scheduler.on_message(link, message, files)
            close_all(files)
        if dead:
            self._bury(link)

    def _note_reply(self, link: Link, reply: m.Reply) -> None:
        self._run.counters.messages += 1
        link.growth.note(reply.memory)
        link.stateful |= reply.stateful
        if self._run.stopped:  # torch's workers are finishing, and each batch has the whole timeout
            self._last_ready = time.monotonic()
        if reply.usage is not None:
            self._run.counters.parts[link.pid] = reply.usage
        if self._plan.interchangeable and link.slot < self._plan.workers:
            retire_if_over(link, self._run, self._plan.workers, self._deferred)

    def _doing(self, link: Link) -> str:
        position = link.status.cells[status.POSITION]
        if position != status.NOWHERE:
            return self._scheduler.doing(link, position)
        return "waiting for work" if link.ready else "starting"

    def _bury(self, link: Link) -> None:
        scheduler, code = self._scheduler, self._crew.stop(link)
        if scheduler.done:
            return
        position = link.status.cells[status.POSITION]
        event = (
            f"{exit_report.who(link, self._plan.workers)} {exit_report.how(code)} while {self._doing(link)}."
        )
        self._deaths += 1
        scheduler.on_lost(link)
        if not link.ready and code is not None and code > 0:
            verdict = "It cannot start."
        elif obstacle := scheduler.cannot_replace(link):
            verdict = obstacle
        elif position != status.NOWHERE and scheduler.killed_before(link, position):
            verdict = "The same item has now killed two workers."
        elif self._deaths > self._settings.max_restarts:
            verdict = (
                f"That is death {self._deaths} of this epoch, and max_restarts={self._settings.max_restarts}."
            )
        else:
            self._run.counters.restarts += 1
            self._deferred.warn(
                f"{event} It is replaced and its work is done again. {exit_report.last_reading(link)}"
            )
            return
        error = WorkerError(
            f"{event} {verdict} {exit_report.last_reading(link)} {exit_report.advice(link, code)}"
        )
        if position == status.NOWHERE:
            scheduler.fail(None, error)
        else:
            scheduler.give_up(link, position, error)

    def deadline(self) -> float | None:
        """When the consumer will have waited too long."""
        since, timeout = self._run.waiting_since, self._settings.timeout
        if since is None or timeout is None or not self._scheduler.starved:
            return None
        starting = not all(link.ready for link in self._crew.living)
        return max(since, self._last_ready) + timeout + _START_UP_S * starting

    def time_out(self) -> None:
        living, awaited = self._crew.living, self._scheduler.awaited()
        replayed = self._scheduler.replayed + sum(link.status.cells[status.REPLAYED] for link in living)
        if replayed != self._replayed:  # a replay may take long, as long as it moves
            self._replayed, self._last_ready = replayed, time.monotonic()
            return
        busy = [link for link in living if not link.ready or link.busy]
        stuck = [link for link in living if link in awaited] or busy
        lines = [
            f"No batch came within timeout={self._settings.timeout:g} s. Fix the item, or raise timeout.",
            *self._stacks(stuck, "was"),
        ]
        for link in stuck:
            self._crew.stop(link)
        self._scheduler.fail(None, WorkerError("\n".join(lines)))

    def _stacks(self, links: list[Link], verb: str) -> list[str]:
        doing = [self._doing(link) for link in links]
        asked = [link for link in links if link.status.cells[status.PHASE] != status.STARTING]
        for link in asked:
            link.send_signal(status.DUMP_SIGNAL)
        deadline = time.monotonic() + _STACK_DUMP_S
        for link in asked:
            link.status.await_stack(deadline)
        return [
            f"{exit_report.who(link, self._plan.workers)} {verb} {task}. {exit_report.stack(link)}"
            for link, task in zip(links, doing, strict=True)
        ]

    def watch_for_lost_locks(self, now: float) -> float | None:
        """Warn if nothing moves after a worker's death. Return when to call this again at the latest."""
        if not self._crew.may_have_lost_a_lock or self._scheduler.done:
            return None
        before, due = self._progress
        if now < due:
            return due
        busy = [link for link in self._crew.living if link.busy]
        places = [
            (link.pid, link.status.cells[status.POSITION], link.status.cells[status.REPLAYED])
            for link in busy
        ]
        mark = self._run.counters.messages, places
        if mark == before and busy and self._scheduler.starved:
            self._crew.may_have_lost_a_lock = False
            event = (
                f"No worker has moved for {_STALL_S:g} s, after one died or was killed. If that one held a "
                "lock or wrote to a queue that the workers share, they may wait for ever. Pass timeout to "
                "make that an error, or max_restarts=0 to end the epoch at a worker's death."
            )
            self._deferred.warn("\n".join([event, *self._stacks(busy[:2], "is")]))
            self._run.ready.put(LOOK_AT_NOTICES)
        self._progress = mark, now + _STALL_S
        return self._progress[1]
