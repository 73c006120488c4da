"""What every front does with its epochs: it numbers them, counts their batches, and saves and loads that.

``LoaderEpochs`` and ``GraphEpochs`` add only where an epoch's seeds and items come from.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from torchdata_ext._compat import datasets_compat
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import refuse_inexact
from torchdata_ext._engine.ledger import Ledger, Record
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._epochs import checkpoint, places, ranks
from torchdata_ext._epochs.checkpoint import Checkpoint, Position, State
from torchdata_ext._plan import user_streams
from torchdata_ext._plan.parts import HeadProcess, Policy, Rank
from torchdata_ext._stages.epoch import Epoch

_P = TypeVar("_P", bound=Position)
_C = TypeVar("_C", bound=Checkpoint)
_OTHER_OVERLAP = (
    "The state was saved in the middle of a stream's epoch {0} concurrency, and can only be resumed {0} it. "
    "Change that argument between epochs. Its number may change at any time."
)
_NOT_CARRIED = "The dataset starts without its saved state, because that is from {}."
_MAY_REPEAT = (
    "The stream was left before its end and may go on from there, but the state {}. To start it afresh "
    "although items may be repeated, pass exact_resume=False."
)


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

    @property
    def for_streams(self) -> int:
        return self.for_seeds - (self.peeks - self.peeks_when_seeded)

    def numbered(self, hooks: bool | None, shared: Sequence[int], local: Sequence[int]) -> Epoch:
        """The latest epoch, with these seeds. A peek is not counted as an epoch, unless ``hooks=True``.

        Nor is it for a stream's generators, which ranks may need alike although only one has peeked.
        """
        number = self.epoch if hooks else self.epoch - self.peeks
        return Epoch(number, tuple(shared), tuple(local), stream_number=self.for_streams)


class Pass(Iterator[Any], Generic[_P]):
    """One epoch under way, which counts the batches that it hands over. The loader's iterator owns it."""

    is_replayed = True  # a resumed run makes the earlier batches again, and checks them against a digest
    has_lost_workers = False  # an error has ended those that would have stayed

    def __init__(self, engine: Engine, position: _P, ledger: Ledger | None = None) -> None:
        self.engine, self.position, self.ended = engine, position, False
        self.ledger = ledger or Ledger()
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
        self.ledger.used = self.position.batches = self.position.batches + 1
        return batch

    def saved_position(self, unused_batches: int) -> _P:
        batches = max(0, self.position.batches - (unused_batches if self.engine.plan.in_order else 0))
        if not unused_batches:
            self.engine.take_states()
        return self._position_at(batches, self.ledger.after(batches))

    def _position_at(self, batches: int, record: Record | None) -> _P:
        """Without a record, a resumed run replays the epoch unchecked."""
        plan, known = self.engine.plan, record or Record()
        shards = plan.shards if record and plan.num_shards and not record.lacks_places else None
        failures = [known.failures.total, known.failures.first] if known.failures.total else None
        own: State = {
            "digest": known.digest if self.is_replayed else None,
            "left_out": known.left_out,
            "failures": failures,
            "overlapped": plan.stream_concurrency is not None,
        }
        if plan.replica is not None:  # a stream's snapshot has its later draws, or a replay makes them
            known = known._replace(draws=self.ledger.start.draws)
        return dataclasses.replace(self.position, batches=batches, **own, **places.stored(known, shards))


