"""Where a scheduler gets the head's items, a group at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.scheduling.budget import Budget, SizeEstimate
from torchdata_ext._engine.scheduling.scheduler import DEEPEST_QUEUE, Context

Taken = m.Group | m.Exhausted | Exception | None  # None: not yet


class LocalFeed:
    """A cheap head, run on demand in the scheduler's thread."""

    def __init__(self, groups: Iterator[m.Group]) -> None:
        self._groups = groups

    def take(self) -> Taken:
        try:
            return next(self._groups, m.Exhausted())
        except Exception as error:
            return error

    def request(self, ahead: int, starving: bool) -> None:
        """Nothing is made in advance."""


class SamplerFeed:
    """Groups that the consumer's thread makes ahead of need. An empty group stands for no batch."""

    def __init__(self) -> None:
        self.groups: deque[m.Group | m.Exhausted | Exception] = deque()
        self.wake: Callable[[], None] = lambda: None  # call it after adding

    def take(self) -> Taken:
        return self.groups.popleft() if self.groups else None

    def request(self, ahead: int, starving: bool) -> None:
        """The consumer decides how far ahead it is."""


class _Request(NamedTuple):
    number: int
    reserved: int
    unit: None = None


class RemoteFeed:
    """A head in a process of its own. Its groups count against the budget from when they are asked for."""

    def __init__(self, context: Context, budget: Budget, skip: int = 0, digest: int | None = None) -> None:
        self.received, self._digest = skip, digest
        self._context, self._budget = context, budget
        self._size = SizeEstimate()
        self._waiting: deque[m.Group] = deque()
        self._end: m.Exhausted | Exception | None = None

    @property
    def ended(self) -> bool:
        return self._end is not None

    def replay(self) -> m.Replay:
        return m.Replay(self._digest, self._context.head_began_with)

    def take(self) -> Taken:
        if not self._waiting:
            return self._end
        self._budget.charged -= self._waiting[0].nbytes
        return self._waiting.popleft()

    def request(self, ahead: int, starving: bool) -> None:
        """Have up to ``ahead`` groups waiting or on their way; one regardless, if nothing else can move."""
        link, budget = self._context.links[self._context.workers], self._budget
        while link.available and not self.ended and len(link.tasks) < DEEPEST_QUEUE:
            coming, size = len(link.tasks) + len(self._waiting), self._size.value
            urgent = starving and not coming
            if not urgent and (coming >= ahead or size is None or size > budget.free):
                return
            if link.tasks and link.tasks[-1].number != self.received + len(link.tasks) - 1:
                return  # one was handed back; so will the rest be
            budget.charged += size or 0
            allowance = None if urgent else (size or 0) + budget.free // (2 * DEEPEST_QUEUE)
            number = self.received + len(link.tasks)
            link.send(m.Emit(number, None, allowance))
            link.tasks.append(_Request(number, size or 0))

    def on_reply(self, link: Any, reply: m.Reply) -> None:
        self._budget.charged -= link.tasks.popleft().reserved
        if isinstance(reply.result, ExceptionWrapper):
            self._end = self._end or reply.result.rebuild()
        elif isinstance(reply.result, m.Exhausted):
            self._end = reply.result
        else:
            self._size.observe(reply.sample_bytes)
            if isinstance(reply.result, m.Group):
                if not self.received and self._context.head_began_with is None:
                    self._context.head_began_with = reply.result.first
                self._digest = reply.result.digest
                self._waiting.append(reply.result)
                self._budget.charged += reply.result.nbytes
                self.received += 1

    def on_lost(self, link: Any) -> None:
        while link.tasks:
            self._budget.charged -= link.tasks.pop().reserved

    def give_up(self, error: Exception) -> None:
        self._end = error

    def discard(self) -> None:
        while self._waiting:
            self.take()
