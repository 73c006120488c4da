"""The scheduler of lanes: each makes whole batches, one after another, and they take turns.

If a head feeds them, its batch n goes to lane n modulo their count. If each reads a stream of its own, the
turn is that of the lane which has given the fewest, and among those that of the first.
"""

import dataclasses
import heapq
import math
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any, cast

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import ExceptionWrapper, FailedBatch
from torchdata_ext._engine.order import Order
from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE
from torchdata_ext._engine.scheduling.interfaces import Handed, SchedulerContext, Worker
from torchdata_ext._engine.scheduling.remote_order import RemoteOrder
from torchdata_ext._engine.scheduling.scheduler import PendingBatch, Scheduler, buffer_sizes
from torchdata_ext._engine.scheduling.worker_log import WorkerLog
from torchdata_ext._plan.lanes.delay import FinishTime
from torchdata_ext._plan.lanes.dispatcher import Dispatcher
from torchdata_ext._plan.lanes.pacer import LanePacer, Pace
from torchdata_ext._samples.tail import Tail, describe_position
from torchdata_ext._state.failures import joined
from torchdata_ext._state.ledger import Delivered, Receipt
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import RowBuffer
from torchdata_ext._transport.items import Sealed

_LEAST_FOR_TRIAL = 4  # samples in a batch


@dataclasses.dataclass(eq=False)
class LaneBatch(PendingBatch):
    """An open batch, which one particular worker owes."""

    slot: int = 0
    shard: int = 0
    number: int = 0  # in that lane
    entry: Sealed | None = None
    sent_at: float = 0.0
    is_on_trial: bool = False  # its worker will pause after the first samples
    room_at: float = 0.0  # when the prefetch depth would have let it start, without pacing
    finished: FinishTime = dataclasses.field(default_factory=FinishTime)


