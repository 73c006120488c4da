"""The worker processes of one loader: start them, wait on all at once, and stop them."""

from __future__ import annotations

import contextlib
import select
import time

from torchdata_ext._engine.errors import CANNOT_REBUILD, WorkerError
from torchdata_ext._engine.job import Job
from torchdata_ext._engine.processes.fork_server import ForkServerLost
from torchdata_ext._engine.processes.handle import Link
from torchdata_ext._engine.processes.launcher import ForkLauncher, launcher
from torchdata_ext._engine.processes.waker import Waker
from torchdata_ext._plan.plan import Plan

STOP_GRACE_S = 5.0  # for a worker to finish its sample and run its finalizers, as under torch
_TEMPLATE_TRIES = 5
_LONGEST_WAIT_S = 86_400.0  # poll takes a 32-bit count of milliseconds


class WorkerPool:
    """``links`` is indexed by slot: the workers, then the head process if there is one."""

    def __init__(self, plan: Plan, method: str | None) -> None:
        part = plan.tail or plan.replica or plan.fetching
        assert part is not None
        jobs = [Job(part, plan.workers)]
        if plan.head is not None and not plan.head_is_cheap:
            groups = (plan.tail.batch_size, plan.tail.drop_last) if plan.tail else (1, False)
            jobs.append(Job(plan.head, plan.workers, groups))
        self.links: list[Link] = []
        self._workers, self._slots = plan.workers, plan.workers + len(jobs) - 1
        self._interchangeable = plan.interchangeable
        self.may_have_lost_a_lock = False  # a worker has died or been killed
        self._as_torch = plan.fetching is not None
        self._launcher = launcher(jobs, method, direct=plan.workers if self._as_torch else 0)
        if self._as_torch and isinstance(
            self._launcher, ForkLauncher
        ):  # from the caller's thread, as torch does
            try:
                self.fill(mid_epoch=False)
            except BaseException:
                self.close()
                raise

    @property
    def living(self) -> list[Link]:
        return [link for link in self.links if link.alive]

    def fill(self, mid_epoch: bool) -> None:
        """Start a process for each slot that has none. They start up side by side."""
        failures = 0
        while (slot := self._empty_slot()) is not None:
            if isinstance(self._launcher, ForkLauncher) and self._launcher.needs_template:
                if mid_epoch and self._can_do_without_more():
                    return
                self._renew(self._launcher, mid_epoch, failures := failures + 1)
                continue
            with contextlib.suppress(ForkServerLost):
                link = Link(slot, int(slot == self._workers), self._launcher)
                link.lacks_state = any(old.stateful or old.lacks_state for old in self.links[slot : slot + 1])
                self.links[slot : slot + 1] = [link]

    def _empty_slot(self) -> int | None:
        slots = range(self._slots)
        return next((slot for slot in slots if slot == len(self.links) or not self.links[slot].alive), None)

    def _can_do_without_more(self) -> bool:
        workers, head = self.links[: self._workers], self.links[self._workers :]
        return (
            self._interchangeable and any(link.alive for link in workers) and all(link.alive for link in head)
        )

    def _renew(self, forker: ForkLauncher, mid_epoch: bool, failures: int) -> None:
        """Replace a dead template. All workers of one epoch must have the same dataset."""
        advice = "The system has probably run out of memory: lower num_workers or memory_budget."
        if failures >= _TEMPLATE_TRIES:
            raise WorkerError(f"The process that forks the workers died {failures} times in a row. {advice}")
        if forker.outdated():
            if self._as_torch:
                raise WorkerError(
                    f"A worker died, and the dataset has changed since it started. {CANNOT_REBUILD}"
                )
            if mid_epoch:
                raise WorkerError(
                    "A worker died, and so did the process that forks the workers. The dataset has changed "
                    f"since they started, so a new worker cannot finish this epoch. {advice}"
                )
            self.dismiss(self.living)
        forker.renew()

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
        """Let workers finish their sample and exit by themselves, and kill those that take too long."""
        waited_for = [link for link in links if link.ask_to_exit()]
        deadline = time.monotonic() + STOP_GRACE_S
        for link in waited_for:
            link.await_exit(deadline - time.monotonic())
        for link in links:
            self.stop(link)

    def stop(self, link: Link) -> int | None:
        """End a worker at once, and return its exit code."""
        code = link.stop()
        self.may_have_lost_a_lock |= code != 0
        return code

    def close(self) -> None:
        try:
            self.dismiss(self.living)
        finally:
            self._launcher.close()
