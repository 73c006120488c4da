"""What both plans share: admission under the budget, and delivery in order.

A scheduler serves one epoch. It reads no clock and no socket: it is told of replies, deaths and batches
taken, and answers by sending tasks to links. Tests drive it through any order of those events.

A unit (one batch) is *open* from admission until it is published, and *published* until the consumer takes
it. It is charged to the budget throughout. Units are dispatched in order, and the next one that the
consumer needs (the *urgent* one) is never refused, so a full budget cannot deadlock.
"""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.scheduling.budget import Budget, PrefetchDepth, SizeEstimate
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport import payloads
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES, Buffer, Claim
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import Delivery
from torchdata_ext._transport.payloads import BufferRange, Payload
from torchdata_ext._transport.pool import Pool

DEEPEST_QUEUE = 16  # tasks for one worker


class Link(Protocol):
    slot: int
    tasks: deque[Any]
    lacks_state: bool

    @property
    def available(self) -> bool: ...

    def send(self, message: object) -> None: ...

    def attach(self, buffer: Buffer) -> None: ...

    def recall(self, positions: range) -> bool: ...


@dataclasses.dataclass
class Context:
    """What outlives an epoch."""

    links: Sequence[Link]  # by slot: the workers, then the head process if there is one
    workers: int
    pool: Pool
    window: PrefetchDepth
    warn_once: Callable[[str, str], None]
    in_order: bool = True
    survives_errors: bool = False
    head_began_with: int | None = None  # in this epoch
    output: SizeEstimate = dataclasses.field(default_factory=SizeEstimate)  # a finished batch's extent


@dataclasses.dataclass(eq=False)
class Unit:
    index: int
    outcome: Delivery | FailedBatch | Exception | m.Exhausted | None = None
    claims: dict[int, Claim] = dataclasses.field(default_factory=dict)
    charge: int = 0
    running: int = 0
    digest: int = 0