class LaneScheduler(Scheduler[LaneBatch]):
    """Asks each lane in turn for its next batch, as far ahead as the limits allow."""

    def __init__(
        self,
        context: SchedulerContext,
        logs: Sequence[WorkerLog],
        order: Order | None,
        tail: Tail | None,
        looks_ahead: bool,
        pace: Pace,
    ) -> None:
        """Without a tail, an order's items are dispatched to the streams. ``looks_ahead`` is theirs."""
        super().__init__(context, order if tail else None)
        self._dispatcher = Dispatcher(context, cast(RemoteOrder, order)) if order and not tail else None
        plan, self._logs, self._tail, self._looks_ahead = context.plan, logs, tail, looks_ahead
        self._slots = {shard: number % plan.workers for number, shard in enumerate(plan.shards)}
        self._index = 0  # of the streams' next batch
        self._fed = [0] * plan.workers  # how many entries each lane has been given
        # For streams, a heap of those that have more, each after the number of the batch to ask it for.
        places = {shard: logs[slot].place(shard) for shard, slot in self._slots.items()}
        self._turns = sorted((at.results, shard) for shard, at in places.items() if not at.ended)
        self._tasks: list[deque[LaneBatch]] = [deque() for _ in range(plan.workers)]
        self._lost_for_good: dict[int, Exception] = {}
        self._handed = 0  # once the consumer has left, how many of the streams' batches it had
        self._most_ahead = plan.most_ahead if plan.loads_on_by else None
        self._pacer = LanePacer(pace, plan.workers, looks_ahead)
        self._finished: deque[FinishTime] = deque()  # for each published batch

    def join(self, worker: Worker) -> m.Places | None:
        log = self._logs[worker.slot]
        return None if log.has_ended or worker.slot in self._lost_for_good else log.start_for(worker)

    def log_of(self, worker: Worker) -> WorkerLog:
        return self._logs[worker.slot]

    # ---- whose turn it is

    def _exhausted(self) -> bool:
        if self._order is not None or not self.draining:
            return self._order_has_ended or not self._turns
        asked = {shard: self._logs[slot].place(shard).results for shard, slot in self._slots.items()}
        asked.update((shard, number) for number, shard in self._turns)
        return not self._turns or sum(asked.values()) >= self._handed + (self._most_ahead or 0)

    def _open_one(self) -> LaneBatch | None:
        return self._open_from_stream() if self._order is None else self._open_from(self._order)

    def _open_from_stream(self) -> LaneBatch | None:
        if self._most_ahead and self.batches >= self._most_ahead:
            return None
        number, shard = self._turns[0]
        heapq.heapreplace(self._turns, (number + 1, shard))
        self._index += 1
        return LaneBatch(self._index - 1, slot=self._slots[shard], shard=shard, number=number)

    def _new_batch(self, order: Order) -> LaneBatch:
        count = len(self._tasks)
        if order.length is not None and not any(self._fed):
            self._pacer.expected = order.length - order.number
        slot = order.turn % count if self.context.plan.in_order else self._least_busy(order.turn)
        return LaneBatch(order.number, slot=slot, shard=slot, number=self._fed[slot])

    def _give_items(self, batch: LaneBatch, items: list[Any]) -> None:
        batch.entry = Sealed.of(batch.index, items)
        batch.is_on_trial = not batch.number and len(items) >= _LEAST_FOR_TRIAL and self.context.plan.in_order
        self._fed[batch.slot] += 1
        self._charge(batch, batch.entry.nbytes + batch.receipt.nbytes)

    def _least_busy(self, first: int) -> int:
        count, owed = len(self._tasks), Counter(batch.slot for batch in self._open if batch.outcome is None)
        return min((turn % count for turn in range(first, first + count)), key=owed.__getitem__)

    def drain(self, delivered: Delivered) -> None:
        super().drain(delivered)
        self._handed = sum(place.results for place in delivered.places.values())
        if self._order is not None:
            self._order.end_after(delivered.batches + delivered.left_out + (self._most_ahead or 0))

    # ---- pacing

    def _is_held(self, batch: LaneBatch, size: int) -> bool:
        pacer, now, own = self._pacer, self.now, self._tasks[batch.slot]
        if own and own[0].is_on_trial:
            return True
        if not pacer.is_active or self.draining:
            batch.room_at = now
            return False
        ahead = len(self._published) + self._open.index(batch)
        batch.room_at = pacer.delays.room_at(self.context.prefetch.size - 1 - ahead)
        starts = (pacer.started_at(slot, tasks[0].sent_at) for slot, tasks in enumerate(self._tasks) if tasks)
        until = max(
            pacer.spread(batch.index, batch.slot, size, batch.room_at, now),
            pacer.just_in_time(ahead, size, min(starts, default=None), now),
        )
        if now < until < math.inf:
            self.wake_at = until
        return now < until

    @property
    def held_s(self) -> float:
        first = self._open[0] if self._open else None
        if first is None or first not in self._tasks[first.slot]:
            return 0.0
        return self._pacer.held_s(first.slot, first.room_at, first.sent_at)

    def _close(self, batch: LaneBatch) -> None:
        if isinstance(batch.outcome, Handed):
            self._finished.append(batch.finished)
        super()._close(batch)

    def on_taken(self, now: float, waited_s: float) -> None:
        is_own = len(self._finished) >= len(self._published)  # and not the last epoch's
        super().on_taken(now, waited_s)
        if is_own:
            self._pacer.note_taken(self._finished.popleft(), waited_s, now)

    # ---- submitting tasks

    def _dispatch(self) -> None:
        if self._pacer.wants_fresh_pages(self.context.output.value or 0):
            self.context.buffers.trim(0)
        while (batch := self._next_batch()) is not None and (
            batch.outcome is not None or self._ask_for(batch)
        ):
            self._undispatched.remove(batch)
        self._request_entries()
        if self._dispatcher is not None and (error := self._dispatcher.dispatch()) is not None:
            # Deliver what can be made of the items before the error: all until a worker that has run dry.
            for batch in self._open:
                if batch.outcome is None and batch.slot in self._dispatcher.waiting:
                    self.fail(batch, error)
                    return

    @property
    def _deepest_queue(self) -> int:
        plan = self.context.plan
        return max(DEEPEST_QUEUE, plan.batches_for_all_workers // plan.workers + 1)

    def _ask_for(self, batch: LaneBatch) -> bool:
        if batch.slot in self._lost_for_good:
            self.fail(batch, self._lost_for_good[batch.slot])
            return False
        worker, size = self.context.workers[batch.slot], self.context.output.value
        if not worker.available or len(self._tasks[batch.slot]) >= self._deepest_queue:
            return False
        if (size is None and not self._may_start_unsized(batch)) or self._is_held(batch, size or 0):
            return False
        sizes = buffer_sizes(size or 0)
        in_message = 0 if sizes else size or 0
        if not self._admit(batch, sizes, in_message):
            return False
        space = self._space(batch, size or 0)
        self._charge(batch, in_message)
        allowance = self._allowance(batch, space.size if space else in_message)
        batch.is_on_trial = batch.is_on_trial and not batch.sent_at and self._pacer.wants_trial
        batch.sent_at = self.now
        if not batch.is_on_trial:
            self._pacer.note_sent(batch.index, batch.slot, self.now)
        fields = batch.number, space, allowance, batch.shard, batch.entry, batch.is_on_trial
        trims = self._pacer.wants_trim(size or 0)
        self._submit(worker, batch, m.Emit(self.context.serial, *fields, trims), space)
        self._tasks[batch.slot].append(batch)
        return True

    def _may_start_unsized(self, batch: LaneBatch) -> bool:
        """If each worker makes its first batch unasked, asking for one is enough to learn the size."""
        return self._urgent(batch) if self._looks_ahead else not self._tasks[batch.slot]

    def on_need(self, worker: Worker) -> None:
        assert self._dispatcher is not None
        self._dispatcher.waiting.add(worker.slot)

    # ---- replies

    def on_reply(self, worker: Worker, reply: m.Reply, files: Files) -> None:
        batch, result = self._tasks[worker.slot].popleft(), reply.result
        self.context.prefetch.note_idle(reply.idle_s)
        if isinstance(result, (m.Emitted, m.EmittedRows, m.Skipped)):
            self._note(worker, batch, result.receipt)
            self._accept(batch, result, files)
            batch.finished = self._pacer.note_loaded(
                batch.slot, reply.busy_s, batch.room_at, batch.sent_at, self.now
            )
        elif isinstance(result, ExceptionWrapper):
            self.fail(batch, result.rebuild())
        elif isinstance(result, m.Exhausted):
            if result.receipt is not None:
                self._note(worker, batch, result.receipt)
                self._leave_out(batch)
                if self._most_ahead and not batch.number:  # torch passes on one task of an empty stream
                    self._most_ahead -= self.context.plan.loads_on_by - 1
            self._drop(batch.shard)
        elif isinstance(result, m.Declined):
            if result.nbytes:
                self.context.output.observe(result.nbytes)
            if result.load_s:
                self._pacer.note_trial(self._open[0].index, result.load_s, self.now)
            self._put_back(batch)
        self._pacer.note_answered(worker.slot, len(self._tasks[worker.slot]), self.now)

    def _note(self, worker: Worker, batch: LaneBatch, own: Receipt) -> None:
        """If a head feeds the lane, the batch's receipt is the head's, with what the lane adds."""
        self._logs[batch.slot].note(worker, own, batch.entry)
        if batch.entry is not None:
            dataset = (batch.slot, own.snapshot.data) if own.snapshot and own.snapshot.data else None
            failures = joined(batch.receipt.failures, own.failures)
            own = batch.receipt._replace(failures=failures, dataset=dataset, draws=own.draws)
        batch.receipt, batch.entry = own, None

    def _accept(self, batch: LaneBatch, result: m.Emitted | m.EmittedRows | m.Skipped, files: Files) -> None:
        if isinstance(result, m.Emitted):
            self._complete(batch, self._receive(batch, result.payload, files))
        elif isinstance(result, m.EmittedRows):
            part = self._receive_slice(batch, result.content, files)
            self.context.output.observe(result.nbytes)
            self._complete(batch, [part], RowBuffer(result.layout, part.payload.buffer))
        elif result.error is None:
            self._leave_out(batch)
        else:
            batch.outcome = FailedBatch(result.error.rebuild(), batch.index, batch.receipt)

    def _drop(self, shard: int) -> None:
        self._turns = sorted(turn for turn in self._turns if turn[1] != shard)
        for batch in self._open:
            if batch.shard == shard and batch.outcome is None:
                batch.outcome = m.Exhausted()

    def _put_back(self, batch: LaneBatch) -> None:
        if batch.outcome is None:
            batch.claims = {}
            self._charge(
                batch, (batch.entry.nbytes if batch.entry else 0) + batch.receipt.nbytes - batch.charge
            )
            self._requeue(batch)

    def on_lost(self, worker: Worker) -> None:
        if self._dispatcher is not None:
            self._dispatcher.on_lost(worker.slot)
        while self._tasks[worker.slot]:
            self._put_back(self._tasks[worker.slot].popleft())

    def is_awaited(self, worker: Worker) -> bool:
        return bool(self._open) and self._open[0] in self._tasks[worker.slot]

    def doing(self, position: int) -> str:
        plan = self.context.plan
        if self._tail is None and plan.num_shards is None:
            return f"making batch {position} of its shard"
        if self._tail is None:
            return "making batch {} of shard {}".format(*divmod(position, plan.num_shards or 1))
        if position < 0:
            return f"finishing batch {status.finishing(position)}"
        index = self._tail.locate(position)[0]
        entry = next((batch.entry for batch in self._open if batch.index == index), None)
        return describe_position(self._tail, position, entry.open()[1] if entry else None)

    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        self._lost_for_good[worker.slot] = error
