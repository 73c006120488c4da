"""Several tiny batches in one task, since a task's messages cost as much as such a batch does.

Each batch of a bundle keeps its own buffer and its own record. So whatever is out of the ordinary (an error,
a sample of another shape, a death) is handled as for a task of one batch.
"""

from typing import cast

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.scheduling.interfaces import Worker
from torchdata_ext._plan.pool.scheduler import PendingLoad, PooledBatch, PooledScheduler
from torchdata_ext._system import shm
from torchdata_ext._transport import payloads, rows
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, Delivery, RowBuffer
from torchdata_ext._transport.payloads import Payload

_NONE_LOOSE: frozenset[int] = frozenset()


class BundlingScheduler(PooledScheduler):
    """The scheduler that a pool uses, which adds bundles to the single tasks."""

    def _serve(self, worker: Worker) -> bool:
        sizer, prefetch, layout = self._sizer, self.context.prefetch, self._sizer.layout
        count, size = sizer.bundle(prefetch.size), self._tail.batch_size
        if count < 2 or layout is None or self._undispatched or self._failed_at is not None:
            return super()._serve(worker)
        row_bytes, reserved = rows.layout(layout).size(size), (sizer.plain.value or 0) * size
        most = 2 * shm.whole_pages(row_bytes) + reserved  # a free buffer may be larger than is asked for
        if not row_bytes or count * most > self.budget.free or self.context.buffers.crowded:
            return super()._serve(worker)
        if self.batches + count > prefetch.size:
            prefetch.note_full()
            return False
        if self._queued(worker) + count > sizer.depth:
            return False
        if batches := self._open_several(count, most):
            self._submit_several(worker, batches, layout, row_bytes, reserved)
        return bool(batches or self._undispatched)

    def _open_several(self, count: int, bytes_each: int) -> list[PooledBatch]:
        """Up to ``count`` full batches that follow one another. Any other is left for a task of its own."""
        batches: list[PooledBatch] = []
        while len(batches) < count and not self._order_has_ended and (batch := self._open_one()) is not None:
            self._open.append(batch)
            follows = not batches or batch.index == batches[-1].index + 1
            fits = (len(batches) + 1) * bytes_each <= self.budget.free  # its items are charged by now
            if not (follows and fits and len(batch.items) == self._tail.batch_size):
                self._undispatched.append(batch)
                break
            batches.append(batch)
        return batches

    def _submit_several(
        self, worker: Worker, batches: list[PooledBatch], layout: bytes, row_bytes: int, reserved: int
    ) -> None:
        span, numbers = range(self._tail.batch_size), []
        limits = self._allowance(batches[-1], reserved), self._revision
        for batch in batches:
            buffer = self._hold(batch, self.context.buffers.take(row_bytes))
            self._charge(batch, reserved)
            batch.rows, batch.todo, batch.running = RowBuffer(layout, buffer.number), [], 1
            numbers.append(buffer.number)
            worker.attach(buffer)
            self._tasks[worker.slot].append(PendingLoad(batch, reserved, self._revision, span, True))
        items = [item for batch in batches for item in batch.items]
        worker.submit(m.LoadSeveral(self.context.serial, batches[0].index, items, layout, numbers, *limits))

    def on_reply(self, worker: Worker, reply: m.Reply, files: Files) -> None:
        if not isinstance(result := reply.result, m.LoadedSeveral):
            super().on_reply(worker, reply, files)
            return
        size, loaded = self._tail.batch_size, len(result.leaves)
        self.context.prefetch.note_idle(reply.idle_s)
        batches = [cast(PendingLoad, self._tasks[worker.slot].popleft()).batch for _ in range(loaded)]
        self.loaded += loaded
        if batches:
            self._sizer.observe(reply.busy_s, loaded * size, result.sample_bytes, False, None)
            self.context.prefetch.note_batch(batches[0].charge)
            row_bytes = rows.layout(cast(RowBuffer, batches[0].rows).layout).row_bytes * size
        for batch, stream in zip(batches, result.leaves, strict=True):
            batch.running = 0
            if batch.outcome is None:  # ``_complete`` would add nothing here, and take too long
                part = BatchSlice(0, size, Payload(stream, payloads.NO_BUFFER, []), _NONE_LOOSE)
                nbytes = row_bytes + len(stream)
                batch.outcome = Delivery([part], batch.rows, batch.claims, nbytes, batch.index, batch.receipt)
        for other in result.others:
            super().on_reply(worker, m.Reply(other, reply.busy_s / (loaded + 1)), files)
