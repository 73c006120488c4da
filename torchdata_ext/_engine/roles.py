"""What a worker does with a task: load samples for a pooled plan, or produce a stream's next result."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, Protocol

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import CannotPool, Failure, Unsendable, unsendable
from torchdata_ext._engine.job import Job
from torchdata_ext._plan import branch, graph, pipes
from torchdata_ext._plan.tail import Tail, TailRunner
from torchdata_ext._transport import codec, delivery, items, parcels, rows
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import Piece, RowBuffer
from torchdata_ext._transport.measure import size_of

_END: Any = object()
_READ_ONCE = "A source that can be read only once cannot be recovered or resumed."
_LOOK_EVERY = 64  # results
Answer = tuple[m.Reply, Files]


class Cancelled(BaseException):
    """The epoch was abandoned."""


class Host(Protocol):
    name: str
    buffers: parcels.Attached

    def check(self, position: int) -> None: ...

    def replayed(self) -> None: ...

    def dispatched(self) -> Iterator[Any]: ...


def _pack(value: Any, stage: str, shown: Any) -> codec.Packed:
    try:
        return codec.pack(value)
    except Exception as error:
        fix = "End the graph with a map that turns it into tensors, arrays or plain data."
        raise Unsendable(unsendable(shown, stage, error, fix)) from None


def boxed_groups(source: Iterator[Any], size: int, drop_last: bool, stage: str) -> Iterator[m.Group]:
    """Gather a head's items into the groups that become batches."""

    def box(item: Any) -> Any:
        if type(item) is int:
            return item
        try:
            return items.box(item)
        except Exception as error:
            fix = "Use mode='replicas', or move sharding_filter() before the stage that makes it."
            raise CannotPool(unsendable(item, stage, error, fix)) from None

    for group in branch.groups(map(box, source), size, drop_last):
        yield m.Group(group, items.size(group))


