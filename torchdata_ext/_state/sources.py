"""One pass over an object that has the state protocol, or whose iterator has it.

The order of the calls is that of torchdata's ``StatefulDataLoader``: the object's ``load_state_dict``, then
``iter``, then the iterator's ``load_state_dict``. An object that is its own iterator gets only the last.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchdata_ext._borrowing import Kept
from torchdata_ext._compat import datasets_compat
from torchdata_ext._rng import draws, generators
from torchdata_ext._state import snapshots
from torchdata_ext._state.snapshots import Unsavable, has_state
from torchdata_ext._transport import worker_lock

_ENDED = "ended"  # in the place of a saved state
_WATCHED = 16  # items, which tell the draws of a pass's start from those of each item


class SavableItems(NamedTuple):
    """A pass's items, and a function that says where it stands between two of them, in built-in types."""

    items: Iterator[Any]
    save: Callable[[], Any]


def may_have_state(iterable: object) -> bool:
    """Whether its iterator has any shows only once that is made."""
    return has_state(iterable) or not inspect.isgeneratorfunction(getattr(type(iterable), "__iter__", None))


class Keeper:
    """What all the pipes of one stream share, from pass to pass."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes  # of a pipe's buffer, beyond which it is not saved
        self.objects: Sequence[Any] = ()  # a state knows each by its place here
        self.finished: dict[int, bytes] = {}  # the states in which their last passes have left them
        self.spent: set[int] = set()  # they have been given such a state, and have not been read since
        self.findings: set[str] = set()
        self.generators: Sequence[Any] = ()  # the user's, which are saved beside the pipes
        self.opens_at_once = False  # as torch does without workers: ``iter()`` may draw from the generators

    def number_of(self, obj: object) -> int:
        """-1 for one that lasts for a single pass."""
        return next((number for number, other in enumerate(self.objects) if other is obj), -1)

    def restore(self, finished: dict[int, bytes]) -> None:
        self.finished.update(finished)
        for number, frozen in finished.items():
            snapshots.load(self.objects[number], frozen)
            self.spent.add(number)

    def ahead(self) -> Keeper:
        """For pipes that run ahead of their reader, whose sources end before it sees that."""
        twin = copy.copy(self)
        twin.finished = dict(self.finished)
        return twin

    def check_size(self, nbytes: int, pipe: str) -> None:
        if nbytes > self.most_bytes:
            raise Unsavable(f"the buffer of {pipe} holds more than {self.most_bytes >> 20} MiB")


# What a ``Source`` may add to its keeper's findings.
HAS_STATE = "an object of the user's has the protocol"
DOUBTFUL = "a source draws for each item, which hides whether it also draws its order at the start"
LOSES_BUFFER = "a state leaves out a shuffle buffer"


def _result_of(function: Callable[[], Any]) -> Iterator[Any]:
    """An iterator that calls the function once. Unlike a generator, it lets a StopIteration through."""
    return itertools.starmap(function, [()])


class Source:
    """An iterable that stands for ``owner`` in one pass, which begins at a saved place if there is one."""

    def __init__(self, owner: Any, saved: Any, keeper: Keeper, watches_draws: bool = True) -> None:
        self._owner, self._saved, self._keeper = owner, saved, keeper
        self._number, self._watches_draws = keeper.number_of(owner), watches_draws
        self._items: Any = None
        self.on_end: Callable[[Any], None] = lambda _: None  # gets the iterator before that is dropped
        self._ended, self._count = saved == _ENDED, 0
        self._at_start: draws.States = {}  # of the generators that it drew from up to its first item
        self._drawn_later: set[int] = set()
        self._hubs = datasets_compat.streams_in(owner)
        self._is_loaded = self._is_spent = False
        self._began_with: tuple[draws.DrawWatch | None, draws.States] | None = None
        if keeper.opens_at_once and saved is None and self._number not in keeper.spent:
            self._began_with = self._draws_now()
            self.open()

    def _draws_now(self) -> tuple[draws.DrawWatch | None, draws.States]:
        return (draws.DrawWatch(), draws.states(draws.COMMON)) if self._watches_draws else (None, {})

    def savable_items(self) -> SavableItems:
        return SavableItems(iter(self), self.save)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator, which an item's exception would end although the owner's iterator can go on.
        return itertools.chain.from_iterable(self._phases())

    def _phases(self) -> Iterator[Iterator[Any]]:
        if self._ended:
            return
        try:
            yield _result_of(self._first)
            while self._at_start and self._count < _WATCHED and not self._ended:
                yield _result_of(self._watched)
            if not self._ended and self._items is not None:
                yield map(next, itertools.repeat(self._items))
        finally:
            self._forget_loaded_states()
        self._ended = True
        with contextlib.suppress(Unsavable):
            if self._number >= 0 and (frozen := snapshots.frozen_state_of(self._owner)):
                self._keeper.finished[self._number] = frozen
        self.on_end(self._items)
        self._items = None

    def _forget_loaded_states(self) -> None:
        for stream in self._hubs if self._is_loaded else ():
            datasets_compat.forget_loaded_state(stream)

    def _next(self) -> Any:
        self._count += 1
        try:
            return next(self._items)
        except StopIteration:
            self._ended = True
            raise

    def open(self) -> None:
        """Make the owner's iterator now, instead of when its first item is wanted."""
        if self._items is not None or self._ended:
            return
        keeper, (own, of_iterator, *_) = self._keeper, self._saved or (None, None)
        self._is_spent = self._number in keeper.spent and self._saved is None
        self._is_loaded = self._is_spent or self._saved is not None
        keeper.spent.discard(self._number)
        keeper.finished.pop(self._number, None)
        snapshots.load(self._owner, own)
        for stream in self._hubs:
            if self._saved is not None:
                with worker_lock.held():
                    datasets_compat.follow_loaded_epoch(stream)
            if datasets_compat.shuffles_in_a_buffer(stream):
                keeper.findings.add(LOSES_BUFFER)
        self._items = iter(self._owner)
        snapshots.load(self._items, of_iterator)

    def _first(self) -> Any:
        if self._saved is not None:
            return self._first_after(*self._saved[2:])
        watch, at_start = self._began_with or self._draws_now()
        try:
            own = filter(generators.is_own, getattr(self._owner, "__dict__", {}).values())
            untouched = generators.SavedStates(list(own)) if self._number in self._keeper.spent else None
            self.open()
            if self._is_spent:  # it may take the state of its last pass's end for a place to go on from
                with contextlib.suppress(StopIteration):
                    return self._next()
                self._forget_loaded_states()
                if untouched is not None:
                    untouched.restore()
                self._ended, self._items = False, iter(self._owner)
            return self._next()
        finally:
            moved = watch.moved() if watch else []
            self._at_start = {number: at_start[number] for number in moved}

    def _first_after(self, at_start: draws.States, drawn_later: Sequence[int], count: int) -> Any:
        """Give the start its random numbers again, since a shuffle there must come out as it did."""
        self._at_start, self._drawn_later, self._count = at_start, set(drawn_later), count
        again = {number: state for number, state in at_start.items() if not self._is_doubtful(number)}
        with Kept(functools.partial(draws.restore, draws.states(again))):
            draws.restore(again)
            self.open()
            return self._next()

    def _watched(self) -> Any:
        watch = draws.DrawWatch()
        try:
            return self._next()
        finally:
            self._drawn_later.update(watch.moved())

    def _is_doubtful(self, generator: int) -> bool:
        return generator in self._drawn_later or self._count < 2

    def save(self) -> Any:
        if self._ended or self._items is None:
            return _ENDED if self._ended else self._saved
        own = None if self._items is self._owner else snapshots.frozen_state_of(self._owner)
        of_iterator = snapshots.frozen_state_of(self._items)
        if own is None and of_iterator is None:
            raise Unsavable(f"{type(self._owner).__name__} has no state_dict() and load_state_dict()")
        self._keeper.findings.add(HAS_STATE)
        if any(map(self._is_doubtful, self._at_start)):
            self._keeper.findings.add(DOUBTFUL)
        return own, of_iterator, self._at_start, tuple(self._drawn_later), self._count
