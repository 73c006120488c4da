"""The scheduler of a pooled plan: workers cooperate on the next batches, a slice of samples each.

items --Load--> slices --> the consumer makes views of the rows                 (default collation)
items --Load--> slices --Finish--> payload                                      (anything else)
items --Load, finishing--> payload                                              (a batch that is quick)
"""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, cast

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper, FailedBatch
from torchdata_ext._engine.order import Order
from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext, Worker
from torchdata_ext._engine.scheduling.scheduler import PendingBatch, Scheduler, buffer_sizes
from torchdata_ext._plan.pool.stragglers import StragglerDetector
from torchdata_ext._plan.pool.task_sizer import TaskSizer
from torchdata_ext._samples.tail import describe_position
from torchdata_ext._state.failures import Failures, joined
from torchdata_ext._system import shm
from torchdata_ext._transport import items, payloads, rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer
from torchdata_ext._transport.payloads import BufferRange, Payload

_DEEP_QUEUE = 4  # tasks for each worker, from which their replies need not be read at once


@dataclasses.dataclass(eq=False)
class PooledBatch(PendingBatch):
    """An open batch of a ``PooledScheduler``, with its items and what has become of them."""

    items: list[Any] = dataclasses.field(default_factory=list)
    todo: list[range] = dataclasses.field(default_factory=list)  # the rows that no task has
    slices: list[BatchSlice] = dataclasses.field(default_factory=list)
    rows: RowBuffer | None = None
    staging: BufferRange | None = None  # the unused rest of a buffer for slices
    promised: int = 0  # charged ahead for finishing, so that later batches cannot crowd it out
    redo: bool = False  # start again, whole, once its tasks are back
    failure: tuple[int, ExceptionWrapper] | None = None  # the first, by row
    survived: dict[int, Failures] = dataclasses.field(default_factory=dict)  # by each task's first row


class PendingLoad(NamedTuple):
    """The scheduler's record of a Load, or of one batch of a LoadSeveral, that awaits its reply."""

    batch: PooledBatch
    reserved: int
    revision: int
    span: range
    bundled: bool = False


class PendingFinish(NamedTuple):
    """The scheduler's record of a Finish that awaits its reply."""

    batch: PooledBatch
    reserved: int
    revision: int


class Recalled(NamedTuple):
    """The scheduler's record of a task that it has taken back, until its worker has declined it."""


Pending = PendingLoad | PendingFinish


