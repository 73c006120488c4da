"""What a worker finds out about the user's objects, for the report."""

import contextlib
import io
import itertools
import os
import random
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext._objects import holders, places
from torchdata_ext._objects.digest import whole_digest
from torchdata_ext._objects.holders import Holder
from torchdata_ext._objects.places import Named
from torchdata_ext._report.growth_looks import GrowthLooks
from torchdata_ext._rng import generators
from torchdata_ext._rng.policy import Policy
from torchdata_ext._system import open_files
from torchdata_ext._system.private_pages import PrivatePages

COPIED_BYTES = 32 << 20
_MOST_GENERATORS = 64
_SEARCHED_WORDS, _SEARCHES = 1 << 16, 16  # of a Mersenne Twister, at about 5 ns each
_GLOBALS = (
    ("Python's global generator", "random"),
    ("NumPy's global generator", "np.random"),
    ("torch's global generator", "torch.default_generator"),
)


class Draws(NamedTuple):
    """A generator that one worker has drawn from."""

    slot: int
    name: str
    path: str | None
    kind: str  # the name of its class in a message
    state: int  # a digest, which is equal in workers that draw the same numbers
    goes_on: bool  # it was drawn from after the first batch too


class Seen(NamedTuple):
    """What the looks of one worker have shown, or those of several."""

    grown: tuple[Holder, ...] = ()
    copied: tuple[Holder, ...] = ()
    draws: tuple[Draws, ...] = ()
    shared_files: tuple[str, ...] = ()  # that are read at a position which all workers share

    def plus(self, other: "Seen") -> "Seen":
        grown = {one.name: one for one in sorted(self.grown + other.grown, key=lambda one: one.grown)}
        return Seen(
            holders.worth_naming(grown.values(), lambda one: one.grown),
            self.copied + other.copied,
            self.draws + other.draws,
            tuple(dict.fromkeys(self.shared_files + other.shared_files)),
        )


class _Followed:
    """A generator, from the moment at which it was first seen."""

    def __init__(self, place: Named) -> None:
        self.place, self._seed = place, _seed_of(place.value)
        self._first = self._later = self._state()
        self._twister, self._may_be_reseeded = _twister_of(place.value), False

    def _state(self) -> int:
        return whole_digest(generators.get_state(self.place.value))

    def note_first_batch(self) -> None:
        """A Mersenne Twister keeps no trace of its seed, so its state is searched for after the first."""
        self._later, now = self._state(), _twister_of(self.place.value)
        if self._later != self._first and self._twister is not None and now is not None:
            self._may_be_reseeded = not _leads_to(self._twister, now)

    def draws(self, slot: int) -> Draws | None:
        """None if it is unused, or is known to have been seeded since."""
        now, (name, generator, path, *_) = self._state(), self.place
        if now == self._first or _seed_of(generator) != self._seed:
            return None
        # One that has only drawn more than was searched goes on, and has one state in both workers.
        if self._may_be_reseeded and now == self._later:
            return None
        state = self._later if self._may_be_reseeded else self._first
        kind = next(cls for cls in generators.GENERATORS if isinstance(generator, cls))
        kind_name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
        return Draws(slot, name, path, kind_name, state, now != self._later)


def _seed_of(generator: Any) -> object:
    """A part of the state that seeding changes and drawing does not, if there is one."""
    if isinstance(generator, torch.Generator):
        return generator.initial_seed()
    is_numpys = isinstance(generator, np.random.Generator)
    return generators.get_state(generator)["state"].get("inc") if is_numpys else None


def _twister_of(generator: Any) -> dict[str, Any] | None:
    """Its state as NumPy has it, if it is a Mersenne Twister of Python's or NumPy's."""
    state = generators.get_state(generator)
    if isinstance(generator, random.Random):
        return {"bit_generator": "MT19937", "state": {"key": state[1][:-1], "pos": state[1][-1]}}
    return state if isinstance(state, dict) and state["bit_generator"] == "MT19937" else None


