"""What every plan's scheduler does: admit batches under the budget, and deliver them in order.

A scheduler serves one epoch. It reads no clock and no socket: it is told of replies, deaths and batches
taken, and answers by submitting tasks to workers. Tests drive it through any order of those events.

A batch is *open* from admission until it is published, and *published* until the consumer takes it. It is
charged to the budget throughout. Batches are dispatched in order, and the next one that the consumer needs
(the *urgent* one) is never refused, so a full budget cannot deadlock.
"""

from __future__ import annotations

import abc
import bisect
import dataclasses
import functools
from collections import deque
from typing import Any, Generic, TypeVar

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import FailedBatch, WorkerError
from torchdata_ext._engine.order import Order
from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE, oversize_warning
from torchdata_ext._engine.scheduling.interfaces import Handed, Outcome, SchedulerContext, TaskSource, Worker
from torchdata_ext._state.cursor import Warn
from torchdata_ext._state.ledger import NO_RECEIPT, Delivered, LeftOut, Receipt
from torchdata_ext._transport import payloads, rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES, Buffer, Claim
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, Delivery, RowBuffer
from torchdata_ext._transport.payloads import BufferRange, Payload


@dataclasses.dataclass(eq=False)
class PendingBatch:
    """A scheduler's record of one open batch. It claims the buffers that the batch's tasks may write."""

    index: int
    outcome: Outcome | None = None
    claims: dict[int, Claim] = dataclasses.field(default_factory=dict)
    charge: int = 0  # bytes
    item_bytes: int = 0  # of its entry
    running: int = 0  # tasks
    receipt: Receipt = NO_RECEIPT


_Batch = TypeVar("_Batch", bound=PendingBatch)


