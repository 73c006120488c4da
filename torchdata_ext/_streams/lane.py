"""What all lanes share: a new copy of one is brought to a place by making results again, and is checked."""

import abc
from typing import Any

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._rng import draws
from torchdata_ext._rng.policy import Policy
from torchdata_ext._samples.stages import raised_here
from torchdata_ext._state.cursor import END, Cursor, OnReplay, Warn
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Place
from torchdata_ext._transport.row_batch import RowBatch


class Lane(Cursor):
    """One copy of the user's code, which makes an epoch's results one after another."""

    def __init__(self, shard: int, policy: Policy, warn: Warn) -> None:
        super().__init__(policy.exact_resume, warn)
        self.shard, self._policy = shard, policy
        self._first_error: Raised | None = None  # of a replay
        self.results, self.ended = 0, True
        self._is_in_place: bool | None = None  # whether its objects are as the last epoch has left them
        self._behind: tuple[Epoch, Place] | None = None  # what it is yet to catch up with
        self._draws: draws.WorkerDraws | None = None

    def _follow_draws(self) -> None:
        """In a worker, once it is set up."""
        self._draws = draws.WorkerDraws() if self._policy.as_torch else None

    @abc.abstractmethod
    def _open(self, epoch: Epoch, place: Place, in_place: bool) -> None:
        """Begin a pass at the place's snapshot, or else at its start."""

    @abc.abstractmethod
    def _again(self, place: Place, number: int) -> Any:
        """Make this result again, or give ``END``."""

    def _leave(self) -> None:
        """End the pass."""

    def _try_from_origin(self) -> bool:
        """Whether the objects can be, and now are, as if no snapshot had been loaded."""
        return False

    def seek(self, epoch: Epoch, place: Place, has_last_state: bool = False) -> None:
        """Begin an epoch at a place. Any replay is left for ``catch_up``, since it may take long.

        ``has_last_state`` says that even new objects are as the last epoch has left them.
        """
        in_place = has_last_state if self._is_in_place is None else self._is_in_place
        self._is_in_place = True
        self.results, self.ended = place.results, place.ended
        if not in_place:
            draws.load(place.draws)
        if self._draws is not None:  # the account of an epoch that was left early may lack them
            self._draws.tell_again()
        if in_place or place.snapshot or place.ended:
            place = place._replace(before=())
        if not place.before:
            self._open(epoch, place, in_place)
        self._behind = (epoch, place) if place.before or place.replayed else None

    def catch_up(self, on_replay: OnReplay = lambda _: None) -> None:
        """Make the results again that lie between the snapshot and the place."""
        if self._behind is None:
            return
        epoch, place = self._behind
        is_same = self._reach(epoch, place, on_replay)
        if not is_same and self._try_from_origin():
            is_same = self._reach(epoch, place.from_origin(), on_replay, opens=True)
        if not is_same:
            self._refuse(epoch)
        self._behind = None

    def _reach(
        self, epoch: Epoch, place: Place, on_replay: OnReplay, opens: bool = False, in_place: bool = False
    ) -> bool:
        for earlier, its_epoch in () if place.snapshot else place.before:
            past = (its_epoch or epoch._replace(updates=()))._replace(is_past=True)
            if not in_place:
                draws.load(earlier.draws)
            if not self._reach(past, earlier, on_replay, opens=True, in_place=in_place):
                return False
            if earlier.ended or not earlier.replayed:  # the objects get their states with a result
                self._again(earlier, earlier.results)
            self._leave()
            opens = in_place = True
        if opens:
            self._open(epoch, place, in_place)
        return self._replay(place, on_replay)

    def _make_again(self, place: Place, number: int) -> bool:
        result = self._again(place, number)
        if type(result) is RowBatch:
            result.close()
        elif type(result) is Raised and number == place.replayed.start > 0:
            self._first_error = result
        return result is not END

    def _replay(self, place: Place, on_replay: OnReplay = lambda _: None) -> bool:
        """The objects get their states with the first result, so its error may say why the rest differ."""
        try:
            is_same = super()._replay(place, on_replay)
            if self._first_error and not is_same:
                raise raised_here(self._first_error.take())
            return is_same
        finally:
            self._first_error = None

    def _drawn(self) -> tuple[int, bytes] | None:
        news = self._draws and self._draws.news()
        return (self.shard, news) if news else None