def _leads_to(earlier: Any, later: Any) -> bool:
    bits = np.random.MT19937(0)
    bits.state = later
    wanted = bits.random_raw(4).tobytes()
    bits.state = earlier
    return any(wanted in bits.random_raw(_SEARCHED_WORDS).tobytes() for _ in range(_SEARCHES))


class WorkerLooks:
    """Any worker looks for growth. Only the first two look for the rest, and only when they are asked to."""

    def __init__(
        self, roots: Callable[[], Iterable[Named]], policy: Policy, slot: int, forked: bool, is_alone: bool
    ) -> None:
        self._roots, self._policy, self._slot, self._forked = roots, policy, slot, forked
        self._compares = slot < 2 and not (is_alone or policy.seeds_owned)
        self._growth: GrowthLooks | None = None
        self._generators: dict[int, _Followed] | None = None
        self._files: dict[int, str] = {}
        self._copied: tuple[Holder, ...] = ()
        self._next_copied: int | None = None  # the bytes at which to look for copies

    def begin(self, is_asked: bool) -> None:
        if is_asked and not self._slot and self._next_copied is None:
            self._next_copied = COPIED_BYTES if self._forked else 0
        if is_asked and self._compares and self._growth is None:
            self._generators = {}
            self._find_what_workers_have_alike()

    def after_batch(self, level: int, at_end: bool = False) -> int:
        """Given the worker's memory, return the least at which this wants to be called again."""
        if self._growth is None:
            self._growth = GrowthLooks(level)
            if self._generators is not None:
                for followed in self._generators.values():
                    followed.note_first_batch()
                self._find_what_workers_have_alike()  # some are made on first use
        elif self._growth.is_due(level, at_end):
            self._growth.look(level, self._roots())
        return self._growth.next_level

    def _find_what_workers_have_alike(self) -> None:
        assert self._generators is not None
        pairs = () if self._policy.seeds_globals else zip(_GLOBALS, generators.GLOBALS, strict=True)
        globals_ = (Named(name, generator, path) for (name, path), generator in pairs)
        for place in itertools.chain(globals_, places.data_places(self._roots())):
            value = place.value
            is_followed = id(value) in self._generators or len(self._generators) >= _MOST_GENERATORS
            with contextlib.suppress(Exception):  # such as a closed file
                if issubclass(type(value), io.IOBase) and value.fileno() in open_files.shared:
                    self._files[value.fileno()] = place.name
                elif issubclass(type(value), generators.GENERATORS) and not (is_followed or place.of_pipe):
                    is_global = not generators.is_own(value)
                    if generators.is_on_the_cpu(value) and not (is_global and self._policy.seeds_globals):
                        self._generators[id(value)] = _Followed(place)

    def seen(self, copied: int) -> Seen:
        """``copied`` is what the worker is known to have copied of its parent's memory."""
        if self._next_copied is not None and copied >= self._next_copied:
            self._next_copied = 2 * copied or 1 << 62
            self._look_for_copies()
        draws = (followed.draws(self._slot) for followed in (self._generators or {}).values())
        files = (name for descriptor, name in self._files.items() if _has_moved(descriptor))
        return Seen(
            self._growth.grown if self._growth else (), self._copied, (*filter(None, draws),), (*files,)
        )

    def _look_for_copies(self) -> None:
        private = PrivatePages(holders.LOOK_S)
        grown = {one.name for one in self._growth.grown} if self._growth else ()
        found = (one for one in holders.measure(self._roots(), private).values() if one.name not in grown)
        largest = holders.worth_naming(found, lambda one: one.private_bytes)
        # Objects that are never read still share pages with some that are.
        self._copied = tuple(one for one in largest if one.private_bytes >= largest[0].private_bytes // 3)


def _has_moved(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        return os.lseek(descriptor, 0, os.SEEK_CUR) != open_files.shared[descriptor]
    return False