class PooledScheduler(Scheduler[PooledBatch]):
    """Cuts each batch into tasks, and gives each task to the worker that has the fewest."""

    def __init__(self, context: SchedulerContext, order: Order, sizer: TaskSizer) -> None:
        super().__init__(context, order)
        self._tail, self._sizer = sizer.tail, sizer
        self._tasks: list[deque[Pending | Recalled]] = [deque() for _ in range(context.plan.workers)]
        # Of workers with equally many tasks, the one that was served longest ago will be free first.
        self._turns = [0] * context.plan.workers
        self._revision, self._stragglers = 0, StragglerDetector()

    def set_workers(self, workers: int) -> None:
        self._sizer.set_workers(workers)

    def join(self, worker: Worker) -> m.Places:
        return {}

    @property
    def slack_s(self) -> float:
        queued = min(map(len, self._tasks[: len(self.context.workers)]), default=0)
        return self._sizer.task_s * queued / 3 if queued >= _DEEP_QUEUE else 0.0

    @property
    def _deepest_queue(self) -> int:
        return max(DEEPEST_QUEUE, self._sizer.depth)

    def _exhausted(self) -> bool:
        return self._order_has_ended

    def _open_one(self) -> PooledBatch | None:
        return self._open_from(cast(Order, self._order))

    def _new_batch(self, order: Order) -> PooledBatch:
        return PooledBatch(order.number)

    def _give_items(self, batch: PooledBatch, items: list[Any]) -> None:
        batch.items = items
        self._reset(batch)

    def _tasks_of(self, batch: PooledBatch) -> Iterator[Pending]:
        return (t for queue in self._tasks for t in queue if not isinstance(t, Recalled) and t.batch is batch)

    def _fail_batch(self, batch: PooledBatch, error: Exception) -> None:
        super()._fail_batch(batch, error)
        if isinstance(batch.outcome, FailedBatch):
            # Tasks that still run for its later rows are charged until they are back, and not with the batch.
            batch.charge -= sum(task.reserved for task in self._tasks_of(batch))

    def _reset(self, batch: PooledBatch) -> None:
        """Go back to the batch's items alone."""
        batch.todo, batch.slices, batch.claims = [range(len(batch.items))], [], {}
        batch.rows, batch.staging, batch.promised, batch.survived = None, None, 0, {}
        self._charge(batch, items.size(batch.items) + batch.receipt.nbytes - batch.charge)

    # ---- submitting tasks

    def _dispatch(self) -> None:
        self._recall_from_stragglers()
        while True:
            available = (worker for worker in self.context.workers if worker.available)
            worker = min(available, key=lambda one: (self._queued(one), self._turns[one.slot]), default=None)
            if worker is None or self._queued(worker) >= self._sizer.depth or not self._serve(worker):
                break
            self._turns[worker.slot] = max(self._turns) + 1
        self.wake_at = self.wake_at or self._stragglers.look_again_at
        self._request_entries()

    def _queued(self, worker: Worker) -> int:
        return len(self._tasks[worker.slot])

    def _serve(self, worker: Worker) -> bool:
        """Submit one task to this worker. Say whether to try another."""
        batch = self._next_batch()
        if batch is None or batch.outcome is not None:
            return False
        if not (self._load(batch, worker) if batch.todo else self._finish(batch, worker)):
            return False
        if not batch.todo:
            self._undispatched.remove(batch)
        return True

    def _load(self, batch: PooledBatch, worker: Worker) -> bool:
        sizer, tail, size = self._sizer, self._tail, len(batch.items)
        if sizer.seconds is None and (self._queued(worker) or not (sizer.starts_all or self._urgent(batch))):
            return False  # while sizes are unknown, each worker gets one task
        layout = batch.rows.layout if batch.rows else sizer.layout
        span = batch.todo[0][: sizer.chunk(size, self.context.prefetch.size, loose=layout is None)]
        in_rows = layout is not None and tail.whole_because is None
        needs_no_finish = tail.only_joins and (in_rows or not tail.stacks)
        finish = len(span) == size and not needs_no_finish
        layout = None if finish else layout
        per_sample = (sizer.plain if layout else sizer.loose).value or 0
        held = per_sample * len(span)
        output = self.context.output.value or (per_sample * size if finish else 0)
        # Bytes: ``wanted`` for a buffer, ``reserved`` for the worker's heap, ``promise`` for a later Finish.
        if finish:
            wanted, promise = output, 0
            reserved = held + output if tail.batcher else 0  # without batching, the sample is the result
        else:
            left = sum(map(len, batch.todo))
            fits = held < COPY_BELOW_BYTES or (batch.staging and batch.staging.size >= shm.whole_pages(held))
            wanted = 0 if fits else shm.whole_pages(held) * math.ceil(left / len(span))
            promise = 0 if needs_no_finish or batch.promised else 2 * output
            reserved = held if len(span) > 1 or held < COPY_BELOW_BYTES else 0
        if tail.concurrency and layout:  # a sample that is early waits in the heap for its turn to be written
            reserved += rows.layout(layout).row_bytes * len(span)
        elif tail.concurrency:
            reserved = max(reserved, held)
        if wanted < COPY_BELOW_BYTES:
            reserved += wanted
        if not self._admit_with_rows(batch, layout, wanted, reserved + promise):
            return False
        space = self._space(batch, wanted)
        if not finish:
            batch.staging = space or batch.staging
            space = self._stage(batch, held)
        batch.promised += promise
        self._charge(batch, reserved + promise)
        batch.todo[0] = batch.todo[0][len(span) :]
        if not batch.todo[0]:
            del batch.todo[0]
        target, chunk = batch.rows if layout else None, batch.items[span.start : span.stop]
        allowance = self._allowance(batch, max(held, output) if finish else held)
        fields = batch.index, size, span.start, chunk, target, space, finish, allowance, self._revision
        others = batch.items if tail.replaces_within_batch and len(span) < size else ()
        task = m.Load(self.context.serial, *fields, sizer.indivisible, others)
        self._submit(worker, batch, task, target, space)
        self._tasks[worker.slot].append(PendingLoad(batch, reserved, self._revision, span))
        return True

    def _admit_with_rows(
        self, batch: PooledBatch, layout: bytes | None, wanted: int, other_bytes: int
    ) -> bool:
        """As ``_admit``. With a layout, a batch that is admitted gets its rows if it has none."""
        size = rows.layout(layout).size(len(batch.items)) if layout and not batch.rows else 0
        if not self._admit(batch, buffer_sizes(wanted, size), other_bytes):
            return False
        if layout and not batch.rows:
            number = self._hold(batch, self.context.buffers.take(size)).number if size else payloads.NO_BUFFER
            batch.rows = RowBuffer(layout, number)
        return True

    def _stage(self, batch: PooledBatch, size: int) -> BufferRange | None:
        if batch.staging is None or size < COPY_BELOW_BYTES:
            return None
        (buffer, offset, rest), size = batch.staging, shm.whole_pages(size)
        batch.staging = BufferRange(buffer, offset + size, rest - size)
        return BufferRange(buffer, offset, size)

    def _finish(self, batch: PooledBatch, worker: Worker) -> bool:
        layout = batch.rows.layout if batch.rows else self._sizer.layout
        # Samples that were loaded before their layout was known only need moving into rows.
        only_moves = layout is not None and self._tail.only_joins and not _missing(batch)
        output = 0 if only_moves else self.context.output.value or 0
        if not self._admit_with_rows(batch, layout, output, output - batch.promised):
            return False
        space = self._space(batch, output)
        self._charge(batch, output - batch.promised)
        batch.promised, limits = 0, (self._allowance(batch, output), self._revision)
        task = m.Finish(self.context.serial, batch.index, batch.slices, batch.rows, space, *limits)
        self._submit(worker, batch, task, batch.rows, space, *(part.payload for part in batch.slices))
        self._tasks[worker.slot].append(PendingFinish(batch, output, self._revision))
        return True

    # ---- replies

    def on_reply(self, worker: Worker, reply: m.Reply, files: Files) -> None:
        task, result = self._tasks[worker.slot].popleft(), reply.result
        if isinstance(task, Recalled):
            if not isinstance(result, m.Declined):
                self.fail(None, RuntimeError("A worker ran a task that was taken back. Please report this."))
            return
        batch = self._settle(task)
        self.context.prefetch.note_idle(reply.idle_s)
        # A halt from before the last revision tells of nothing new, and must not free halted workers.
        if isinstance(result, (m.Loaded, m.Finished)) and result.halted and task.revision == self._revision:
            self._revision += 1
        if batch.outcome is not None:
            return
        if isinstance(result, m.Loaded) and isinstance(task, PendingLoad):
            self._on_loaded(task, result, reply.busy_s, files)
        elif isinstance(result, m.Finished):
            content = result.content
            if isinstance(content, Payload):
                self._complete(batch, self._receive(batch, content, files))
            else:
                self._complete(batch, [self._receive_slice(batch, content, files)], batch.rows)
        elif isinstance(result, m.Indivisible):
            self._sizer.indivisible = batch.redo = True
            self._tail.whole_because = self._tail.whole_because or result.reason
        elif isinstance(result, ExceptionWrapper):
            row = task.span.start if isinstance(task, PendingLoad) else 0
            if batch.failure is None or row < batch.failure[0]:
                batch.failure = row, result
        elif isinstance(task, PendingLoad):  # it was declined
            self._put_back(batch, task.span)
        self._review(batch)

    def _on_loaded(self, task: PendingLoad, result: m.Loaded, busy_s: float, files: Files) -> None:
        batch, content, sample_bytes = task.batch, result.content, result.sample_bytes
        self.loaded += (content.length if isinstance(content, BatchSlice) else len(task.span)) / len(
            batch.items
        )
        if result.failures is not None:
            batch.survived[task.span.start] = result.failures
        if content is None:
            self._leave_out(self._with_failures(batch))
        elif isinstance(content, Payload):
            self._sizer.observe(busy_s, len(task.span), sample_bytes, True, result.layout)
            self._complete(batch, self._receive(batch, content, files))
        else:
            self._sizer.observe(busy_s, content.length, sample_bytes, bool(content.loose), result.layout)
            batch.slices.append(self._receive_slice(batch, content, files))
            self._put_back(batch, task.span[content.length :])

    def _with_failures(self, batch: PooledBatch) -> PooledBatch:
        """Put the failures of a finished batch on its receipt, in the order of their rows."""
        if batch.survived:
            found = joined(batch.receipt.failures, *(batch.survived[row] for row in sorted(batch.survived)))
            batch.receipt = batch.receipt._replace(failures=found)
        return batch

    def _complete(
        self, batch: PooledBatch, content: Payload | list[BatchSlice], in_rows: RowBuffer | None = None
    ) -> None:
        super()._complete(self._with_failures(batch), content, in_rows)

    def _settle(self, task: Pending) -> PooledBatch:
        task.batch.running -= 1
        self.budget.charged -= task.reserved
        if not isinstance(task.batch.outcome, FailedBatch):
            task.batch.charge -= task.reserved
        return task.batch

    def _put_back(self, batch: PooledBatch, span: range) -> None:
        """Note that these rows are still to be loaded."""
        if span == range(len(batch.items)):
            self._reset(batch)
        elif span:
            batch.todo = sorted([*batch.todo, span], key=lambda other: other.start)

    def _review(self, batch: PooledBatch) -> None:
        """Decide what an unfinished batch needs next."""
        if batch.outcome is not None:
            return
        if batch.redo:
            self._load_only_before(batch, 0)
            if batch.running:
                return
            batch.redo, batch.failure = False, None
            self._reset(batch)
        if batch.failure is not None:
            row, error = batch.failure
            self._load_only_before(batch, row)  # since only an earlier row could still fail first
            loads = (task for task in self._tasks_of(batch) if isinstance(task, PendingLoad))
            if not batch.todo and not any(task.span.start < row for task in loads):
                self._fail_batch(batch, error.rebuild())
                return
        if batch.todo:
            self._requeue(batch)
        elif not batch.running:
            batch.slices.sort(key=lambda part: part.start)
            missing, unstacked = _missing(batch), self._tail.stacks and any(p.loose for p in batch.slices)
            if missing == len(batch.items):
                self._leave_out(self._with_failures(batch))
            elif self._tail.only_joins and not (missing or unstacked):
                self._complete(batch, batch.slices, batch.rows)
            else:
                self._requeue(batch)

    def _load_only_before(self, batch: PooledBatch, row: int) -> None:
        batch.todo = [span for span in batch.todo if span.start < row]
        if not batch.todo and batch in self._undispatched:
            self._undispatched.remove(batch)

    # ---- tasks whose results will not come

    def _recall_from_stragglers(self) -> None:
        """Take back the tasks that are queued behind a slow sample."""
        if self._tail.concurrency or len(self.context.workers) < 2:
            return
        for worker in self._stragglers.find(self.context.workers, self._tasks, self.now, self._sizer.task_s):
            first, *queued = queue = self._tasks[worker.slot]
            if not isinstance(first, PendingLoad) or any(getattr(task, "bundled", False) for task in queue):
                continue
            start = self._tail.start_of(first.batch.index, len(first.batch.items))
            if worker.recall(range(start + first.span.start, start + first.span.stop)):
                self._tasks[worker.slot] = deque([first, *[Recalled()] * len(queued)])
                self._take_back(queued, begun=False)

    def on_lost(self, worker: Worker) -> None:
        lost, self._tasks[worker.slot] = self._tasks[worker.slot], deque()
        self._take_back(lost, begun=True)

    def _take_back(self, records: Iterable[Pending | Recalled], begun: bool) -> None:
        tasks = [task for task in records if not isinstance(task, Recalled)]
        for task in tasks:
            self._settle(task)
        for task in tasks:
            if task.batch.outcome is None and isinstance(task, PendingLoad):
                self._put_back(task.batch, task.span)
            elif task.batch.outcome is None and begun:
                self._reset(task.batch)  # a batch map may have changed its input in place
        for task in tasks:
            self._review(task.batch)

    def is_awaited(self, worker: Worker) -> bool:
        first = self._open[0] if self._open else None
        return any(not isinstance(t, Recalled) and t.batch is first for t in self._tasks[worker.slot])

    def _batch_at(self, position: int) -> PooledBatch | None:
        index = self._tail.locate(position)[0] if position >= 0 else status.finishing(position)
        return next((batch for batch in self._open if batch.index == index), None)

    def doing(self, position: int) -> str:
        if position < 0:
            return f"finishing batch {status.finishing(position)}"
        batch = self._batch_at(position)
        return describe_position(self._tail, position, batch.items if batch else None)

    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        self.fail(self._batch_at(position), error)


def _missing(batch: PooledBatch) -> int:
    return sum(len(part.missing) for part in batch.slices) if batch.survived else 0
