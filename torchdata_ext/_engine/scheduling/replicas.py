"""The scheduler of replicas: each worker runs some shards of the graph, whose batches are taken in turn."""

import dataclasses
import heapq
from collections import deque
from collections.abc import Mapping

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper, FailedBatch
from torchdata_ext._engine.ledger import Place, Receipt
from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE
from torchdata_ext._engine.scheduling.dispatcher import Dispatcher
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext, Worker
from torchdata_ext._engine.scheduling.scheduler import PendingBatch, Scheduler, buffer_sizes
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import RowBuffer
from torchdata_ext._transport.payloads import BufferRange


@dataclasses.dataclass(eq=False)
class ShardBatch(PendingBatch):
    """An open batch of a ``ReplicaScheduler``, which one particular worker owes."""

    slot: int = 0
    shard: int = 0
    number: int = 0  # in that shard


class ReplicaScheduler(Scheduler[ShardBatch]):
    """Asks each shard in turn for its next batch, as far ahead as the limits allow.

    The turn is that of the shard which has given the fewest, and among those that of the first.
    """

    def __init__(
        self,
        context: SchedulerContext,
        dispatcher: Dispatcher | None,
        start: Mapping[int, Place] | None = None,
    ) -> None:
        super().__init__(context, dispatcher.feed if dispatcher else None)
        workers, self._dispatcher, self._index = context.plan.workers, dispatcher, 0
        self._slots = {shard: number % workers for number, shard in enumerate(context.plan.shards)}
        self._received = {shard: (start or {}).get(shard, Place(digest=0)) for shard in self._slots}
        # A heap of the shards that have more, each after the number of the batch to ask it for.
        self._turns = sorted((at.results, shard) for shard, at in self._received.items() if not at.ended)
        self._tasks: list[deque[ShardBatch]] = [deque() for _ in range(workers)]  # each task makes one batch
        self._lost_for_good: dict[int, Exception] = {}

    def join(self, worker: Worker) -> m.Start | None:
        places = {shard: at for shard, at in self._received.items() if self._slots[shard] == worker.slot}
        needed = any(at.snapshot or not at.ended for at in places.values())
        return places if needed and worker.slot not in self._lost_for_good else None

    def _exhausted(self) -> bool:
        return not self._turns

    def _open_one(self) -> ShardBatch | None:
        number, shard = self._turns[0]
        heapq.heapreplace(self._turns, (number + 1, shard))
        self._index += 1
        return ShardBatch(self._index - 1, slot=self._slots[shard], shard=shard, number=number)

    def _dispatch(self) -> None:
        while (batch := self._next_batch()) is not None and batch.outcome is None and self._ask_for(batch):
            self._undispatched.remove(batch)
        if self._dispatcher is not None and (error := self._dispatcher.dispatch()) is not None:
            # Deliver what can be made of the items before the error: all until a worker that has run dry.
            for batch in self._open:
                if batch.outcome is None and batch.slot in self._dispatcher.waiting:
                    self.fail(batch, error)
                    return

    def _ask_for(self, batch: ShardBatch) -> bool:
        if batch.slot in self._lost_for_good:
            self.fail(batch, self._lost_for_good[batch.slot])
            return False
        worker, size = self.context.workers[batch.slot], self.context.output.value
        if not worker.available or len(self._tasks[batch.slot]) >= DEEPEST_QUEUE:
            return False
        if size is None and not self._may_start_unsized(batch):
            return False
        sizes = buffer_sizes(size or 0)
        in_message = 0 if sizes else size or 0
        if not self._admit(batch, sizes, in_message):
            return False
        space = self._space(batch, size or 0)
        self._charge(batch, in_message)
        self._submit(worker, batch, self._task(batch, space, self._allowance(batch, batch.charge)), space)
        self._tasks[batch.slot].append(batch)
        return True

    def _task(self, batch: ShardBatch, space: BufferRange | None, allowance: int | None) -> m.Task:
        return m.Emit(self.context.serial, batch.number, space, allowance, batch.shard)

    def _may_start_unsized(self, batch: ShardBatch) -> bool:
        """Each worker makes its first batch unasked, so asking for one is enough to learn the size."""
        return self._urgent(batch)

    def on_need(self, worker: Worker) -> None:
        assert self._dispatcher is not None
        self._dispatcher.waiting.add(worker.slot)

    def on_reply(self, worker: Worker, reply: m.Reply, files: Files) -> None:
        batch, result = self._tasks[worker.slot].popleft(), reply.result
        self.context.prefetch.note_idle(reply.idle_s)
        if isinstance(result, (m.Emitted, m.EmittedRows, m.Skipped)):
            self._note(batch, result.receipt)
            self._accept(batch, result, files)
        elif isinstance(result, ExceptionWrapper):
            self.fail(batch, result.rebuild())
        elif isinstance(result, m.Exhausted):
            if result.receipt is not None:
                self._note(batch, result.receipt)
                self._leave_out(batch)
            self._drop(batch.shard)
        elif isinstance(result, m.Declined):
            if result.nbytes:
                self.context.output.observe(result.nbytes)
            self._put_back(batch)

    def _note(self, batch: ShardBatch, receipt: Receipt) -> None:
        batch.receipt, self._received[batch.shard] = receipt, self._received[batch.shard].after(receipt)

    def _accept(self, batch: ShardBatch, result: m.Emitted | m.EmittedRows | m.Skipped, files: Files) -> None:
        if isinstance(result, m.Skipped):
            batch.outcome = FailedBatch(result.error.rebuild(), batch.index, batch.receipt)
        elif isinstance(result, m.Emitted):
            self._complete(batch, self._receive(batch, result.payload, files))
        else:
            part = self._receive_slice(batch, result.content, files)
            self.context.output.observe(result.nbytes)
            self._complete(batch, [part], RowBuffer(result.layout, part.payload.buffer))

    def _drop(self, shard: int) -> None:
        self._received[shard] = self._received[shard]._replace(ended=True)
        self._turns = sorted(turn for turn in self._turns if turn[1] != shard)
        for batch in self._open:
            if batch.shard == shard and batch.outcome is None:
                batch.outcome = m.Exhausted()

    def _put_back(self, batch: ShardBatch) -> None:
        if batch.outcome is None:
            batch.claims = {}
            self._charge(batch, -batch.charge)
            self._requeue(batch)

    def on_lost(self, worker: Worker) -> None:
        if self._dispatcher is not None:
            self._dispatcher.on_lost(worker.slot)
        while self._tasks[worker.slot]:
            self._put_back(self._tasks[worker.slot].popleft())

    def is_awaited(self, worker: Worker) -> bool:
        return bool(self._open) and self._open[0] in self._tasks[worker.slot]

    def doing(self, position: int) -> str:
        if self.context.plan.num_shards is None:
            return f"making batch {position} of its shard"
        return "making batch {} of shard {}".format(*divmod(position, self.context.plan.num_shards))

    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        self._lost_for_good[worker.slot] = error
