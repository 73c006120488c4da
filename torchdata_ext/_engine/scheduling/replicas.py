"""The replicas plan: each worker runs a shard of the graph, and their batches are taken in turn."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper, FailedBatch
from torchdata_ext._engine.scheduling.budget import Budget
from torchdata_ext._engine.scheduling.dispatcher import Dispatcher
from torchdata_ext._engine.scheduling.scheduler import (
    DEEPEST_QUEUE,
    Context,
    Link,
    Scheduler,
    Unit,
    buffer_sizes,
)
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice
from torchdata_ext._transport.payloads import Payload


@dataclasses.dataclass(eq=False)
class Turn(Unit):
    """One batch that one worker owes."""

    slot: int = 0
    number: int = 0  # in that worker's stream
    entry: Any = None  # of the sampler, under mode="torch"


class _Task(NamedTuple):
    unit: Turn


class ReplicaScheduler(Scheduler):
    def __init__(
        self, context: Context, budget: Budget, publish: Callable[[Any], None], dispatcher: Dispatcher | None
    ) -> None:
        super().__init__(context, budget, publish)
        self._dispatcher = dispatcher
        self._rotation = deque(range(context.workers))  # the workers that have more, the next one first
        self._asked = [0] * context.workers
        self._received = [0] * context.workers
        self._digests = [0] * context.workers  # of what has been received
        self._index = 0
        self._lost_for_good: dict[int, Exception] = {}

    def begin(self, link: Link) -> int | None:
        if link.slot == self.context.workers:
            assert self._dispatcher is not None
            return self._dispatcher.begin_head()
        needed = link.slot in self._rotation and link.slot not in self._lost_for_good
        return self._received[link.slot] if needed else None

    def replay(self, link: Link) -> m.Replay:
        if self._dispatcher is not None and link.slot == self.context.workers:
            return self._dispatcher.replay_head()
        return m.Replay(self._digests[link.slot])

    @property
    def replayed(self) -> int:
        return self._dispatcher.passed_over if self._dispatcher else 0

    def _exhausted(self) -> bool:
        return not self._rotation

    def _open_one(self) -> Turn | None:
        slot = self._rotation[0]
        self._rotation.rotate(-1)
        self._index += 1
        self._asked[slot] += 1
        return Turn(self._index - 1, slot=slot, number=self._asked[slot] - 1)

    def _dispatch(self) -> None:
        while (unit := self._next_unit(self._open_one)) is not None and unit.outcome is None:
            if unit.slot in self._lost_for_good:
                self.fail(unit, self._lost_for_good[unit.slot])
                break
            link, size = self.context.links[unit.slot], self.context.output.value
            if (
                not link.available
                or len(link.tasks) >= DEEPEST_QUEUE
                or (size is None and not self._may_start_unsized(unit, link))
            ):
                break
            sizes = buffer_sizes(size or 0)
            inline = 0 if sizes else size or 0
            if not self._admit(unit, sizes, inline):
                break
            room = self._room(unit, size or 0)
            self._charge(unit, inline)
            task = m.Emit(unit.number, room, self._allowance(unit, unit.charge), unit.entry)
            self._send(link, unit, task, _Task(unit), [room.buffer] if room else [])
            self._undispatched.remove(unit)
        if self._dispatcher is not None and (error := self._dispatcher.deal()) is not None:
            self._head_failed(error)

    def _may_start_unsized(self, unit: Turn, link: Link) -> bool:
        """Each worker makes its first batch unasked, so asking for one tells the size of all."""
        return self._urgent(unit)

    def _head_failed(self, error: Exception) -> None:
        """Deliver what can be made of the items before the error: all until a worker that has run dry."""
        assert self._dispatcher is not None
        for unit in self._open:
            if unit.outcome is None and self._dispatcher.is_waiting(unit.slot):
                self.fail(unit, error)
                return

    def on_message(self, link: Link, message: Any, files: Files) -> None:
        if self._dispatcher is not None and (
            isinstance(message, m.Need) or link.slot == self.context.workers
        ):
            self._dispatcher.on_message(link, message)
            return
        unit, result = link.tasks.popleft().unit, message.result
        self.context.window.note_idle(message.idle_s)
        if isinstance(result, (Payload, BatchSlice, m.Skipped)):
            self._received[link.slot] += 1
            unit.digest = self._digests[link.slot] = message.digest
            self._accept(unit, message, files)
        elif isinstance(result, ExceptionWrapper):
            self.fail(unit, result.rebuild())
        elif isinstance(result, m.Exhausted):
            self._drop(link.slot)
        else:
            if message.sample_bytes:
                self.context.output.observe(message.sample_bytes)
            self._hand_back(unit)

    def _accept(self, unit: Turn, reply: m.Reply, files: Files) -> None:
        if isinstance(reply.result, m.Skipped):
            unit.outcome = FailedBatch(reply.result.failure.rebuild(), unit.index, unit.digest)
        else:
            assert isinstance(reply.result, Payload)
            self._complete(unit, self._receive(unit, reply.result, files))

    def _drop(self, slot: int) -> None:
        if slot in self._rotation:
            self._rotation.remove(slot)
        for unit in self._open:
            if unit.slot == slot and unit.outcome is None:
                unit.outcome = m.Exhausted()

    def _hand_back(self, unit: Turn) -> None:
        if unit.outcome is None:
            unit.claims = {}
            self._charge(unit, -unit.charge)
            self._requeue(unit)

    def on_lost(self, link: Link) -> None:
        if self._dispatcher is not None:
            self._dispatcher.on_lost(link)
        while link.tasks:
            self._hand_back(link.tasks.popleft().unit)

    def doing(self, link: Link, position: int) -> str:
        if link.slot == self.context.workers:
            return f"making item {position} for dispatch"
        return f"making batch {position} of its shard"

    def give_up(self, link: Link, position: int, error: Exception) -> None:
        if self._dispatcher is not None and link.slot == self.context.workers:
            self._dispatcher.give_up(error)
        else:
            self._lost_for_good[link.slot] = error
