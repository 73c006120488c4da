"""One epoch of a map-style dataset."""

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._epochs.passes import Pass
from torchdata_ext._loader import torch_loader
from torchdata_ext._loader.sampler_order import SamplerOrder, TorchSamplerOrder
from torchdata_ext._plan.plan import Plan
from torchdata_ext._state.checkpoint import LoaderPosition
from torchdata_ext._state.cursor import CannotResume, OnReplay
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import NO_RECEIPT, Ledger, LeftOut

_RECENT = 256  # entries that a trainer may have taken and not used


class SampledPass(Pass[LoaderPosition]):
    """Counts the sampler's entries, and so also those whose samples have all failed."""

    is_replayed = False

    def __init__(
        self,
        engine: Engine[Plan],
        position: LoaderPosition,
        ledger: Ledger,
        begin_early: Callable[[Pass[LoaderPosition]], None],
        loader: DataLoader,
    ) -> None:
        super().__init__(engine, position, ledger, begin_early)
        as_torchs_workers = engine.plan.policy.as_torch and engine.plan.workers
        self.order = (TorchSamplerOrder if as_torchs_workers else SamplerOrder)(loader, engine, position)
        self._collate = torch_loader.not_holding(loader, loader.collate_fn)
        self._recent: deque[int] = deque(maxlen=_RECENT)  # the numbers of the latest entries, as they came

    def begin(self, epoch: Epoch, on_replay: OnReplay = lambda _: None) -> None:
        self.start = start = self.engine.begin(epoch, self.ledger, self.order.queue)
        self.order.queue = start.sampler or self.order.queue  # a right guess brings its own
        self.batches, self._counters = self.engine.batches(), start.counters
        start.counters.clues.first_items = self.order.first_items

    def _next(self) -> Any:
        order, position = self.order, self.position
        while True:
            order.before_batch()
            if position.batches in order.empty:
                return self._empty_batch(position.batches)
            batch, number = next(self.batches), self._counters.latest
            if is_new := position.note_taken(number):
                self._recent.append(number)
                if order.padding and type(batch) is LeftOut:
                    order.padding.note_lost(number)
            elif type(batch) not in (FailedBatch, LeftOut):  # it was only replayed
                self._counters.batches -= 1
            try:
                order.after_batch()
            except CannotResume:
                raise
            except Exception as error:
                batch = FailedBatch(error, number)
            if is_new and type(batch) is not LeftOut:
                return batch

    def _empty_batch(self, number: int) -> Any:
        self.order.empty.remove(number)
        self.ledger.note(NO_RECEIPT, one_stream=True)
        self.position.note_taken(number)
        self.order.queue.wake()
        try:
            batch = self._collate([])
            return devices.moved(batch, self.engine.settings.device) if self.engine.uploads else batch
        except Exception as error:
            return FailedBatch(error, number)

    @property
    def only_peeked(self) -> bool:
        return super().only_peeked and self.position.batches < self.order.length

    @property
    def handed(self) -> int:
        return self.position.taken - self.ledger.now.left_out

    @property
    def entries_read(self) -> int:
        return self.order.cursor.count

    def save(self, unused: int) -> LoaderPosition:
        if not unused:
            self.engine.take_states()
        now = self.ledger.now
        delivered = self.ledger.after(now.batches - unused) if unused else now
        left_out_since = now.left_out - delivered.left_out if delivered else 0
        entries, also = self._without_latest(unused + left_out_since)
        position = self._position_at(entries, (delivered or now)._replace(left_out=0))
        position.also = also
        position.padding = self.order.padding.save(left_out_since) if self.order.padding else None
        self.order.cursor.save(position)
        return position

    def _without_latest(self, count: int) -> tuple[int, list[int]]:
        """The position's ``batches`` and ``also``, as they were before this many entries came."""
        batches, also = self.position.batches, self.position.also
        if self.engine.plan.in_order or not count:
            return max(0, batches - count), sorted(also)
        latest = list(self._recent)[-count:]
        first = min([batches, *latest])
        return first, sorted({*range(first, batches), *also}.difference(latest))

    def drop_iterators(self) -> None:
        self.order.cursor.close()