class Scheduler:
    def __init__(self, context: Context, budget: Budget, publish: Callable[[Any], None]) -> None:
        self.context, self.budget = context, budget
        self.done = False  # the end of the epoch, or an error, has been published
        self.failed = False  # it was an error
        self.wake_at = 0.0  # when ``advance`` wants to be called without an event, if ever
        self._publish = publish
        self._open: deque[Any] = deque()
        self._undispatched: list[Any] = []  # by index
        self._published: deque[int] = deque()  # their charges
        self._failed_at: int | None = None
        self._kills: Counter[Any] = Counter()
        self._now = 0.0
        self.refused = 0  # units that had to wait for the budget
        self._last_refused = -1

    # ---- what a plan defines

    def begin(self, link: Link) -> int | None:
        """A worker joins the epoch. Return how many results it must skip, or None if it is not needed."""
        raise NotImplementedError

    def replay(self, link: Link) -> m.Replay:
        """What the results that a worker skips must agree with."""
        raise NotImplementedError

    def cannot_replace(self, link: Link) -> str | None:
        """Why a new worker could not take this one's place, if so."""
        return None

    def on_message(self, link: Link, message: m.Reply | m.Need, files: Files) -> None:
        raise NotImplementedError

    def on_lost(self, link: Link) -> None:
        """The worker is dead: its tasks must be done again."""
        raise NotImplementedError

    def doing(self, link: Link, position: int) -> str:
        """Words for what a worker was on, given the position in its status page."""
        raise NotImplementedError

    def give_up(self, link: Link, position: int, error: Exception) -> None:
        """Fail where the batch that a lost worker was on would come."""
        raise NotImplementedError

    def _dispatch(self) -> None:
        raise NotImplementedError

    def _exhausted(self) -> bool:
        """Whether no further unit will be opened."""
        raise NotImplementedError

    # ---- events

    @property
    def batches(self) -> int:
        return len(self._open) + len(self._published)

    @property
    def slack_s(self) -> float:
        """For how long news can wait without any worker running out of tasks."""
        return 0.0

    @property
    def replayed(self) -> int:
        """Items that were made again only to be passed over, and that no worker counts."""
        return 0

    @property
    def starved(self) -> bool:
        """Whether the consumer would have to wait."""
        return not self._published and not self.done

    @property
    def nbytes(self) -> int:
        return self.budget.charged * self.budget.copies + self.context.pool.free_bytes

    def advance(self, now: float) -> None:
        self._now, self.wake_at = now, 0.0
        self.context.pool.collect(now)
        self._deliver()
        while not self.done:
            self._dispatch()
            if not self._deliver():
                break
        self.context.pool.trim(self.budget.free)

    def on_taken(self, now: float, waited_s: float) -> None:
        self.budget.charged -= self._published.popleft()
        self.context.window.note_taken(now, waited_s, len(self._published))

    def killed_before(self, link: Link, position: int) -> bool:
        """Count a death at ``position``, and say whether the same item has killed a worker already."""
        key = self._kill_key(link, position)
        self._kills[key] += 1
        return self._kills[key] > 1

    def _kill_key(self, link: Link, position: int) -> Any:
        return link.slot, position

    def awaited(self) -> list[Link]:
        """The workers that the consumer is waiting for."""
        first = self._open[0] if self._open else None
        links = self.context.links
        owing = [link for link in links[: self.context.workers] if any(t.unit is first for t in link.tasks)]
        return [*owing, *(link for link in links[self.context.workers :] if link.tasks)]

    def fail(self, unit: Unit | None, error: Exception) -> None:
        """End the epoch with ``error`` where ``unit`` would come; without a unit, after what is published."""
        if unit is None and not self.done:
            self.done = self.failed = True
            self._publish(error)
        elif unit is not None:
            unit.outcome = error
            self._failed_at = unit.index if self._failed_at is None else min(self._failed_at, unit.index)

    # ---- for the plans

    def _deliver(self) -> bool:
        moved = False
        while not self.done and self._open and self._open[0].outcome is not None:
            unit, moved = self._open[0], True
            if isinstance(unit.outcome, Exception):
                self.fail(None, unit.outcome)  # it stays open: tasks may still be writing to its buffers
                break
            self._close(unit)
        if not (self.context.in_order or self.done):
            for unit in [unit for unit in self._open if isinstance(unit.outcome, (Delivery, FailedBatch))]:
                self._close(unit)
        if not self.done and not self._open and self._exhausted():
            self.done = True
            self._publish(m.Exhausted())
        return moved

    def _close(self, unit: Unit) -> None:
        self._open.remove(unit)
        if isinstance(unit.outcome, (Delivery, FailedBatch)):
            self._published.append(unit.charge)
            self._publish(unit.outcome)
        else:
            self.budget.charged -= unit.charge
        # A batch that failed keeps its buffers for as long as a task that may write to them refers to it.
        unit.outcome, unit.claims = m.Exhausted(), unit.claims if unit.running else {}

    def _next_unit(self, open_one: Callable[[], Any]) -> Any:
        """The first unit that needs a task, opening one if the window has room."""
        while self._undispatched and self._undispatched[0].outcome is not None:
            del self._undispatched[0]
        if self._undispatched:
            unit = self._undispatched[0]
            return unit if self._failed_at is None or unit.index <= self._failed_at else None
        if self._failed_at is not None or self._exhausted():
            return None
        if self.batches >= self.context.window.size:
            self.context.window.note_full()
            return None
        unit = open_one()
        if unit is not None:
            self._open.append(unit)
            self._undispatched.append(unit)
        return unit

    def _requeue(self, unit: Unit) -> None:
        if unit not in self._undispatched:
            bisect.insort(self._undispatched, unit, key=lambda other: other.index)

    def _urgent(self, unit: Unit) -> bool:
        return not self._published and unit is self._open[0]

    def _admit(self, unit: Unit, buffers: list[int], other_bytes: int) -> bool:
        """Whether ``unit`` may take buffers of these sizes, and that many bytes besides."""
        pool = self.context.pool
        fits = sum(map(pool.price, buffers)) + other_bytes <= self.budget.free
        if not self._urgent(unit) and (not fits or (buffers and pool.crowded)):
            if not fits and unit.index > self._last_refused:
                self.refused, self._last_refused = self.refused + 1, unit.index
            return False
        expected = max(map(pool.expected_by, buffers), default=0.0)
        if expected > self._now:
            self.wake_at = expected
        return expected <= self._now

    def _allowance(self, unit: Unit, expected: int) -> int | None:
        """What a task may produce: what it was charged for, and its share of the bytes that are free."""
        if self._urgent(unit):
            return None
        return expected + max(0, self.budget.free) // (self.context.workers * DEEPEST_QUEUE)

    def _charge(self, unit: Unit, nbytes: int) -> None:
        unit.charge += nbytes
        self.budget.charged += nbytes

    def _hold(self, unit: Unit, claim: Claim) -> Buffer:
        unit.claims[claim.buffer.number] = claim
        self._charge(unit, claim.buffer.size)
        return claim.buffer

    def _room(self, unit: Unit, size: int) -> BufferRange | None:
        """A buffer for a result of about this size. A small one travels in the message."""
        if size < COPY_BELOW_BYTES:
            return None
        buffer = self._hold(unit, self.context.pool.take(size))
        return BufferRange(buffer.number, 0, buffer.size)

    def _send(self, link: Link, unit: Unit, task: m.Task, record: Any, buffers: Sequence[int]) -> None:
        for number in buffers:
            if number >= 0:
                link.attach(unit.claims[number].buffer)
        link.send(task)
        link.tasks.append(record)
        unit.running += 1

    def _receive(self, unit: Unit, payload: Payload, files: Files) -> Payload:
        self._charge(unit, len(payload.stream))
        if payload.buffer != payloads.NEW_BUFFER:
            return payload
        return payload._replace(buffer=self._hold(unit, self.context.pool.adopt(files.pop())).number)

    def _complete(self, unit: Unit, content: Any, rows: Any = None, row_bytes: int = 0) -> None:
        """Keep, and charge for, only what the finished batch needs."""
        found = [content] if isinstance(content, Payload) else [piece.payload for piece in content]
        needed = {payload.buffer for payload in found} | ({rows.buffer} if rows else set())
        unit.claims = {number: claim for number, claim in unit.claims.items() if number in needed}
        held = sum(claim.buffer.size for claim in unit.claims.values()) + sum(len(p.stream) for p in found)
        self._charge(unit, held - unit.charge)
        nbytes = row_bytes + sum(payload.nbytes for payload in found)
        unit.outcome = Delivery(content, rows, unit.claims, nbytes, unit.index, unit.digest)
        self.context.window.note_batch(held)
        if isinstance(content, Payload):
            self.context.output.observe(content.extent)
        if nbytes * self.budget.copies > self.budget.limit:
            self.context.warn_once(
                "oversize",
                f"One batch takes {format_size(nbytes * self.budget.copies)}, more than the whole "
                f"memory_budget of {format_size(self.budget.limit)}, so batches load one at a time. "
                "Raise memory_budget or lower the batch size.",
            )


def buffer_sizes(*sizes: int) -> list[int]:
    """Those of the expected sizes for which ``_room`` takes a buffer."""
    return [size for size in sizes if size >= COPY_BELOW_BYTES]
