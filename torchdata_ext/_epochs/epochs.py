"""What every front does with its epochs: it numbers them, counts their batches, and saves and loads that.

``LoaderEpochs`` and ``GraphEpochs`` add only where an epoch's seeds and items come from.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.ledger import Ledger, Record
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._epochs.checkpoint import Checkpoint, Position, State
from torchdata_ext._stages.epoch import Epoch

_P = TypeVar("_P", bound=Position)
_C = TypeVar("_C", bound=Checkpoint)


class Progress(NamedTuple):
    """What a trainer that saves a checkpoint knows, and the loader does not."""

    epoch_is_over: bool = False
    unused_batches: int = 0  # it has taken them, but has not trained on them
    trainer_epoch: int | None = None  # its own number for the epoch to resume with


@dataclasses.dataclass
class EpochCount:
    """The numbers of a loader's latest epoch. ``Epochs`` owns it, and a checkpoint stores its fields."""

    epoch: int = -1
    peeks: int = 0  # earlier passes that took at most the first batch, as ``next(iter(loader))`` does
    seeded_at: int = 0  # the epoch from which the base seed counts
    peeks_when_seeded: int = 0

    def restart_seeds(self, number: int) -> None:
        """Seed the latest epoch as a new loader would seed a first epoch of this number."""
        self.seeded_at, self.peeks_when_seeded = self.epoch - number, self.peeks

    def following(self) -> EpochCount:
        return dataclasses.replace(self, epoch=self.epoch + 1)

    @property
    def for_seeds(self) -> int:
        return self.epoch - self.seeded_at

    def numbered(self, hooks: bool | None, shared: Sequence[int], local: Sequence[int]) -> Epoch:
        """The latest epoch, with these seeds. A peek is no epoch for ``set_epoch``, unless ``hooks=True``.

        Nor is it for a stream's generators, which ranks may need alike although only one has peeked.
        """
        number = self.epoch if hooks else self.epoch - self.peeks
        for_streams = self.for_seeds - (self.peeks - self.peeks_when_seeded)
        return Epoch(number, tuple(shared), tuple(local), stream_number=for_streams)


class Pass(Iterator[Any], Generic[_P]):
    """One epoch under way, which counts the batches that it hands over. The loader's iterator owns it."""

    is_replayed = True  # a resumed run makes the earlier batches again, and checks them against a digest

    def __init__(self, engine: Engine, position: _P) -> None:
        self.engine, self.position, self.ended = engine, position, False
        self.ledger = Ledger(Record(position.batches, position.digest))
        self.batches: Iterator[Any] = iter(())

    def begin(self, epoch: Epoch, sampler: SamplerFeed | None = None) -> None:
        self.start = self.engine.begin(epoch, self.ledger, sampler)
        self.batches = self.engine.batches()

    @property
    def only_peeked(self) -> bool:
        return not self.ended and self.position.batches <= 1

    def __next__(self) -> Any:
        """The next batch, or a ``FailedBatch`` in its place."""
        if self.ended:
            raise StopIteration
        try:
            batch = next(self.batches)
        except StopIteration:
            self.ended = True
            raise
        self.position.batches += 1
        return batch

    def saved_position(self, unused_batches: int) -> _P:
        batches = max(0, self.position.batches - (unused_batches if self.engine.plan.in_order else 0))
        record = self.ledger.after(batches)
        digest = record.digest if record and self.is_replayed else None
        return dataclasses.replace(self.position, batches=batches, digest=digest)


class Epochs(Generic[_P, _C]):
    """One loader's succession of epochs. A ``DataLoader`` or a reading service owns it."""

    def __init__(self) -> None:
        self.history: list[EpochCounters] = []
        self.pending: _C | None = None  # a checkpoint that the next epoch starts from
        self._current: Pass[_P] | None = None  # the latest epoch
        self._count, self._deferred = EpochCount(), DeferredWarnings()

    def _count_epoch(self) -> None:
        """Number the epoch that starts now."""
        if self.pending is not None:
            self._count = EpochCount(self.pending.epoch, **(self.pending.count or {}))
            return
        self._count.peeks += self._current is not None and self._current.only_peeked
        self._count.epoch += 1

    def _unfinished(self, progress: Progress) -> Pass[_P] | None:
        current = self._current
        return None if current is None or current.ended or progress.epoch_is_over else current

    def _save(self, progress: Progress, make: Callable[..., _C]) -> State:
        """The place after the last batch that was used. ``make`` adds this front's own fields to it."""
        if self.pending is not None:
            return dataclasses.asdict(self.pending)
        current, count = self._unfinished(progress), dataclasses.asdict(self._count)
        epoch = count.pop("epoch") + (current is None)
        position = current and current.saved_position(progress.unused_batches)
        return dataclasses.asdict(make(epoch=epoch, count=count, position=position))

    def _load(self, saved: _C, conflict: str | None) -> None:
        """Have the next epoch start from ``saved``. ``conflict`` says why its batches would be others."""
        if conflict and saved.position:
            raise ValueError(f"{conflict} Resume with the saved value.")
        self.pending = saved