class Epochs(Generic[_P, _C]):
    """One loader's succession of epochs. A ``DataLoader`` or a reading service owns it."""

    def __init__(self) -> None:
        self.history: list[EpochCounters] = []
        self.pending: _C | None = None  # a checkpoint that the next epoch starts from
        self.inherited_mode: str | None = None  # from a checkpoint, for the rest of the run
        self._current: Pass[_P] | None = None  # the latest epoch
        self._count, self._deferred = EpochCount(), DeferredWarnings()

    def _count_epoch(self) -> None:
        """Number the epoch that starts now."""
        if self.pending is not None:
            self._count = EpochCount(self.pending.epoch, **(self.pending.count or {}))
            return
        self._count.peeks += self._current is not None and self._current.only_peeked
        self._count.epoch += 1

    def _keeps_objects(self, engine: Engine) -> bool:
        """Whether the next epoch has the same copies of the user's objects, as this one leaves them."""
        return engine.settings.keeps_workers or not engine.plan.workers

    def _carried(self) -> Record:
        last = self._current
        if last is None or not self._keeps_objects(last.engine):
            return Record()
        plan = last.engine.plan
        stream = plan.replica or (plan.head_branch if isinstance(plan.head, HeadProcess) else None)
        shards = () if stream is None else plan.shards if plan.replica else [0]
        may_go_on = stream is not None and user_streams.summary(stream.root).may_go_on
        ahead = 0 if last.has_lost_workers else plan.loads_on_by or min(1, plan.workers)
        return last.ledger.carried(shards, may_go_on, ahead, one_stream=plan.replica is None)

    @staticmethod
    def _keep_stream_epochs(position: _P, engine: Engine) -> None:
        """Restore them before the workers begin. One that has given no batch has no state to go by."""
        streams = [
            stream for one in engine.plan.branches for stream in user_streams.of_hugging_face(one.root)
        ]
        for stream, epoch in zip(streams, position.stream_epochs or (), strict=False):
            datasets_compat.go_to_epoch(stream, epoch)
        position.stream_epochs = [stream.epoch for stream in streams] or None

    def _ledger_for(self, position: _P, engine: Engine) -> Ledger:
        """For the epoch that starts now. Workers that have stayed tell it themselves where they stand."""
        saved, plan = self.pending, engine.plan
        if saved is None:
            last = self._current
            takes_over = (
                last is not None and last.has_lost_workers and last.engine.settings == engine.settings
            )
            return Ledger(self._carried() if takes_over or not plan.workers else Record())
        if saved.position is None:
            start = self._carried_by(saved, engine)
        elif saved.position.batches and saved.position.overlapped != bool(plan.stream_concurrency):
            raise ValueError(_OTHER_OVERLAP.format("with" if saved.position.overlapped else "without"))
        else:
            start = places.record_at(position)
        has_other_workers = max(1, saved.workers) != max(1, plan.workers)
        by_worker = plan.head is None and plan.num_shards is None
        if has_other_workers and (start.datasets or (start.places and by_worker)):
            self._drop_states(start, f"num_workers={saved.workers}. Resume with as many", engine)
            start = start._replace(datasets={}, places=start.places if saved.position else {})
        if not self._has_same_draws(saved, plan.workers, plan.policy):
            start = start._replace(draws={})
        # Format version 2 marks so a stream that the last epoch had left early.
        if unknown := [shard for shard, at in start.places.items() if at.snapshot and not at.snapshot.data]:
            problem = _MAY_REPEAT.format("is from a release that did not save where")
            refuse_inexact(problem, plan.policy.exact_resume, self._deferred.warn_once)
            start = start._replace(
                places={**start.places, **{n: start.places[n]._replace(snapshot=None) for n in unknown}}
            )
        return Ledger(start, is_resumed=bool(saved.position or start.places or start.datasets or start.draws))

    @staticmethod
    def _has_same_draws(saved: _C, workers: int, policy: Policy) -> bool:
        """Whether the saved run's workers, with their generators, have their counterparts in this one."""
        return (saved.workers, saved.seeding) == (workers, policy.seeding.value)

    def _carried_by(self, saved: _C, engine: Engine) -> Record:
        start, plan, rank = (
            places.record_of(**saved.carried) if saved.carried else Record(),
            engine.plan,
            ranks.current() or Rank(),
        )
        is_dealt = (
            plan.num_shards and plan.rank.total == rank.total and set(plan.shards) <= start.places.keys()
        )
        if saved.rank == list(rank) or is_dealt or not (start.places or start.datasets):
            return start
        self._drop_states(start, "another rank. Load each rank's own state, or their list", engine)
        return Record(draws=start.draws)

    def _drop_states(self, start: Record, origin: str, engine: Engine) -> None:
        if any(at.before for at in start.places.values()):
            refuse_inexact(
                _MAY_REPEAT.format(f"is from {origin}"),
                engine.plan.policy.exact_resume,
                self._deferred.warn_once,
            )
        else:
            self._deferred.warn(_NOT_CARRIED.format(origin))

    def _unfinished(self, progress: Progress) -> Pass[_P] | None:
        current = self._current
        return None if current is None or current.ended or progress.epoch_is_over else current

    def _save(self, progress: Progress, policy: Policy, make: Callable[..., _C]) -> State:
        """The place after the last batch that was used. ``make`` adds this front's own fields to it."""
        if self.pending is not None:
            return dataclasses.asdict(self.pending)
        current, count = self._unfinished(progress), dataclasses.asdict(self._count)
        epoch = count.pop("epoch") + (current is None)
        position = current and current.saved_position(progress.unused_batches)
        if current is None and self._current is not None:
            self._current.engine.take_states()
        retake = self._current and self._current.ledger.retake
        carried = {} if current else places.stored(retake(self._carried()) if retake else self._carried())
        common = {
            "seeding": policy.seeding.value,
            "rank": list(ranks.current() or Rank()),
            "carried": carried if any(carried.values()) else None,
        }
        return dataclasses.asdict(make(epoch=epoch, count=count, position=position, **common))

    @staticmethod
    def _require_same_shards(saved: _C, num_shards: int | None) -> None:
        if saved.shards != num_shards:
            problem = checkpoint.other_value("num_shards", saved.shards, num_shards)
            raise ValueError(f"{problem} Resume with the saved value, or start without the loader's state.")

    def _load(self, saved: _C, conflict: str | None) -> None:
        """Have the next epoch start from ``saved``. ``conflict`` says why its batches would be others."""
        if conflict and saved.position:
            raise ValueError(f"{conflict} Resume with the saved value.")
        self.pending, self.inherited_mode = saved, saved.mode
