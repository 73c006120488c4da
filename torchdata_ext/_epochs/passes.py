"""One epoch under way, as the caller sees it."""

import dataclasses
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torchdata_ext._compat.torch_compat import TorchIterator
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.plan_interface import EpochStart
from torchdata_ext._epochs.ranks import Ranks
from torchdata_ext._plan.plan import Plan
from torchdata_ext._state import places
from torchdata_ext._state.checkpoint import Fields, Position
from torchdata_ext._state.cursor import OnReplay
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Delivered, Ledger
from torchdata_ext._transport import nesting

_P = TypeVar("_P", bound=Position)


class Pass(Iterator[Any], Generic[_P]):
    """Counts the batches that it hands over. The loader's iterator owns it, or a service's epochs do."""

    is_replayed = True  # a resumed run makes the earlier batches again, and checks them against a digest
    has_lost_workers = False  # an error has ended those that would have stayed
    own_group: Ranks | None = None  # of the ranks that end it together, if that lasts only for this epoch
    torch_iterator: TorchIterator | None = None  # what draws the seeds of its workers, if torch does

    def __init__(
        self, engine: Engine[Plan], position: _P, ledger: Ledger, begin_early: Callable[["Pass[_P]"], None]
    ) -> None:
        """``begin_early`` is the owner's method that starts the next epoch from a guess."""
        self.engine, self.position, self.ledger, self.ended = engine, position, ledger, False
        self.batches: Iterator[Any] = iter(())  # the engine's, or what the front has made of them
        self.start: EpochStart | None = None
        self._begin_early = weakref.WeakMethod(begin_early)
        self._guesses = engine.settings.between_epochs == "prefetch"

    def begin(self, epoch: Epoch, on_replay: OnReplay = lambda _: None) -> None:
        self.start = self.engine.begin(epoch, self.ledger, on_replay=on_replay)
        self.batches = self.engine.batches()

    # ---- batches

    def __next__(self) -> Any:
        """The next batch, or a ``FailedBatch`` in its place."""
        if self._guesses:  # first, so that an interrupt in it loses no batch
            self._guess_next()
        try:
            return self._next()
        except StopIteration:
            self.ended = True
            self._guess_next()
            raise
        except RecursionError as error:
            nesting.explained(error)
            raise

    def _next(self) -> Any:
        """``SampledPass`` replaces this. What holds for every pass goes into ``__next__``."""
        if self.ended:
            raise StopIteration
        batch = next(self.batches)
        self.ledger.used = self.position.batches = self.position.batches + 1
        return batch

    def _guess_next(self) -> None:
        is_latest = self.start is not None and self.start is self.engine.current
        if is_latest and not self.only_peeked and self.engine.wants_guess():
            begin_early = self._begin_early()
            if begin_early is not None:
                begin_early(self)

    def on_device(self, batch: Any) -> Any:
        try:
            return batch if self.engine.uploads else devices.moved(batch, self.engine.settings.device)
        except RecursionError as error:
            nesting.explained(error)
            raise

    # ---- where it stands

    @property
    def only_peeked(self) -> bool:
        return not self.ended and self.position.is_only_a_peek

    @property
    def handed(self) -> int:
        """The batches that the caller has got."""
        return self.position.batches

    @property
    def entries_read(self) -> int:
        return self.position.batches

    def save(self, unused: int) -> _P:
        """The position before this many of the last batches."""
        batches = max(0, self.position.batches - unused)
        if not unused:
            self.engine.take_states()
        return self._position_at(batches, self.ledger.after(batches))

    def _position_at(self, batches: int, delivered: Delivered | None) -> _P:
        """Without ``delivered``, a resumed run replays the epoch unchecked."""
        plan, known = self.engine.plan, delivered or Delivered()
        shards = plan.shards if delivered and plan.num_shards and not delivered.lacks_places else None
        failures = [known.failures.total, known.failures.first] if known.failures.total else None
        own: Fields = {
            "digest": known.digest if self.is_replayed else None,
            "left_out": known.left_out,
            "failures": failures,
            "overlapped": plan.stream_concurrency is not None,
        }
        if plan.replica is not None:  # a stream's snapshot has its later draws, or a replay makes them
            known = known._replace(draws=self.ledger.start.draws)
        return dataclasses.replace(self.position, batches=batches, **own, **places.stored(known, shards))

    # ---- the end

    def drop_iterators(self) -> None:
        """Drop those of the user's that the pass holds itself."""

    def stop(self, keep_workers: bool) -> None:
        if self.own_group is not None and not self.engine.detached:
            self.own_group.close()
        if not keep_workers:
            self.drop_iterators()
            self.engine.close()
        elif self.engine.current is self.start:
            self.engine.end()
