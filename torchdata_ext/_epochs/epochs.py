"""What every front does with its epochs: it numbers them, counts their batches, and saves and loads that.

``LoaderEpochs`` and ``GraphEpochs`` add only where an epoch's seeds and items come from.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar, cast

from torchdata_ext._compat import datasets_compat
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import rank_states, ranks
from torchdata_ext._epochs.passes import Pass
from torchdata_ext._pipes import user_streams
from torchdata_ext._plan.plan import Plan
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Counters
from torchdata_ext._rng.policy import Policy
from torchdata_ext._state import checkpoint, places
from torchdata_ext._state.checkpoint import Checkpoint, Fields, Position
from torchdata_ext._state.cursor import Warn, refuse_inexact
from torchdata_ext._state.epoch import Epoch, Rank
from torchdata_ext._state.ledger import Delivered, Ledger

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


class TrainerProgress(NamedTuple):
    """What a trainer that saves a checkpoint knows, and the loader does not."""

    epoch_is_over: bool | None = None  # if it is not, a pass that has run out is saved at its end
    unused_batches: int = 0  # it has taken at least these from a pass that goes on, and not trained on them
    unused_at_end: int = 0  # likewise from a pass that has run out
    used_batches: int | None = None  # it has trained on at most these of the pass
    trainer_epoch: int | None = None  # its own number for the epoch to resume with

    def unused_of(self, current: Pass[_P]) -> int:
        least = self.unused_at_end if current.ended else self.unused_batches
        return least if self.used_batches is None else max(least, current.handed - self.used_batches)


@dataclasses.dataclass
class Numbering:
    """The numbers of a loader's latest epoch. ``Epochs`` owns it, and a checkpoint stores its fields."""

    epoch: int = -1
    peeks: int = 0  # earlier passes that took at most the first batch, as ``next(iter(loader))`` does
    seeded_at: int = 0  # the epoch from which the base seed counts
    peeks_when_seeded: int = 0

    def restart_seeds(self, number: int) -> None:
        """Seed the latest epoch as a new loader would seed a first epoch of this number."""
        self.seeded_at, self.peeks_when_seeded = self.epoch - number, self.peeks

    def following(self) -> Numbering:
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


