"""The pooled plan: workers cooperate on the next batches, a chunk of samples each.

items --Load--> pieces --> the consumer makes views of the rows                 (default collation)
items --Load--> pieces --Finish--> payload                                       (anything else)
items --Load, finishing--> payload                                               (a batch that is quick)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper, FailedBatch
from torchdata_ext._engine.scheduling.budget import Budget
from torchdata_ext._engine.scheduling.feeds import LocalFeed, RemoteFeed, SamplerFeed
from torchdata_ext._engine.scheduling.scheduler import (
    DEEPEST_QUEUE,
    Context,
    Link,
    Scheduler,
    Unit,
    buffer_sizes,
)
from torchdata_ext._engine.scheduling.stragglers import StragglerDetector
from torchdata_ext._engine.scheduling.task_sizer import TaskSizer
from torchdata_ext._plan.tail import Tail, describe_item
from torchdata_ext._system import shm
from torchdata_ext._transport import items, payloads, rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer
from torchdata_ext._transport.payloads import BufferRange, Payload

_DEEP_QUEUE = 4


@dataclasses.dataclass(eq=False)
class Batch(Unit):
    items: list[Any] = dataclasses.field(default_factory=list)
    todo: list[range] = dataclasses.field(default_factory=list)
    pieces: list[BatchSlice] = dataclasses.field(default_factory=list)
    rows: RowBuffer | None = None
    staging: BufferRange | None = None  # the unused rest of a buffer for pieces
    promised: int = 0  # charged ahead for finishing, so that later batches cannot crowd it out
    redo: bool = False  # start again, whole, once its tasks are back
    failure: tuple[int, ExceptionWrapper] | None = None  # the first, by row


class Task(NamedTuple):
    unit: Batch
    span: range | None  # None for Finish
    reserved: int
    revision: int
    bundled: bool = False


class _Recalled(NamedTuple):
    """Stands for a task that has been taken back, until its worker has declined it."""

    unit: None = None


class PooledScheduler(Scheduler):
    def __init__(
        self,
        context: Context,
        budget: Budget,
        publish: Callable[[Any], None],
        tail: Tail,
        profile: TaskSizer,
        feed: LocalFeed | RemoteFeed | SamplerFeed,
        first: int = 0,
    ) -> None:
        super().__init__(context, budget, publish)
        self._tail, self._profile, self._feed = tail, profile, feed
        self._index = first
        self._fed_out = False
        self._revision = 0
        self._stragglers = StragglerDetector()

    def begin(self, link: Link) -> int | None:
        if link.slot < self.context.workers:
            return 0
        assert isinstance(self._feed, RemoteFeed)
        return None if self._feed.ended else self._feed.received

    def replay(self, link: Link) -> m.Replay:
        is_head = link.slot == self.context.workers
        return self._feed.replay() if is_head and isinstance(self._feed, RemoteFeed) else m.Replay()

    @property
    def slack_s(self) -> float:
        queued = min(map(_queued, self.context.links[: self.context.workers]))
        return self._profile.task_s * queued / 3 if queued >= _DEEP_QUEUE else 0.0

    def _exhausted(self) -> bool:
        return self._fed_out

    def _open_one(self) -> Batch | None:
        while isinstance(group := self._feed.take(), m.Group) and not group.items:
            self._index += 1
        if group is None:
            return None
        if isinstance(group, m.Exhausted):
            self._fed_out = True
            return None
        unit = Batch(self._index)
        self._index += 1
        if isinstance(group, Exception):
            self._fail_batch(unit, group)
        else:
            self._reset(unit, group.items)
            unit.digest = group.digest
        return unit

    def _fail_batch(self, unit: Batch, error: Exception) -> None:
        if not self.context.survives_errors:
            self.fail(unit, error)
            return
        # Tasks that still run for its later rows are charged until they are back, and not with the batch.
        unit.charge -= sum(t.reserved for link in self.context.links for t in link.tasks if t.unit is unit)
        unit.outcome = FailedBatch(error, unit.index)

    def _reset(self, unit: Batch, group: list[Any]) -> None:
        unit.items, unit.todo, unit.pieces, unit.claims = group, [range(len(group))], [], {}
        unit.rows, unit.staging, unit.promised = None, None, 0
        self._charge(unit, items.size(group) - unit.charge)

    def _dispatch(self) -> None:
        workers = self.context.links[: self.context.workers]
        self._relieve(workers)
        while True:
            link = min((link for link in workers if link.available), key=_queued, default=None)
            if link is None or len(link.tasks) >= self._profile.depth or not self._serve(link):
                break
        self.wake_at = self.wake_at or self._stragglers.look_again_at
        if self._failed_at is None:
            self._feed.request(self.context.window.size - self.batches, starving=not self.batches)

    def _serve(self, link: Link) -> bool:
        """Send one task, to this worker unless batches go in turn. Say whether to try another."""
        unit = self._next_unit(self._open_one)
        if unit is None or unit.outcome is not None:
            return False
        if self._tail.in_turn:
            link = self.context.links[unit.index % self.context.workers]
            if not link.available or len(link.tasks) >= DEEPEST_QUEUE:
                return False
        if not (self._load(unit, link) if unit.todo else self._finish(unit, link)):
            return False
        if not unit.todo:
            self._undispatched.remove(unit)
        return True

    def _relieve(self, workers: Sequence[Link]) -> None:
        """Take back the tasks that are queued behind a slow sample."""
        if self._tail.in_turn or len(workers) < 2:
            return
        for link in self._stragglers.find(workers, self._now, self._profile.task_s):
            first, *queued = link.tasks
            if first.span is None or any(task.bundled for task in link.tasks):
                continue
            start = self._tail.start_of(first.unit.index, len(first.unit.items))
            if link.recall(range(start + first.span.start, start + first.span.stop)):
                link.tasks.clear()
                link.tasks.extend([first, *[_Recalled()] * len(queued)])
                self._take_back(queued, begun=False)

    def _take_back(self, tasks: list[Task], begun: bool) -> None:
        """Have tasks done again whose results will not come."""
        for task in tasks:
            self._settle(task)
        for task in tasks:
            if task.unit.outcome is None and begun and task.span is None:
                self._reset(task.unit, task.unit.items)  # a batch map may have changed its input in place
            elif task.unit.outcome is None:
                self._hand_back(task)
        for task in tasks:
            self._review(task.unit)

    def _load(self, unit: Batch, link: Link) -> bool:
        profile, size = self._profile, len(unit.items)
        if profile.seconds is None and (link.tasks or not self._urgent(unit)):
            return False  # sizes are unknown: one sample for each worker, of one batch
        description = unit.rows.layout if unit.rows else profile.layout
        span = unit.todo[0][: profile.chunk(size, self.context.window.size, loose=description is None)]
        in_rows = description is not None and self._tail.whole_because is None
        assembled = self._tail.only_joins and (in_rows or not self._tail.stacks)
        finish = len(span) == size and not assembled
        description = None if finish else description
        per_sample = (profile.plain if description else profile.loose).value or 0
        held = per_sample * len(span)
        output = self.context.output.value or (per_sample * size if finish else 0)
        row_bytes = rows.layout(description).size(size) if description and not unit.rows else 0
        if finish:
            # In the worker's heap: the samples and what is made of them. A lone item is its own result.
            wanted, promise = output, 0
            reserved = held + output if self._tail.batcher else 0
        else:
            left = sum(map(len, unit.todo))
            fits = held < COPY_BELOW_BYTES or (unit.staging and unit.staging.size >= shm.whole_pages(held))
            wanted = 0 if fits else shm.whole_pages(held) * math.ceil(left / len(span))
            promise = 0 if assembled or unit.promised else 2 * output
            reserved = held if len(span) > 1 or held < COPY_BELOW_BYTES else 0
        if wanted < COPY_BELOW_BYTES:
            reserved += wanted
        if not self._admit(unit, buffer_sizes(wanted) + [row_bytes] * bool(row_bytes), reserved + promise):
            return False
        if description and not unit.rows:
            self._give_rows(unit, description)
        room = self._room(unit, wanted)
        if not finish:
            unit.staging = room or unit.staging
            room = self._stage(unit, held)
        unit.promised += promise
        self._charge(unit, reserved + promise)
        unit.todo[0] = unit.todo[0][len(span) :]
        if not unit.todo[0]:
            del unit.todo[0]
        target = unit.rows if description else None
        chunk = unit.items[span.start : span.stop]
        limits = self._allowance(unit, max(held, output) if finish else held), self._revision
        task = m.Load(unit.index, size, span.start, chunk, target, room, finish, *limits, profile.indivisible)
        record = Task(unit, span, reserved, self._revision)
        self._send(link, unit, task, record, [p.buffer for p in (target, room) if p])
        return True

    def _give_rows(self, unit: Batch, description: bytes) -> None:
        size = rows.layout(description).size(len(unit.items))
        number = self._hold(unit, self.context.pool.take(size)).number if size else payloads.NO_BUFFER
        unit.rows = RowBuffer(description, number)

    def _stage(self, unit: Batch, size: int) -> BufferRange | None:
        if unit.staging is None or size < COPY_BELOW_BYTES:
            return None
        (buffer, offset, rest), size = unit.staging, shm.whole_pages(size)
        unit.staging = BufferRange(buffer, offset + size, rest - size)
        return BufferRange(buffer, offset, size)

    def _finish(self, unit: Batch, link: Link) -> bool:
        description = unit.rows.layout if unit.rows else self._profile.layout
        # The first batch's samples came loose; they only need moving into rows.
        absorbs = description is not None and self._tail.only_joins
        output = 0 if absorbs else self.context.output.value or 0
        row_bytes = rows.layout(description).size(len(unit.items)) if description and not unit.rows else 0
        sizes = buffer_sizes(output) + [row_bytes] * bool(row_bytes)
        if not self._admit(unit, sizes, output - unit.promised):
            return False
        if description and not unit.rows:
            self._give_rows(unit, description)
        room = self._room(unit, output)
        self._charge(unit, output - unit.promised)
        unit.promised = 0
        task = m.Finish(
            unit.index, unit.pieces, unit.rows, room, self._allowance(unit, output), self._revision
        )
        buffers = [p.buffer for p in (unit.rows, room, *(piece.payload for piece in unit.pieces)) if p]
        self._send(link, unit, task, Task(unit, None, output, self._revision), buffers)
        return True

    def on_message(self, link: Link, message: Any, files: Files) -> None:
        if link.slot == self.context.workers:
            assert isinstance(self._feed, RemoteFeed)
            self._feed.on_reply(link, message)
            return
        task, result = link.tasks.popleft(), message.result
        if task.unit is None:
            if result is not None:
                self.fail(
                    None, RuntimeError("A worker ran a task that had been taken back. Please report this.")
                )
            return
        unit, span, *_ = self._settle(task)
        # A halt from before the last revision tells of nothing new, and must not free halted workers.
        self._revision += message.halted and task.revision == self._revision
        self.context.window.note_idle(message.idle_s)
        if unit.outcome is not None:
            return
        if result is None:
            self._hand_back(task)
        elif isinstance(result, m.Indivisible):
            self._profile.indivisible = unit.redo = True
            self._tail.whole_because = self._tail.whole_because or result.reason
        elif isinstance(result, ExceptionWrapper):
            row = span.start if span else 0
            if unit.failure is None or row < unit.failure[0]:
                unit.failure = row, result
        elif isinstance(result, Payload):
            if span:
                self._profile.observe(message, len(span), len(span))
            self._complete(unit, self._receive(unit, result, files))
        else:
            piece = result._replace(payload=self._receive(unit, result.payload, files))
            if span is None:
                self._assemble(unit, [piece])
            else:
                self._profile.observe(message, piece.length, len(piece.loose))
                unit.pieces.append(piece)
                self._hand_back(task._replace(span=span[piece.length :]))
        self._review(unit)

    def _settle(self, task: Task) -> Task:
        task.unit.running -= 1
        self.budget.charged -= task.reserved
        if not isinstance(task.unit.outcome, FailedBatch):
            task.unit.charge -= task.reserved
        return task

    def _hand_back(self, task: Task) -> None:
        unit = task.unit
        if task.span:
            unit.todo = sorted([*unit.todo, task.span], key=lambda span: span.start)
            if task.span == range(len(unit.items)):
                self._reset(unit, unit.items)

    def _review(self, unit: Batch) -> None:
        """Decide what an unfinished batch needs next."""
        if unit.outcome is not None:
            return
        if unit.redo:
            unit.todo = []
            if unit in self._undispatched:
                self._undispatched.remove(unit)
            if unit.running:
                return
            unit.redo, unit.failure = False, None
            self._reset(unit, unit.items)
        if unit.failure is not None:  # only an earlier row could still fail first
            unit.todo = [span for span in unit.todo if span.start < unit.failure[0]]
            if not unit.todo and unit in self._undispatched:
                self._undispatched.remove(unit)
            earlier = (t for link in self.context.links for t in link.tasks if t.unit is unit)
            if not unit.todo and not any(t.span and t.span.start < unit.failure[0] for t in earlier):
                self._fail_batch(unit, unit.failure[1].rebuild())
                return
        if unit.todo:
            self._requeue(unit)
        elif not unit.running:
            unit.pieces.sort(key=lambda piece: piece.start)
            loose = any(piece.loose for piece in unit.pieces)
            if self._tail.only_joins and not (loose and self._tail.stacks):
                self._assemble(unit, unit.pieces)
            else:
                self._requeue(unit)

    def _assemble(self, unit: Batch, pieces: list[BatchSlice]) -> None:
        row_bytes = rows.layout(unit.rows.layout).row_bytes if unit.rows else 0
        self._complete(unit, pieces, unit.rows, row_bytes * len(unit.items))

    def on_lost(self, link: Link) -> None:
        if link.slot == self.context.workers:
            assert isinstance(self._feed, RemoteFeed)
            self._feed.on_lost(link)
            return
        lost = [task for task in link.tasks if task.unit is not None]
        link.tasks.clear()
        self._take_back(lost, begun=True)

    def _unit_at(self, position: int) -> Batch | None:
        index = self._tail.locate(position)[0] if position >= 0 else status.finishing(position)
        return next((unit for unit in self._open if unit.index == index), None)

    def doing(self, link: Link, position: int) -> str:
        if link.slot == self.context.workers:
            return f"making the items of batch {position}"
        if position < 0:
            return f"finishing batch {status.finishing(position)}"
        unit, (index, row) = self._unit_at(position), self._tail.locate(position)
        regular = not self._tail.sizes_vary and position == index * self._tail.stride + row
        where = f"position {position} of the epoch" if regular else f"row {row} of batch {index}"
        if unit is None:
            return f"loading {where}"
        item = items.unbox(unit.items[row])
        more = f" or one of the {self._tail.grain - 1} after it" if self._tail.grain > 1 else ""
        return f"loading item {describe_item(item)} ({where}){more}"

    def give_up(self, link: Link, position: int, error: Exception) -> None:
        if link.slot == self.context.workers:
            assert isinstance(self._feed, RemoteFeed)
            self._feed.give_up(error)
        else:
            self.fail(self._unit_at(position), error)

    def _kill_key(self, link: Link, position: int) -> Any:
        return link.slot == self.context.workers, position


def _queued(link: Link) -> int:
    return len(link.tasks)