class Pooled:
    def __init__(self, host: Host, job: Job, slot: int) -> None:
        assert isinstance(job.part, Tail)
        self._host, self._tail = host, job.part
        self._runner = TailRunner(job.part, slot)
        self.meter = self._runner.meter
        self._halted = -1
        self._last_stage = ["the source", *job.part.flow()][-1]
        self._last_item_stage = job.part.item_stages[-1].name if job.part.item_stages else "the source"

    def begin(self, begin: m.Begin) -> None:
        self._halted = -1
        self._runner.begin(begin.epoch)

    def look_ahead(self) -> None:
        """A pooled worker holds nothing between tasks."""

    def end(self, release: bool) -> None:
        if release:
            self._runner.release()

    def run(self, task: m.Load | m.Finish) -> Answer:
        if task.allowance is not None and task.revision <= self._halted:
            return m.Reply(None), []
        try:
            reply, files = self._load(task) if isinstance(task, m.Load) else self._finish(task)
        except Cancelled:
            raise
        except BaseException as error:
            return m.Reply(Failure.capture(error, self._host.name)), []
        if reply.halted:
            self._halted = task.revision
        return reply, files

    def _rows(self, target: RowBuffer, size: int) -> rows.Rows:
        buffers = self._host.buffers
        views = buffers.views(target.buffer)
        if (target.layout, size) not in views:
            read = functools.partial(buffers.read, target.buffer)
            views.clear()
            views[target.layout, size] = rows.Rows(rows.layout(target.layout), size, read)
        return views[target.layout, size]

    def _load(self, task: m.Load) -> Answer:
        host, tail = self._host, self._tail
        target = None if task.rows is None else self._rows(task.rows, task.size)
        plain_bytes = target and target.layout.plain_bytes
        if task.rows is not None and target is not None:
            for offset, row_bytes in target.large_fields:
                host.buffers.prepare(
                    task.rows.buffer, offset + task.start * row_bytes, len(task.items) * row_bytes
                )
        first, grain = task.batch * tail.stride + task.start, tail.grain
        entries: list[Any] = []
        loose, held, largest, halted = [], 0, 0, False
        host.check(first)
        for sample in self._runner.samples(items.unbox_all(task.items), first):
            row = task.start + len(entries)
            entry = None if target is None else target.write(row, sample)
            known = plain_bytes
            if entry is None:
                entry, known = sample, None
                loose.append(row)
            del sample  # before the next one is made
            entries.append(entry)
            size = known or size_of(entry)
            held += size
            if size > largest:
                largest = size
            halted = task.allowance is not None and held > task.allowance
            if len(entries) == len(task.items) or (halted and not task.whole and len(entries) % grain == 0):
                break
            host.check(first + len(entries))
        described = rows.describe(entries[loose[0] - task.start]) if loose and tail.stacks else None
        per_sample = largest if halted else -(-held // len(entries))
        result: Piece | parcels.Parcel
        if task.finish and len(entries) == task.size:
            host.check(status.finishing(task.batch))
            result, files = self._send(self._runner.join(entries, task.batch), task.room)
            halted = halted or (task.allowance is not None and result.extent > task.allowance)
        else:
            try:
                numbers_only = plain_bytes and not loose
                packed = (
                    codec.Packed(pickle.dumps(entries, 5), [])
                    if numbers_only
                    else _pack(entries, self._last_item_stage, entries[0])
                )
            except Unsendable:
                if tail.only_joins:
                    raise
                return m.Reply(m.Indivisible()), []
            parcel, files = host.buffers.place(packed, task.room)
            result = Piece(task.start, len(entries), parcel, frozenset(loose))
            per_sample = max(per_sample, -(-parcel.extent // len(entries)))
        return m.Reply(result, per_sample, halted, described), files

    def _send(self, batch: Any, room: parcels.Room | None) -> tuple[parcels.Parcel, Files]:
        return self._host.buffers.place(_pack(batch, self._last_stage, batch), room)

    def _finish(self, task: m.Finish) -> Answer:
        buffers = self._host.buffers
        self._host.check(status.finishing(task.batch))
        entries = delivery.entries(task.pieces, buffers.read)
        loose = {row for piece in task.pieces for row in piece.loose}
        if task.rows is None:
            batch = self._runner.join(entries, task.batch)
        else:
            target = self._rows(task.rows, len(entries))
            for row in sorted(loose):  # loaded before the layout was known
                if (plain := target.write(row, entries[row])) is not None:
                    entries[row] = plain
                    loose.remove(row)
            if loose:
                samples = [e if row in loose else target.sample(row, e) for row, e in enumerate(entries)]
                batch = self._runner.join(samples, task.batch)
            elif self._tail.batch_stages:
                read = functools.partial(buffers.read, task.rows.buffer)
                batch = self._runner.transform(rows.layout(task.rows.layout).batch(read, entries), task.batch)
            else:
                parcel, files = self._send(entries, None)
                return m.Reply(Piece(0, len(entries), parcel, frozenset())), files
        parcel, files = self._send(batch, task.room)
        return m.Reply(parcel, halted=task.allowance is not None and parcel.extent > task.allowance), files


class Stream:
    """A replica or a head. It makes each result before it is asked, and holds that one alone."""

    def __init__(self, host: Host, job: Job, slot: int) -> None:
        assert isinstance(job.part, branch.Branch)
        self._host, self._groups = host, job.groups
        for pipe in graph.pipes(job.part.root):
            if isinstance(pipe, pipes.Junction):
                pipe.port.open = lambda: map(items.unbox, host.dispatched())
        self._stage = graph.name(job.part.root)
        self._runner = branch.BranchRunner(job.part, 0 if job.groups else slot)
        self.meter = self._runner.meter
        self._results: Iterator[Any] = iter(())
        self._number = self._skip = 0
        self._begin: m.Begin | None = None
        self._next: codec.Packed | m.Group | m.Exhausted | Failure | None = None

    def begin(self, begin: m.Begin) -> None:
        self._begin, self._results = begin, self._open(begin)
        self._number, self._skip, self._next = begin.skip, begin.skip, None

    def _open(self, begin: m.Begin) -> Iterator[Any]:
        results = self._runner.begin(begin.epoch)
        return results if self._groups is None else boxed_groups(results, *self._groups, self._stage)

    def _check_replay(self, begin: m.Begin) -> None:
        """A source that reads on instead of starting again would lose items in a replay."""

        def peek() -> int | None:
            first = list(itertools.islice(self._results, 1))
            self._results = itertools.chain(first, self._results)
            return first[0].fingerprint() if first else None

        if (found := peek()) != begin.first:  # perhaps only because this is another process
            self._runner.stop()
            self._results = self._open(begin)
            if found is None or peek() != found:
                raise RuntimeError(f"{self._stage} gave other items when it was replayed. {_READ_ONCE}")

    def look_ahead(self) -> None:
        if self._next is not None:
            return
        try:
            begin, self._begin = self._begin, None
            if begin is not None and begin.first is not None:
                self._check_replay(begin)
            for replayed in range(self._skip):
                self._host.check(replayed)
                if next(self._results, _END) is _END:
                    raise RuntimeError(
                        f"{self._stage} gave {self._skip} results, but only {replayed} when it was replayed. "
                        + _READ_ONCE
                    )
                self._host.replayed()
            self._skip = 0
            self._host.check(self._number)
            result: Any = next(self._results, _END)
            if self._number % _LOOK_EVERY == 0:
                self._runner.look_at_buffers()
            if result is _END:
                self._next = m.Exhausted()
            else:
                self._next = result if self._groups else _pack(result, self._stage, result)
        except Cancelled:
            raise
        except BaseException as error:
            self._next = Failure.capture(error, self._host.name)

    def end(self, release: bool) -> None:
        self._results, self._next = iter(()), None
        self._runner.release() if release else self._runner.stop()

    def run(self, task: m.Emit) -> Answer:
        result = self._next
        if isinstance(result, (m.Exhausted, Failure)):
            return m.Reply(result), []
        assert result is not None
        size = result.nbytes if isinstance(result, m.Group) else parcels.extent(result)
        if task.number != self._number or (task.allowance is not None and size > task.allowance):
            return m.Reply(None, size), []
        self._next, self._number = None, self._number + 1
        if isinstance(result, m.Group):
            return m.Reply(result, size), []
        parcel, files = self._host.buffers.place(result, task.room)
        return m.Reply(parcel, size), files
