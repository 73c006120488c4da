"""Several tiny batches in one task, since a task's messages cost as much as such a batch does.

Each batch of a bundle keeps its own unit, buffer and record. So whatever is out of the ordinary (an error,
a sample of another shape, a death) is handled as for a task of one batch.
"""

from __future__ import annotations

from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.scheduling.pooled import Batch, PooledScheduler, Task
from torchdata_ext._engine.scheduling.scheduler import Link
from torchdata_ext._system import shm
from torchdata_ext._transport import payloads, rows
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import BatchSlice, Delivery, RowBuffer

_NONE_LOOSE: frozenset[int] = frozenset()


class BundlingScheduler(PooledScheduler):
    def _serve(self, link: Link) -> bool:
        profile, window, description = self._profile, self.context.window, self._profile.layout
        count = profile.bundle(window.size)
        if count < 2 or description is None or self._undispatched or self._failed_at is not None:
            return super()._serve(link)
        size = self._tail.batch_size
        row_bytes, reserved = rows.layout(description).size(size), (profile.plain.value or 0) * size
        most = 2 * shm.whole_pages(row_bytes) + reserved  # a free buffer may be larger than is asked for
        if not row_bytes or count * most > self.budget.free or self.context.pool.crowded:
            return super()._serve(link)
        if self.batches + count > window.size:
            window.note_full()
            return False
        if len(link.tasks) + count > profile.depth:
            return False
        units = self._open_several(count, most)
        if units:
            self._send_several(link, units, description, row_bytes, reserved)
        return bool(units or self._undispatched)

    def _open_several(self, count: int, bytes_each: int) -> list[Batch]:
        """Up to ``count`` full batches that follow one another. Any other is left for a task of its own."""
        units: list[Batch] = []
        while len(units) < count and not self._fed_out and (unit := self._open_one()) is not None:
            self._open.append(unit)
            follows = not units or unit.index == units[-1].index + 1
            fits = (len(units) + 1) * bytes_each <= self.budget.free  # its items are charged by now
            if not (follows and fits and len(unit.items) == self._tail.batch_size):
                self._undispatched.append(unit)
                break
            units.append(unit)
        return units

    def _send_several(
        self, link: Link, units: list[Batch], description: bytes, row_bytes: int, reserved: int
    ) -> None:
        span, numbers, allowance = range(self._tail.batch_size), [], self._allowance(units[-1], reserved)
        for unit in units:
            buffer = self._hold(unit, self.context.pool.take(row_bytes))
            self._charge(unit, reserved)
            unit.rows, unit.todo, unit.running = RowBuffer(description, buffer.number), [], 1
            numbers.append(buffer.number)
            link.attach(buffer)
        items = [item for unit in units for item in unit.items]
        link.send(m.LoadSeveral(units[0].index, items, description, numbers, allowance, self._revision))
        link.tasks.extend([Task(unit, span, reserved, self._revision, True) for unit in units])

    def on_message(self, link: Link, message: Any, files: Files) -> None:
        if not isinstance(message.result, m.Several):
            super().on_message(link, message, files)
            return
        window, size, results = self.context.window, self._tail.batch_size, message.result.results
        window.note_idle(message.idle_s)
        loaded = sum(type(result) is bytes for result in results)
        if loaded:
            self._profile.observe(message, loaded * size, 0)
            first = link.tasks[0].unit
            window.note_batch(first.charge)
            row_bytes = rows.layout(first.rows.layout).row_bytes * size
        for stream in results[:loaded]:
            unit = link.tasks.popleft().unit
            unit.running = 0
            if unit.outcome is None:
                piece = BatchSlice(0, size, payloads.Payload(stream, payloads.NO_BUFFER, []), _NONE_LOOSE)
                unit.outcome = Delivery(
                    [piece], unit.rows, unit.claims, row_bytes + len(stream), unit.index, unit.digest
                )
        for reply in results[loaded:]:
            super().on_message(link, reply._replace(busy_s=message.busy_s / (loaded + 1)), files)
