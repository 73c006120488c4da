"""The worker processes of one loader: start them, wait on all at once, and stop them."""

from __future__ import annotations

import contextlib
import select
import time

from torchdata_ext._engine import status
from torchdata_ext._engine.errors import WorkerError
from torchdata_ext._engine.job import Job
from torchdata_ext._engine.launcher import launcher
from torchdata_ext._engine.link import Link
from torchdata_ext._engine.template import TemplateLost
from torchdata_ext._engine.waker import Waker
from torchdata_ext._plan.plan import Plan

_EXIT_GRACE_S = 1.0
_TEMPLATE_TRIES = 5
_LONGEST_WAIT_S = 86_400.0  # poll takes a 32-bit count of milliseconds


class Crew:
    """``links`` is indexed by slot: the workers, then the head process if there is one."""

    def __init__(self, plan: Plan, method: str | None) -> None:
        part = plan.tail or plan.replica
        assert part is not None
        jobs = [Job(part, plan.workers)]
        if plan.head is not None and not plan.head_is_cheap:
            groups = (plan.tail.batch_size, plan.tail.drop_last) if plan.tail else (1, False)
            jobs.append(Job(plan.head, plan.workers, groups))
        self.links: list[Link] = []
        self._workers, self._slots = plan.workers, plan.workers + len(jobs) - 1
        self._launcher = launcher(jobs, method)

    @property
    def living(self) -> list[Link]:
        return [link for link in self.links if link.alive]

    def fill(self) -> None:
        """Start a process for each slot that has none. They start up side by side."""
        for slot in range(self._slots):
            if slot == len(self.links):
                self.links.append(self._start(slot))
            elif not self.links[slot].alive:
                self.links[slot] = self._start(slot)

    def _start(self, slot: int) -> Link:
        job = int(slot == self._workers)
        for _ in range(_TEMPLATE_TRIES):
            with contextlib.suppress(TemplateLost):  # the launcher then makes another
                return Link(slot, job, self._launcher)
        raise WorkerError(
            f"The process that forks the workers died {_TEMPLATE_TRIES} times in a row. The system has "
            "probably run out of memory: lower num_workers or memory_budget."
        )

    def forget(self, buffer: int) -> None:
        for link in self.links:
            link.forget(buffer)

    def wait(self, waker: Waker, seconds: float | None) -> list[tuple[Link, bool]]:
        """Send what is queued, then sleep until a link has news. Return those, and which are dead."""
        poller, owners = select.poll(), {}
        poller.register(waker, select.POLLIN)
        for link in self.living:
            channel = link.channel
            channel.flush()
            owners[channel.socket.fileno()] = link
            poller.register(channel.socket, select.POLLIN | (select.POLLOUT if channel.backlog else 0))
            if link.sentinel is not None:
                owners[link.sentinel] = link
                poller.register(link.sentinel, select.POLLIN)
        news: dict[Link, bool] = {}
        for fd, _ in poller.poll(None if seconds is None else 1000 * min(max(0.0, seconds), _LONGEST_WAIT_S)):
            if fd not in owners:
                waker.clear()
                continue
            link = owners[fd]
            exited = fd == link.sentinel
            while not link.channel.ended and link.channel.read() and exited:
                pass  # all that it sent before it died
            news[link] = news.get(link, False) or exited or link.channel.ended
        return list(news.items())

    def dismiss(self, links: list[Link]) -> None:
        """Let idle workers exit by themselves, which flushes their output; kill the rest."""
        idle = [link for link in links if link.idle]
        for link in idle:
            link.status.cells[status.CANCELLED] = 1 << 62
            link.ask_to_exit()
        deadline = time.monotonic() + _EXIT_GRACE_S
        for link in idle:
            link.await_exit(deadline - time.monotonic())
        for link in links:
            link.stop()

    def close(self) -> None:
        try:
            self.dismiss(self.living)
        finally:
            self._launcher.close()