class Scheduler(TaskSource, Generic[_Batch]):
    """The base of each plan's scheduler. The scheduler's thread owns one for each epoch."""

    def __init__(self, context: SchedulerContext, order: Order | None) -> None:
        self.context, self.budget, self._order = context, context.budget, order
        self._order_has_ended = False
        self.draining = False  # the consumer has left, and what is loaded is dropped
        self.loaded = 0.0  # batches, counting parts of one; kept only if workers can come and go
        self.done = False  # the end of the epoch, or an error, has been published
        self.failed = False  # it was an error
        self.wake_at = 0.0  # when ``advance`` wants to be called without an event, if ever
        self.refused = 0  # batches that had to wait for the budget
        self._publish = context.publish
        self._open: deque[_Batch] = deque()
        self._undispatched: list[_Batch] = []  # by index
        self._published: deque[int] = deque()  # their charges
        self._failed_at: int | None = None
        self.now = 0.0  # the event loop sets it before it passes on any event
        self._last_refused = -1

    # ---- what a plan defines

    @abc.abstractmethod
    def _open_one(self) -> _Batch | None: ...

    @abc.abstractmethod
    def _dispatch(self) -> None: ...

    @abc.abstractmethod
    def _exhausted(self) -> bool:
        """Whether no further batch will be opened."""

    @abc.abstractmethod
    def _new_batch(self, order: Order) -> _Batch:
        """For the order's latest entry."""

    @abc.abstractmethod
    def _give_items(self, batch: _Batch, items: list[Any]) -> None: ...

    def set_workers(self, workers: int) -> None:
        """Their count has changed."""

    def on_need(self, worker: Worker) -> None:
        """A replica waits for dispatched items."""

    @property
    def slack_s(self) -> float:
        """For how long replies can go unread without any worker running out of tasks."""
        return 0.0

    @property
    def held_s(self) -> float:
        """For how long the next batch was held back on purpose, which must not cause a timeout."""
        return 0.0

    @property
    def _deepest_queue(self) -> int:
        """The most tasks that one worker may have."""
        return DEEPEST_QUEUE

    # ---- events

    @property
    def batches(self) -> int:
        return len(self._open) + len(self._published)

    @property
    def starved(self) -> bool:
        """Whether the consumer would have to wait."""
        return not self._published and not self.done

    @property
    def nbytes(self) -> int:
        return self.budget.used + self.context.buffers.free_bytes

    def advance(self, now: float) -> None:
        """Publish the batches that are finished, and submit the tasks that the limits allow."""
        self._advance(now)
        while self.draining and self._published:
            self.budget.charged -= self._published.popleft()
            self._advance(now)

    def _advance(self, now: float) -> None:
        self.now, self.wake_at = now, 0.0
        self.context.buffers.collect(now)
        self._deliver()
        while not self.done:
            self._dispatch()
            if not self._deliver():
                break
        self.context.buffers.trim(self.budget.free)

    def on_taken(self, now: float, waited_s: float) -> None:
        self.budget.charged -= self._published.popleft()
        self.context.prefetch.note_taken(now, waited_s, len(self._published))

    def drain(self, delivered: Delivered) -> None:
        """Load and drop all that torch's workers would have been asked for after these batches."""
        self.draining, self._publish = True, functools.partial(_warn_of_error, self.context.warn_once)

    def take_over(self, earlier: Scheduler) -> int:
        """Count the last epoch's published batches as the first of this one's. Return their number."""
        self._published.extend(earlier._published)
        self.budget.charged += sum(earlier._published)
        return len(earlier._published)

    def fail(self, batch: _Batch | None, error: Exception) -> None:
        """End the epoch with ``error`` where ``batch`` would come; without one, after what is published."""
        if batch is None and not self.done:
            self.done = self.failed = True
            self._publish(error)
        elif batch is not None:
            batch.outcome = error
            self._failed_at = batch.index if self._failed_at is None else min(self._failed_at, batch.index)

    def _fail_batch(self, batch: _Batch, error: Exception) -> None:
        """Put an error in a batch's place. It ends the epoch unless the plan survives errors."""
        if self.context.plan.survives_errors:
            batch.outcome = FailedBatch(error, batch.index, batch.receipt)
        else:
            self.fail(batch, error)

    # ---- order

    def _open_from(self, order: Order) -> _Batch | None:
        entry = order.take()
        self._order_has_ended = isinstance(entry, m.Exhausted)
        if entry is None or (isinstance(entry, m.Exhausted) and entry.receipt is None):
            return None
        batch = self._new_batch(order)
        if isinstance(entry, Exception):
            self._fail_batch(batch, entry)
            return batch
        batch.receipt = entry.receipt or NO_RECEIPT
        if isinstance(entry, m.Exhausted):
            self._leave_out(batch)
        else:
            batch.item_bytes = entry.nbytes
            self._give_items(batch, entry.items)
        return batch

    def _request_entries(self) -> None:
        if self._order is not None and self._failed_at is None:
            self._order.request(self.context.prefetch.size - self.batches, starving=not self.batches)

    def _deliver(self) -> bool:
        moved = False
        while not self.done and self._open and self._open[0].outcome is not None:
            batch, moved = self._open[0], True
            if isinstance(batch.outcome, Exception):
                self.fail(None, batch.outcome)  # it stays open: tasks may still be writing to its buffers
                break
            self._close(batch)
        if not (self.context.plan.in_order or self.done):
            for batch in [one for one in self._open if isinstance(one.outcome, Handed)]:
                self._close(batch)
        if not self.done and not self._open and self._exhausted():
            self.done = True
            self._publish(m.Exhausted())
        return moved

    def _close(self, batch: _Batch) -> None:
        self._open.remove(batch)
        if isinstance(batch.outcome, Handed):
            self._published.append(batch.charge)
            self._publish(batch.outcome)
        else:
            self.budget.charged -= batch.charge
        # A batch that failed keeps its buffers for as long as a task that may write to them refers to it.
        batch.outcome, batch.claims = m.Exhausted(), batch.claims if batch.running else {}

    def _next_batch(self) -> _Batch | None:
        """The first batch that needs a task, which is opened now if the prefetch depth allows."""
        while self._undispatched and self._undispatched[0].outcome is not None:
            del self._undispatched[0]
        if self._undispatched:
            first = self._undispatched[0]
            return first if self._failed_at is None or first.index <= self._failed_at else None
        if self._failed_at is not None or self._exhausted():
            return None
        if self.batches >= self.context.prefetch.size:
            self.context.prefetch.note_full()
            return None
        batch = self._open_one()
        if batch is not None:
            self._open.append(batch)
            self._undispatched.append(batch)
        return batch

    def _requeue(self, batch: _Batch) -> None:
        if batch not in self._undispatched:
            bisect.insort(self._undispatched, batch, key=lambda other: other.index)

    # ---- budget and buffers

    def _urgent(self, batch: _Batch) -> bool:
        return not self._published and batch is self._open[0]

    def _admit(self, batch: _Batch, sizes: list[int], other_bytes: int) -> bool:
        """Whether ``batch`` may take buffers of these sizes, and that many bytes besides."""
        buffers = self.context.buffers
        fits = sum(map(buffers.price, sizes)) + other_bytes <= self.budget.free
        if not self._urgent(batch) and (not fits or (sizes and buffers.crowded)):
            if not fits and batch.index > self._last_refused:
                self.refused, self._last_refused = self.refused + 1, batch.index
            return False
        expected = max(map(buffers.expected_by, sizes), default=0.0)
        if expected > self.now:
            self.wake_at = expected
        return expected <= self.now

    def _allowance(self, batch: _Batch, expected: int) -> int | None:
        """What a task may produce: what it was charged for, and its share of the bytes that are free."""
        if self._urgent(batch):
            return None
        return expected + max(0, self.budget.free) // (len(self.context.workers) * self._deepest_queue)

    def _charge(self, batch: _Batch, nbytes: int) -> None:
        batch.charge += nbytes
        self.budget.charged += nbytes

    def _hold(self, batch: _Batch, claim: Claim) -> Buffer:
        batch.claims[claim.buffer.number] = claim
        self._charge(batch, claim.buffer.size)
        return claim.buffer

    def _space(self, batch: _Batch, size: int) -> BufferRange | None:
        """A buffer for a result of about this size. A small one travels in the message."""
        if size < COPY_BELOW_BYTES:
            return None
        buffer = self._hold(batch, self.context.buffers.take(size))
        return BufferRange(buffer.number, 0, buffer.size)

    def _submit(
        self, worker: Worker, batch: _Batch, task: m.Task, *uses: RowBuffer | BufferRange | Payload | None
    ) -> None:
        for used in uses:
            if used is not None and used.buffer != payloads.NO_BUFFER:
                worker.attach(batch.claims[used.buffer].buffer)
        worker.submit(task)
        batch.running += 1

    def _receive(self, batch: _Batch, payload: Payload, files: Files) -> Payload:
        self._charge(batch, len(payload.stream))
        if payload.buffer != payloads.NEW_BUFFER:
            return payload
        return payload._replace(buffer=self._hold(batch, self.context.buffers.adopt(files.pop())).number)

    def _receive_slice(self, batch: _Batch, part: BatchSlice, files: Files) -> BatchSlice:
        return part._replace(payload=self._receive(batch, part.payload, files))

    def _leave_out(self, batch: _Batch) -> None:
        batch.outcome, batch.claims = LeftOut(batch.index, batch.receipt), {}
        self._charge(batch, batch.receipt.nbytes - batch.charge)

    def _complete(
        self, batch: _Batch, content: Payload | list[BatchSlice], in_rows: RowBuffer | None = None
    ) -> None:
        """Keep, and charge for, only what the finished batch needs."""
        found = [content] if isinstance(content, Payload) else [part.payload for part in content]
        needed = {payload.buffer for payload in found} | ({in_rows.buffer} if in_rows else set())
        batch.claims = {number: claim for number, claim in batch.claims.items() if number in needed}
        held = sum(claim.buffer.size for claim in batch.claims.values()) + sum(len(p.stream) for p in found)
        self._charge(batch, held + batch.receipt.nbytes - batch.charge)
        self.context.prefetch.note_batch(max(held, batch.item_bytes))
        nbytes = sum(payload.nbytes for payload in found)
        if isinstance(content, Payload):
            self.context.output.observe(content.extent)
        elif in_rows is not None:
            nbytes += rows.layout(in_rows.layout).row_bytes * sum(part.length for part in content)
        batch.outcome = Delivery(content, in_rows, batch.claims, nbytes, batch.index, batch.receipt)
        if self.budget.cost(nbytes) > self.budget.limit:
            self.context.warn_once("oversize", oversize_warning(self.budget.cost(nbytes), self.budget.limit))


def _warn_of_error(warn_once: Warn, outcome: object) -> None:
    if isinstance(outcome, WorkerError):
        warn_once("drain", f"The batches that were loaded after a break have failed. {outcome}")


def buffer_sizes(result_bytes: int, row_bytes: int = 0) -> list[int]:
    """The sizes of the buffers that a task takes for such a result, and for rows of that size."""
    return [result_bytes] * (result_bytes >= COPY_BELOW_BYTES) + [row_bytes] * bool(row_bytes)
