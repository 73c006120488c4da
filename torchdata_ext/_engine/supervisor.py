"""Keeps a crew at work through one epoch: enlists workers, and replaces the dead and the bloated."""

from __future__ import annotations

import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import obituary, status
from torchdata_ext._engine.crew import Crew
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.link import Link
from torchdata_ext._engine.notices import Notices
from torchdata_ext._engine.run import Run
from torchdata_ext._engine.scheduler import Scheduler
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.plan import Plan
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.channel import close_all

_START_UP_S = 120.0  # added to ``timeout`` while a worker starts
_STACK_DUMP_S = 2.0


def retire_if_over(link: Link, run: Run, workers: int, notices: Notices) -> None:
    growth, limit = link.growth.latest - link.growth.at_start, run.growth_limit
    if limit is not None and growth > limit:
        link.retiring, run.tally.grown = True, max(run.tally.grown, growth)
        notices.warn_once(
            "limit",
            f"{obituary.who(link, workers)} grew by {format_size(growth)}, past the worker_memory_limit of "
            f"{format_size(limit)}. Such workers are replaced, and no batch changes. "
            "Look for a leak in the graph, or raise worker_memory_limit.",
        )


class Supervisor:
    def __init__(
        self,
        crew: Crew,
        scheduler: Scheduler,
        run: Run,
        serial: int,
        plan: Plan,
        settings: Settings,
        notices: Notices,
    ) -> None:
        self._crew, self._scheduler, self._run, self._serial = crew, scheduler, run, serial
        self._plan, self._settings, self._notices = plan, settings, notices
        self._deaths = 0
        self._under_way = False
        self._last_ready = 0.0
        self._replayed = 0

    def enlist(self) -> None:
        """Bring workers into the epoch: all together at its start, so that a broken one always shows."""
        links = self._crew.links
        if self._scheduler.done:
            return
        for link in links:
            if link.retiring and link.alive and not link.tasks:
                self._crew.dismiss([link])
                self._run.tally.restarts += 1
        self._crew.fill()
        self._under_way = self._under_way or all(link.ready for link in links)
        for link in links if self._under_way else ():
            if link.ready and not link.begun:
                link.begun, skip = True, self._scheduler.begin(link)
                if skip is not None:
                    first = (
                        self._scheduler.context.head_began_with if link.slot == self._plan.workers else None
                    )
                    link.send(m.Begin(self._serial, self._run.epoch, skip, first))

    def hear(self, link: Link, dead: bool) -> None:
        inbox = link.channel.inbox
        while inbox:
            message, files = inbox.popleft()
            if isinstance(message, m.Ready):
                link.started(message.memory)
                self._last_ready = time.monotonic()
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
        self._run.tally.messages += 1
        link.growth.note(reply.memory)
        if reply.usage is not None:
            self._run.tally.parts[link.pid] = reply.usage
        if self._plan.tail is not None and link.slot < self._plan.workers:
            retire_if_over(link, self._run, self._plan.workers, self._notices)

    def _doing(self, link: Link) -> str:
        position = link.status.cells[status.POSITION]
        if position != status.NOWHERE:
            return self._scheduler.doing(link, position)
        return "waiting for work" if link.ready else "starting"

    def _bury(self, link: Link) -> None:
        scheduler, code = self._scheduler, link.stop()
        if scheduler.done:
            return
        position = link.status.cells[status.POSITION]
        event = f"{obituary.who(link, self._plan.workers)} {obituary.how(code)} while {self._doing(link)}."
        self._deaths += 1
        scheduler.on_lost(link)
        if not link.ready and code is not None and code > 0:
            verdict = "It cannot start."
        elif position != status.NOWHERE and scheduler.killed_before(link, position):
            verdict = "The same item has now killed two workers."
        elif self._deaths > self._settings.max_restarts:
            verdict = (
                f"That is death {self._deaths} of this epoch, and max_restarts={self._settings.max_restarts}."
            )
        else:
            self._run.tally.restarts += 1
            self._notices.warn(
                f"{event} It is replaced and its work is done again. {obituary.last_reading(link)}"
            )
            return
        error = WorkerError(f"{event} {verdict} {obituary.last_reading(link)} {obituary.advice(link, code)}")
        if position == status.NOWHERE:
            scheduler.fail(None, error)
        else:
            scheduler.give_up(link, position, error)

    def deadline(self) -> float | None:
        """When the consumer will have waited too long."""
        since, timeout = self._run.waiting_since, self._settings.timeout
        if since is None or timeout is None or not self._scheduler.starved:
            return None
        starting = not all(link.ready for link in self._crew.links)
        return max(since, self._last_ready) + timeout + _START_UP_S * starting

    def time_out(self) -> None:
        living, awaited = self._crew.living, self._scheduler.awaited()
        replayed = self._scheduler.replayed + sum(link.status.cells[status.REPLAYED] for link in living)
        if replayed != self._replayed:  # a replay may take long, as long as it moves
            self._replayed, self._last_ready = replayed, time.monotonic()
            return
        busy = [link for link in living if not link.ready or link.status.cells[status.PHASE] != status.IDLE]
        stuck = [link for link in living if link in awaited] or busy
        lines = [
            f"No batch came within timeout={self._settings.timeout:g} s. Mend the item, or raise timeout."
        ]
        doing = [self._doing(link) for link in stuck]
        for link in stuck:
            link.dump_stack()
        deadline = time.monotonic() + _STACK_DUMP_S
        for link, task in zip(stuck, doing, strict=True):
            link.await_exit(deadline - time.monotonic())
            link.stop()
            lines.append(f"{obituary.who(link, self._plan.workers)} was {task}. {obituary.stack(link)}")
        self._scheduler.fail(None, WorkerError("\n".join(lines)))
