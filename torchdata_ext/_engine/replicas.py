"""The replicas plan: each worker runs a shard of the graph, and their batches are taken in turn."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.budget import Budget
from torchdata_ext._engine.dispatcher import Dispatcher
from torchdata_ext._engine.errors import Failure
from torchdata_ext._engine.scheduler import DEEPEST_QUEUE, Context, Link, Scheduler, Unit, buffer_sizes
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.parcels import Parcel


@dataclasses.dataclass(eq=False)
class _Turn(Unit):
    slot: int = 0
    number: int = 0  # in that worker's stream


class _Task(NamedTuple):
    unit: _Turn


class ReplicaScheduler(Scheduler):
    def __init__(
        self, context: Context, budget: Budget, publish: Callable[[Any], None], dispatcher: Dispatcher | None
    ) -> None:
        super().__init__(context, budget, publish)
        self._dispatcher = dispatcher
        self._rotation = deque(range(context.workers))  # the workers that have more, the next one first
        self._asked = [0] * context.workers
        self._received = [0] * context.workers
        self._index = 0
        self._lost_for_good: dict[int, Exception] = {}

    def begin(self, link: Link) -> int | None:
        if link.slot == self.context.workers:
            assert self._dispatcher is not None
            return self._dispatcher.begin_head()
        needed = link.slot in self._rotation and link.slot not in self._lost_for_good
        return self._received[link.slot] if needed else None

    @property
    def replayed(self) -> int:
        return self._dispatcher.passed_over if self._dispatcher else 0

    def _exhausted(self) -> bool:
        return not self._rotation

    def _open_one(self) -> _Turn:
        slot = self._rotation[0]
        self._rotation.rotate(-1)
        self._index += 1
        self._asked[slot] += 1
        return _Turn(self._index - 1, slot=slot, number=self._asked[slot] - 1)

    def _dispatch(self) -> None:
        while (unit := self._next_unit(self._open_one)) is not None:
            if unit.slot in self._lost_for_good:
                self.fail(unit, self._lost_for_good[unit.slot])
                break
            link, size = self.context.links[unit.slot], self.context.output.value
            if (
                not link.available
                or len(link.tasks) >= DEEPEST_QUEUE
                or (size is None and not self._urgent(unit))
            ):
                break
            sizes = buffer_sizes(size or 0)
            inline = 0 if sizes else size or 0
            if not self._admit(unit, sizes, inline):
                break
            room = self._room(unit, size or 0)
            self._charge(unit, inline)
            task = m.Emit(unit.number, room, self._allowance(unit, unit.charge))
            self._send(link, unit, task, _Task(unit), [room.buffer] if room else [])
            self._undispatched.remove(unit)
        if self._dispatcher is not None and (error := self._dispatcher.deal()) is not None:
            self._head_failed(error)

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
        if isinstance(result, Parcel):
            self._received[link.slot] += 1
            self._complete(unit, self._receive(unit, result, files))
        elif isinstance(result, Failure):
            self.fail(unit, result.rebuild())
        elif isinstance(result, m.Exhausted):
            self._drop(link.slot)
        else:
            self.context.output.observe(message.sample_bytes)
            self._hand_back(unit)

    def _drop(self, slot: int) -> None:
        if slot in self._rotation:
            self._rotation.remove(slot)
        for unit in self._open:
            if unit.slot == slot and unit.outcome is None:
                unit.outcome = m.Exhausted()

    def _hand_back(self, unit: _Turn) -> None:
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
