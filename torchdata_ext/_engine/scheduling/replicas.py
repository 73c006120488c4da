"""The scheduler of replicas: each worker runs a shard of the graph, and their batches are taken in turn."""

import dataclasses
from collections import deque

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper, FailedBatch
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
    number: int = 0  # in that worker's stream


class ReplicaScheduler(Scheduler[ShardBatch]):
    """Asks each worker in turn for its next batch, as far ahead as the limits allow."""

    def __init__(self, context: SchedulerContext, dispatcher: Dispatcher | None) -> None:
        super().__init__(context, dispatcher.feed if dispatcher else None)
        slots, self._dispatcher, self._index = range(context.plan.workers), dispatcher, 0
        self._rotation = deque(slots)  # the workers that have more, the next one first
        self._tasks: list[deque[ShardBatch]] = [deque() for _ in slots]  # each task makes one batch
        self._asked, self._received = [0] * len(slots), [0] * len(slots)
        self._digests = [0] * len(slots)  # of what has been received
        self._lost_for_good: dict[int, Exception] = {}

    def join(self, worker: Worker) -> m.Replay | m.TorchReplay | None:
        needed = worker.slot in self._rotation and worker.slot not in self._lost_for_good
        return m.Replay(self._received[worker.slot], self._digests[worker.slot]) if needed else None

    def _exhausted(self) -> bool:
        return not self._rotation

    def _open_one(self) -> ShardBatch | None:
        slot = self._rotation[0]
        self._rotation.rotate(-1)
        self._index += 1
        self._asked[slot] += 1
        return ShardBatch(self._index - 1, slot=slot, number=self._asked[slot] - 1)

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
        return m.Emit(self.context.serial, batch.number, space, allowance)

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
            self._received[worker.slot] += 1
            batch.digest = self._digests[worker.slot] = result.digest
            self._accept(batch, result, files)
        elif isinstance(result, ExceptionWrapper):
            self.fail(batch, result.rebuild())
        elif isinstance(result, m.Exhausted):
            self._drop(worker.slot)
        elif isinstance(result, m.Declined):
            if result.nbytes:
                self.context.output.observe(result.nbytes)
            self._put_back(batch)

    def _accept(self, batch: ShardBatch, result: m.Emitted | m.EmittedRows | m.Skipped, files: Files) -> None:
        if isinstance(result, m.Skipped):
            batch.outcome = FailedBatch(result.error.rebuild(), batch.index, batch.digest)
        elif isinstance(result, m.Emitted):
            self._complete(batch, self._receive(batch, result.payload, files))
        else:
            part = self._receive_slice(batch, result.content, files)
            self.context.output.observe(result.nbytes)
            self._complete(batch, [part], RowBuffer(result.layout, part.payload.buffer))

    def _drop(self, slot: int) -> None:
        if slot in self._rotation:
            self._rotation.remove(slot)
        for batch in self._open:
            if batch.slot == slot and batch.outcome is None:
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
        return f"making batch {position} of its shard"

    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        self._lost_for_good[worker.slot] = error
