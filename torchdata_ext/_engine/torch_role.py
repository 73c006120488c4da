"""What a worker does with a task under ``mode="torch"``: make its next batch, exactly once and in order.

Its generators run on from batch to batch, so a batch that the budget has no room for is held, not dropped.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext import _compat
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CANNOT_REBUILD, Failure, WorkerError
from torchdata_ext._engine.job import Job
from torchdata_ext._engine.role import Answer, Host, pack, rows_in
from torchdata_ext._plan import seeding
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.meter import Meter
from torchdata_ext._plan.torch_fetching import Fetching
from torchdata_ext._system import shm
from torchdata_ext._transport import codec, items, parcels, rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.channel import Files, close_all
from torchdata_ext._transport.delivery import Piece, RowBuffer


class _Uncollated(NamedTuple):
    """Large samples for default collation, which copies them once, straight into a shared buffer."""

    samples: list[Any]
    layout: bytes
    nbytes: int


class TorchWorker:
    """The role of one worker. That worker's loop owns it."""

    def __init__(self, host: Host, job: Job, slot: int) -> None:
        assert isinstance(job.part, Fetching)
        self._host, self._part, self._slot = host, job.part, slot
        self.meter = Meter()
        self._stage = ", ".join(job.part.flow())
        self._fetch_timed = self.meter.timed(self._stage, lambda entry: self._fetch(entry))
        self._fetch: Callable[[Any], Any]
        self._started = self._diverged = False
        self._number = self._digest = self._seed = 0
        self._held: codec.Packed | _Uncollated | m.Skipped | m.Exhausted | None = None

    def begin(self, begin: m.Begin) -> None:
        part, (base_seed,), (shared_seed,) = self._part, begin.epoch.shared, begin.epoch.local
        if self._started:
            _compat.seed_pipes_as_torch(part.dataset, shared_seed)
        else:
            part.start_worker(self._slot, base_seed, shared_seed)
        stacks = part.batches and _compat.is_default_collate(part.collate_fn)
        self._fetch, self._started = part.open(self._collate_small if stacks else part.collate_fn), True
        self._number, self._digest, self._held = 0, 0, None
        self._seed = seeding.mix(seeding.mix(base_seed, begin.epoch.stream_number), self._slot)
        self.meter.reset()
        for entry in begin.replay.entries:
            self._make(entry, cancellable=not part.persistent)
            self._number += 1
            self._host.replayed()
        self._diverged |= begin.replay.digest not in (None, self._digest)
        if self._diverged:
            raise WorkerError(
                f"A worker died, and its replacement made other batches of the same items. {CANNOT_REBUILD}"
            )

    def look_ahead(self) -> None:
        """Torch loads only what the sampler has given."""

    def end(self, release: bool) -> None:
        self._held = None

    def _collate_small(self, samples: Any) -> Any:
        layout = rows.describe(samples[0]) if type(samples) is list and samples else None
        size = rows.layout(layout).size(len(samples)) if layout else 0
        return (
            _Uncollated(samples, layout, size)
            if layout and size >= COPY_BELOW_BYTES
            else self._part.collate_fn(samples)
        )

    def _make(self, entry: Any, cancellable: bool = True) -> Any:
        self._host.check(self._number, cancellable)
        seeding.seed_rng(seeding.mix(self._seed, self._number))
        try:
            batch = self._fetch_timed(items.unbox(entry))
        except Exception as error:
            if isinstance(error, StopIteration) and self._part.is_stream:
                return m.Exhausted()
            return self._skipped(error)
        own = digest(batch.samples if type(batch) is _Uncollated else batch)
        self._digest = seeding.mix(self._digest, own)
        return batch if type(batch) is _Uncollated else pack(batch, self._stage, batch)

    def _skipped(self, error: Exception) -> m.Skipped:
        return m.Skipped(Failure.capture(error, f"{self._host.name}, in {self._stage}", as_torch=True))

    def run(self, task: m.Emit) -> Answer:
        if task.number != self._number and not isinstance(self._held, m.Exhausted):
            return m.Reply(None), []
        result = self._held = self._make(task.entry) if self._held is None else self._held
        if isinstance(result, m.Exhausted):
            return m.Reply(result), []
        size = parcels.extent(result) if isinstance(result, codec.Packed) else getattr(result, "nbytes", 0)
        if task.allowance is not None and size > task.allowance:
            return m.Reply(None, size), []
        self._held, self._number = None, self._number + 1
        reply, files = self._deliver(result, task.room)
        return reply._replace(sample_bytes=size, digest=self._digest), files

    def _deliver(self, result: codec.Packed | _Uncollated | m.Skipped, room: parcels.Room | None) -> Answer:
        if isinstance(result, _Uncollated):
            if (written := self._write_rows(result, room)) is not None:
                return written
            try:
                batch = self._part.collate_fn(result.samples)
            except Exception as error:
                return m.Reply(self._skipped(error)), []
            result = pack(batch, self._stage, batch)
        if isinstance(result, m.Skipped):
            return m.Reply(result), []
        parcel, files = self._host.buffers.place(result, room)
        return m.Reply(parcel), files

    def _write_rows(self, batch: _Uncollated, room: parcels.Room | None) -> Answer | None:
        """None if the samples differ in structure. The piece's parcel names the buffer with the rows."""
        buffers, count = self._host.buffers, len(batch.samples)
        files: Files = []
        if room is not None and batch.nbytes <= room.size:
            buffers.prepare(room.buffer, 0, batch.nbytes)
            number, target = room.buffer, rows_in(buffers, RowBuffer(batch.layout, room.buffer), count)
        else:
            number, files = parcels.NEW_BUFFER, [shm.create(shm.whole_pages(batch.nbytes))]
            target = rows.Rows(rows.layout(batch.layout), count, shm.Mapping(files[0]).view)
        plain = list(itertools.starmap(target.write, enumerate(batch.samples)))
        if any(leaves is None for leaves in plain):
            close_all(files)
            return None
        piece = Piece(0, count, parcels.Parcel(codec.dumps(plain), number, []), frozenset())
        return m.Reply(piece, layout=batch.layout), files
