"""The state and the failures of a source that is read ahead, which must count only as its items are used."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.resumable import open_source
from torchdata_ext._rng import draws
from torchdata_ext._state import failures
from torchdata_ext._state.snapshots import NotYet, Pacer, Unsavable
from torchdata_ext._state.sources import Keeper, SavableItems


class Prefetched(NamedTuple):
    item: Any
    state: bytes | Unsavable | None  # of the source, just after this item
    failures: failures.HeldFailures
    is_item: bool = True  # the last entry has none

    @property
    def nbytes(self) -> int:
        return len(self.state) if type(self.state) is bytes else 0


class Ahead(NotUserData):
    """One pass of a ``bounded_prefetch``: its thread iterates this, and its consumer calls the rest."""

    def __init__(self, source: Pipe, saved: Any, keeper: Keeper) -> None:
        self._pipe, self._keeper, self._own_keeper = source, keeper, keeper.ahead()
        self._saved: Any = None  # the source's latest state
        self._since = 0  # the items given after that
        # The user's generators that the source draws from, as that state has them. The thread is further on.
        self._draws: draws.States = {}
        # A resumed pass may take its first item from a buffer, which hides that the source draws.
        self.may_read_ahead = True
        if saved:
            self._saved, self._since, *rest = saved
            if rest:  # an older state has only those two
                self._draws, self.may_read_ahead = dict(rest[0]), rest[1]
        self._drawn = set(self._draws)
        self._state: bytes | Unsavable | None = None
        self._finished = dict(keeper.finished)
        self._source: SavableItems | None = None
        self._has_begun = False
        self.in_lockstep = True  # the thread works only while the consumer waits, so the source can be asked

    def __iter__(self) -> Iterator[Prefetched]:
        try:
            yield from self._entries()
        finally:
            self._source = None  # so that it is closed by the thread that has opened it

    def _entries(self) -> Iterator[Prefetched]:
        self._has_begun = True
        held, pacer = failures.hold_in_this_thread(), Pacer(cheap_is_free=False)
        draws.restore(self._draws if self.may_read_ahead else {}, self._keeper.generators)
        watch = draws.DrawWatch(self._keeper.generators)
        self._source = source = open_source(self._pipe, self._saved, self._own_keeper)
        for _ in itertools.islice(source.items, self._since):
            held.clear()
        can_save = is_first = True
        for item in source.items:
            if is_first:
                self._drawn.update(number for number in watch.moved() if number not in draws.COMMON)
            state = self._paced(pacer) if can_save and (is_first or not self.in_lockstep) else None
            if type(state) is Unsavable:
                can_save = False
            is_first = False
            yield Prefetched(item, state, failures.taken(held))
            del item
        state = self._paced(Pacer()) if can_save else None
        yield Prefetched(None, state, failures.taken(held), is_item=False)

    def _take_state(self) -> bytes:
        assert self._source is not None
        saved = self._source.save()
        return pickle.dumps((saved, self._own_keeper.finished, draws.states((), self._keeper.generators)), 4)

    def _paced(self, pacer: Pacer) -> bytes | Unsavable | None:
        try:
            return pacer.take(self._take_state)
        except NotYet:
            return None
        except Unsavable as error:
            return Unsavable(str(error))

    def arrive(self, entry: Prefetched) -> bool:
        """Count an entry that the consumer has taken, and say whether it has an item."""
        if entry.state is not None:
            self._state, self._since = entry.state, 0
        elif entry.is_item:
            self._since += 1
        if not entry.is_item:
            self.in_lockstep = False
            self._pass_on(self._own_keeper.finished)
        failures.release(entry.failures)
        return entry.is_item

    def _pass_on(self, finished: dict[int, bytes]) -> None:
        for number in self._finished.keys() - finished.keys():
            self._keeper.finished.pop(number, None)
        self._keeper.finished.update(finished.items() - self._finished.items())
        self._finished = dict(finished)

    def save(self) -> Any:
        if self.in_lockstep and self._source is not None:
            self._state, self._since = self._take_state(), 0
        if isinstance(self._state, Unsavable):
            raise Unsavable(str(self._state))
        if self._state is not None:
            self._saved, finished, states = pickle.loads(self._state)
            self._draws = {number: states[number] for number in self._drawn}
            self._pass_on(finished)
        elif self._has_begun and self._saved is None:
            raise NotYet("bounded_prefetch has only begun")
        return self._saved, self._since, self._draws, self.may_read_ahead