class Epochs(abc.ABC, Generic[_P, _C]):
    """One loader's succession of epochs."""

    def __init__(self) -> None:
        self.history: list[Counters] = []
        self.pending: _C | None = None  # a checkpoint that the next epoch starts from
        self.inherited_mode: str | None = None  # from a checkpoint, for the rest of the run
        self._current: Pass[_P] | None = None  # the latest epoch
        self._stated_length: int | None = None
        self._count, self._deferred = Numbering(), DeferredWarnings()

    def note_length(self, batches: int) -> int:
        """The program has asked for it. It holds for the epoch that is running, or else for the next."""
        if self.history and self.history[-1].ended is None:
            self.history[-1].clues.stated_length = batches
        else:
            self._stated_length = batches
        return batches

    def _pass_on_length(self) -> None:
        self.history[-1].clues.stated_length, self._stated_length = self._stated_length, None

    def _count_epoch(self) -> None:
        """Number the epoch that starts now."""
        if self.pending is not None:
            self._count = Numbering(self.pending.epoch, **(self.pending.count or {}))
            return
        self._count.peeks += self._current is not None and self._current.only_peeked
        self._count.epoch += 1

    def _keeps_objects(self, engine: Engine[Plan]) -> bool:
        """Whether the next epoch has the same copies of the user's objects, as this one leaves them."""
        return engine.settings.keeps_workers or not engine.plan.workers

    def _carried(self) -> Delivered:
        last = self._current
        if last is None or not self._keeps_objects(last.engine):
            return Delivered()
        plan = last.engine.plan
        shards = () if plan.stream is None else plan.shards if plan.replica else [0]
        after_break = plan.loads_on_by * (1 if plan.replica else plan.workers)
        ahead = 0 if last.has_lost_workers else after_break or min(1, plan.workers)
        return last.ledger.carried(shards, plan.may_go_on, ahead, one_stream=plan.replica is None)

    @staticmethod
    def _keep_stream_epochs(position: _P, engine: Engine[Plan]) -> None:
        """Restore them before the workers begin. One that has given no batch has no state to go by."""
        streams = [
            stream for one in engine.plan.branches for stream in user_streams.of_hugging_face(one.root)
        ]
        for stream, epoch in zip(streams, position.stream_epochs or (), strict=False):
            datasets_compat.go_to_epoch(stream, epoch)
        position.stream_epochs = [stream.epoch for stream in streams] or None

    def _ledger_for(self, position: _P, engine: Engine[Plan]) -> Ledger:
        """For the epoch that starts now. Workers that have stayed tell it themselves where they stand."""
        saved, plan = self.pending, engine.plan
        if saved is None:
            last = self._current
            takes_over = (
                last is not None and last.has_lost_workers and last.engine.settings == engine.settings
            )
            return Ledger(self._carried() if takes_over or not plan.workers else Delivered())
        if saved.position is None:
            start = self._carried_by(saved, engine)
        elif saved.position.batches and saved.position.overlapped != bool(plan.stream_concurrency):
            raise ValueError(_OTHER_OVERLAP.format("with" if saved.position.overlapped else "without"))
        else:
            start = places.at_position(position)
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
        return (saved.workers, saved.seeding) == (workers, policy.seeding)

    def _carried_by(self, saved: _C, engine: Engine[Plan]) -> Delivered:
        start = places.from_stored(**saved.carried) if saved.carried else Delivered()
        plan, rank = engine.plan, ranks.own()
        is_dealt = (
            plan.num_shards and plan.rank.total == rank.total and set(plan.shards) <= start.places.keys()
        )
        if saved.rank == list(rank) or is_dealt or not (start.places or start.datasets):
            return start
        self._drop_states(start, "another rank. Load each rank's own state, or their list", engine)
        return Delivered(draws=start.draws)

    def _drop_states(self, start: Delivered, origin: str, engine: Engine[Plan]) -> None:
        if any(at.before for at in start.places.values()):
            refuse_inexact(
                _MAY_REPEAT.format(f"is from {origin}"),
                engine.plan.policy.exact_resume,
                self._deferred.warn_once,
            )
        else:
            self._deferred.warn(_NOT_CARRIED.format(origin))

    def _unfinished(self, progress: TrainerProgress) -> Pass[_P] | None:
        current, is_over = self._current, progress.epoch_is_over
        if current is not None and is_over is None:
            is_over = current.ended
        return None if is_over else current

    def _common_fields(self, progress: TrainerProgress, policy: Policy) -> Fields:
        """Those of every ``Checkpoint`` that say where the last batch that was used has left the loader."""
        current, count = self._unfinished(progress), dataclasses.asdict(self._count)
        epoch = count.pop("epoch") + (current is None)
        position = current and current.save(progress.unused_of(current))
        carried: Fields = {}
        if current is None and self._current is not None:
            count["peeks"] += self._current.only_peeked
            self._current.engine.take_states()
            carried = places.stored(self._current.ledger.retake(self._carried()))
        return {
            "epoch": epoch,
            "count": count,
            "position": position,
            "seeding": policy.seeding,
            "rank": list(ranks.own()),
            "carried": carried if any(carried.values()) else None,
        }

    # ---- loading a checkpoint

    def _load(self, every: Sequence[_C], signature: list[str], settings: Settings) -> _C:
        """Have the next epoch start from one checkpoint, or from those of all ranks. Return what it takes."""
        for saved in every:
            checkpoint.require_fit(saved, signature, settings.num_shards, settings.passed_mode)
        saved = rank_states.one_of(every)
        if saved.position and saved.shards and self._knows_share(settings):
            self._for_this_rank(cast(_P, saved.position), settings, lambda *_: None)  # so that it raises now
        saved, conflict = self._adapted(saved, settings)
        if conflict and saved.position:
            raise ValueError(f"{conflict} Resume with the saved value.")
        self.pending, self.inherited_mode = saved, saved.mode
        return saved

    def _resumed_position(self, settings: Settings) -> _P | None:
        """That of the epoch which starts now, if the checkpoint is from its middle."""
        if self.pending is None or self.pending.position is None:
            return None
        return self._for_this_rank(cast(_P, self.pending.position), settings, self._deferred.warn_once)

    def _for_this_rank(self, saved: _P, settings: Settings, warn: Warn) -> _P:
        rank, shards = self._share(settings)
        if saved.ranks != rank.total and shards is None:
            saved = self._with_other_world_size(
                saved, checkpoint.other_value("world size", saved.ranks, rank.total)
            )
        own = copy.deepcopy(rank_states.for_rank(saved, rank, shards, settings.exact_resume, warn))
        if saved.rank != rank.number:
            self._forget_other_rank(own, saved.rank, settings, warn)
        return own

    # ---- what a front defines

    @abc.abstractmethod
    def _share(self, settings: Settings) -> tuple[Rank, range | None]:
        """This process's rank, and the shards that it is dealt, if any are."""

    def _knows_share(self, settings: Settings) -> bool:
        """False while a process group that will decide it has yet to come up."""
        return ranks.current() is not None or not settings.distributed

    @abc.abstractmethod
    def _adapted(self, saved: _C, settings: Settings) -> tuple[_C, str | None]:
        """The checkpoint as this loader takes it, and why its batches would be others, if they would."""

    def _with_other_world_size(self, saved: _P, problem: str) -> _P:
        raise ValueError(f"{problem} Resume with the saved one, or from the end of an epoch.")

    def _forget_other_rank(self, position: _P, rank: int, settings: Settings, warn: Warn) -> None:
        """Drop the front's own fields that hold only for the rank which has saved them."""
