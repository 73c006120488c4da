"""What a worker does with a task under ``mode="torch"``: make its next batch, exactly once and in order.

Its generators run on from batch to batch, so a batch that the budget has no room for is held, not dropped.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext._compat import torch_compat
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CANNOT_REBUILD, ExceptionWrapper, WorkerError
from torchdata_ext._engine.ledger import Receipt
from torchdata_ext._engine.worker.handler import Answer, Host, TaskHandler, pack
from torchdata_ext._plan.datasets import loads_many
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.parts import TorchFetcher, WorkerSetup
from torchdata_ext._rng import generators, seeding
from torchdata_ext._stages import worker_setup
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.meter import Meter
from torchdata_ext._transport import codec, payloads, rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.channel import close_all
from torchdata_ext._transport.payloads import BufferRange
from torchdata_ext._transport.row_batch import RowBatch


class _Uncollated(NamedTuple):
    """Large samples for default collation, which copies them once, straight into a shared buffer."""

    samples: list[Any]
    layout: bytes
    nbytes: int


class _Begun(NamedTuple):
    """The first sample of a batch that the budget has no room for yet. The handler holds it until then."""

    samples: list[Any]
    nbytes: int


_Result = codec.Packed | RowBatch | _Uncollated | m.Skipped


class TorchHandler(TaskHandler[m.Fetch, m.TorchReplay]):
    """Runs torch's own fetcher, seeded as torch seeds it."""

    meter: Meter

    def __init__(self, host: Host, fetcher: TorchFetcher, setup: m.Setup) -> None:
        self._host, self._fetcher, self._setup = host, fetcher, setup
        self.meter, self._stage = Meter(), ", ".join(fetcher.flow())
        self._load_timed = self.meter.timed(self._stage, self._load)
        self._fetch: Callable[[Any], Any]
        self._started = self._diverged = self._row_by_row = False
        self._number = self._digest = self._seed = 0
        self._held: _Result | _Begun | m.Exhausted | None = None

    def begin(self, epoch: Epoch, start: m.TorchReplay) -> None:
        fetcher, slot, base_seed, shared_seed = self._fetcher, self._setup.slot, *epoch.shared, *epoch.local
        if self._started:
            torch_compat.seed_pipes_as_torch(fetcher.dataset, shared_seed)
        else:
            setup = WorkerSetup(fetcher.dataset, self._setup.workers, base_seed, fetcher.init_fn)
            worker_setup.set_up_as_torch(setup, slot, shared_seed)
        stacks = fetcher.batches and torch_compat.is_default_collate(fetcher.collate_fn)
        collate = self._collate_small if stacks else fetcher.collate_fn
        self._fetch = torch_compat.fetcher(fetcher.dataset, fetcher.batches, collate, fetcher.drop_last).fetch
        self._row_by_row = stacks and not (fetcher.is_stream or loads_many(fetcher.dataset, False))
        self._started, self._number, self._digest, self._held = True, 0, 0, None
        self._seed = seeding.mix(seeding.mix(base_seed, epoch.stream_number), slot)
        self.meter.reset()
        for entry in start.entries:
            close_all(self.run(m.Fetch(0, self._number, None, None, entry), not fetcher.persistent)[1])
            self._host.page.replayed += 1
        self._diverged |= start.digest != self._digest
        if self._diverged:
            raise WorkerError(
                f"A worker died, and its replacement made other batches of the same items. {CANNOT_REBUILD}"
            )

    def end(self, release: bool) -> None:
        """As under torch, an unfinished stream stays open until the next epoch."""
        self._held = None

    def close(self) -> None:
        del self._fetch

    def run(self, task: m.Fetch, cancellable: bool = True) -> Answer:
        if task.number != self._number and not isinstance(self._held, m.Exhausted):
            return m.Declined(), []
        if self._held is None or isinstance(self._held, _Begun):
            self._host.check(self._number, cancellable)
            self._held = self._make(task)
        if isinstance(result := self._held, m.Exhausted):
            return result, []
        size = payloads.extent(result) if isinstance(result, codec.Packed) else getattr(result, "nbytes", 0)
        if isinstance(result, _Begun) or (task.allowance is not None and size > task.allowance):
            return m.Declined(size), []
        self._held, self._number = None, self._number + 1
        return self._deliver(result, task.space)

    def _make(self, task: m.Fetch) -> _Result | _Begun | m.Exhausted:
        if self._held is None:
            generators.seed_rng(seeding.mix(self._seed, self._number))
        try:
            batch = self._load_timed(pickle.loads(task.entry), task)
        except Exception as error:
            ended = isinstance(error, StopIteration) and self._fetcher.is_stream
            return m.Exhausted() if ended else self._skipped(error)
        return batch if type(batch) in (RowBatch, _Uncollated, _Begun) else self._packed(batch)

    def _load(self, entry: Any, task: m.Fetch) -> Any:
        if not (self._row_by_row and type(entry) is list and entry):
            return self._fetch(entry)
        dataset, rest = self._fetcher.dataset, entry[1:]
        samples = self._held.samples if isinstance(self._held, _Begun) else [dataset[entry[0]]]
        layout, size = _large_layout(samples[0], len(entry))
        if layout is None:
            return self._collate_small(samples + [dataset[index] for index in rest])
        if task.allowance is not None and size > task.allowance:
            return _Begun(samples, size)
        batch = RowBatch(self._host.buffers, layout, len(entry), task.space)
        try:
            batch.take(samples)
            for index in rest:
                batch.take([dataset[index]])
        except BaseException:
            batch.close()
            raise
        return batch

    def _collate_small(self, samples: Any) -> Any:
        is_list = type(samples) is list and samples
        layout, size = _large_layout(samples[0], len(samples)) if is_list else (None, 0)
        return self._fetcher.collate_fn(samples) if layout is None else _Uncollated(samples, layout, size)

    def _packed(self, batch: Any) -> codec.Packed:
        self._digest = seeding.mix(self._digest, digest(batch))
        return pack(batch, self._stage, batch)

    @property
    def _receipt(self) -> Receipt:
        return Receipt(self._digest, self._setup.slot)

    def _skipped(self, error: Exception) -> m.Skipped:
        where = f"{self._host.name}, in {self._stage}"
        return m.Skipped(ExceptionWrapper.capture(error, where, as_torch=True), self._receipt)

    def _deliver(self, result: _Result, space: BufferRange | None) -> Answer:
        if isinstance(result, _Uncollated):
            samples = result.samples
            result = RowBatch(self._host.buffers, result.layout, len(samples), space)
            result.take(samples.copy())  # the list may be the dataset's own
        if isinstance(result, RowBatch):
            if (part := result.finish()) is not None:
                self._digest = seeding.mix(self._digest, digest(result.values()))
                return m.EmittedRows(part, result.layout, result.nbytes, self._receipt), result.files
            try:
                batch = self._fetcher.collate_fn(result.samples())
            except Exception as error:
                return self._skipped(error), []
            result = self._packed(batch)
        if isinstance(result, m.Skipped):
            return result, []
        payload, files = self._host.buffers.place(result, space)
        return m.Emitted(payload, self._receipt), files


def _large_layout(sample: Any, count: int) -> tuple[bytes | None, int]:
    """The layout and the size of a batch of such samples, if its rows are worth a shared buffer."""
    layout = rows.describe(sample)
    size = rows.layout(layout).size(count) if layout else 0
    return (layout, size) if size >= COPY_BELOW_BYTES else (None, 0)
