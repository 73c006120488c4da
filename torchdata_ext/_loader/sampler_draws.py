"""The random generators that a sampler draws from, saved and put back so that it can be replayed.

A resumed sampler reads its earlier entries again on private copies of them. It then goes on with the real
ones, which others may share. Its own are set to where they were at the save. The global ones are the
caller's, so it stays on their copies unless the caller has restored them.

A sampler that draws from a global generator in mid-epoch finds it wherever training has left it. Those
states are saved too, each with the number of the entry that it was used for. A stream that torch's seeding
reads in the calling process is replayed in the same way.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from torchdata_ext._borrowing import Borrowing, Kept, PutBack, guarded
from torchdata_ext._loader import torch_samplers
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._rng import generators
from torchdata_ext._rng.generators import GLOBALS, AnyGenerator, State, get_state, set_state, state_bytes
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Position, SavedDraws
from torchdata_ext._state.ledger import Ledger

_T = TypeVar("_T")
_NAMES = "python", "numpy", "torch"
_MOST_UNUSED = 4  # batches that a trainer has taken beyond the place that it saves
_MOST_LATE_STATES = 512  # of about 3 KB each. A replay that needs more differs, and is refused


class SamplerDraws(Borrowing):
    """A sampler's generators, which the loader's epochs own. Every use of the sampler is ``with`` this."""

    def __init__(self, owners: Sequence[object] = (), dataset: object = None) -> None:
        """``owners`` are the loader's generator and its samplers."""
        self._owners, self._dataset = owners, dataset
        self._own: dict[str, AnyGenerator] = {}
        self._generators: dict[str, AnyGenerator] = dict(zip(_NAMES, GLOBALS, strict=True))
        self._of_dataset: set[str] = set()  # samples may draw from these too, and must find them untouched
        samplers = [sampler for sampler in owners[1:] if sampler is not None]
        if all(map(torch_samplers.draws_only_at_first, samplers)):
            found = (*owners[:1], *map(torch_samplers.generator_of, owners[1:]))
            self._add({f"generator {n}": one for n, one in enumerate(found) if generators.is_own(one)})
        else:
            self._search()
        self._used = set(_NAMES)
        self._at_start: dict[str, State] = {}
        self._copies: dict[str, State] = {}
        self._copies_last_for: int | None = None  # while torch's initial seed is this; None for one epoch
        self._late: dict[str, dict[str, Callable[[], str]]] = {}  # encoded states, by the entry's number
        self._left_at: list[object] = []  # where a replay would find each global generator
        self._reads = 0  # in this epoch, with that of the sampler's end and those of the run that is resumed
        self._real_from: int | None = None  # the entry from which a resumed epoch needs no copies of these:
        self._restored: set[str] = set()  # the real generators that are as the saved run had left them
        self._own_after_start: dict[str, bytes] = {}  # until the first entry is read
        self.has_drawn = False  # the latest ``read`` has moved a global generator

    def _add(self, named: dict[str, Any]) -> None:
        known = set(map(id, self._own.values()))
        for name, generator in named.items():
            self._generators[name] = generator
            if id(generator) not in known:
                known.add(id(generator))
                self._own[name] = generator

    def _search(self) -> None:
        """Find all that a sampler can reach. Checkpoints know each by its number in this order."""
        named = {
            f"{n} {type(g).__name__}": g for n, g in enumerate(UserObjectScan(self._owners).all_generators)
        }
        apart = set(map(id, UserObjectScan(self._owners, without=[self._dataset]).all_generators))
        self._of_dataset = {name for name, generator in named.items() if id(generator) not in apart}
        self._add(named)

    def _how_to_put_back(self) -> PutBack:
        return functools.partial(self._set, self._states_of(self._copies))

    def _take(self) -> None:
        self._set(self._copies)

    def _before_putting_back(self) -> None:
        self._copies = self._states_of(self._copies)

    def _set(self, states: dict[str, State]) -> None:
        for name, state in states.items():
            set_state(self._generators[name], state)

    def _states_of(self, names: Iterable[str]) -> dict[str, State]:
        return {name: get_state(self._generators[name]) for name in names}

    def _states(self) -> dict[str, State]:
        with self:
            return self._states_of(self._generators)

    @guarded
    def rehearse(self, read: Callable[[], _T]) -> _T:
        """Return ``read()``, and leave all the sampler's generators as they were."""
        with self, Kept(generators.SavedStates(list(self._own.values())).restore):
            return read()

    def before_epoch(self, resumed: bool) -> None:
        if not resumed:
            self._end_replay()
            self._late, self._reads = {}, 0
            if self._copies_last_for != torch.initial_seed():
                self._leave_globals()
        self._at_start, self._left_at, self._own_after_start = self._states(), [], {}

    def forget_copies(self) -> None:
        """The caller has seeded the real generators, and means the sampler to follow them."""
        self._copies = {}

    def _end_replay(self) -> None:
        if self._restored.intersection(_NAMES):
            self._left_at = [None] * len(_NAMES)
        self._copies = {name: state for name, state in self._copies.items() if name not in self._restored}
        self._real_from, self._restored = None, set()

    def after_replay_of_stream(self) -> None:
        """Its later batches draw from the real generators, even if the caller has not restored them."""
        if self._real_from is None or not self._restored.intersection(_NAMES):
            self._restored.update(_NAMES)
            self._end_replay()

    def _leave_globals(self) -> None:
        self._copies = {name: state for name, state in self._copies.items() if name in self._of_dataset}

    def after_start(self, only_the_sampler_draws: bool = True) -> None:
        """Call this before the caller's code runs again."""
        with self:
            self._left_at = self._left_at or list(generators.SavedStates().marks())
            moved = {name for name in _NAMES if self._has_moved(name)}
        self._own_after_start = {name: state_bytes(get_state(one)) for name, one in self._own.items()}
        self._used = {*moved, *(name for late in self._late.values() for name in late)}
        self._used.update(() if only_the_sampler_draws else _NAMES)

    def _has_moved(self, name: str) -> bool:
        return state_bytes(get_state(self._generators[name])) != state_bytes(self._at_start[name])

    def read(self, read: Callable[[], Any], number: int, may_draw: bool) -> Any:
        """Return ``read()``, which takes the sampler's entry of this number."""
        self.has_drawn = False
        if number >= self._reads:
            self._reads = number + 1
        if self._real_from is not None and number >= self._real_from:
            self._end_replay()
        if self._copies:
            return self._read_on_copies(read, number)
        return self._read_watched(read, number) if may_draw else read()

    @guarded
    def _read_on_copies(self, read: Callable[[], Any], number: int) -> Any:
        with self:
            return self._read_watched(read, number)

    def _read_watched(self, read: Callable[[], Any], number: int) -> Any:
        if number == 0:
            self._note_shared()
        if self._copies or number == 0:
            self.set_as_at(number)
        before = generators.SavedStates()
        try:
            return read()
        finally:
            self._note_draws(before, number)

    def around_stream(self, batches: Iterator[Any], position: Position, ledger: Ledger) -> Iterator[Any]:
        """The batches of a stream that draws from the caller's generators, each read as an entry is."""

        def next_batch() -> Any:
            if (place := ledger.now.places.get(0)) and place.snapshot:
                self._forget_before(place.snapshot.at - _MOST_UNUSED)
            return self.read(batches.__next__, position.batches, may_draw=True)

        return itertools.starmap(next_batch, itertools.repeat(()))

    def set_as_at(self, number: int) -> None:
        """Put the global generators where training had left them before this entry."""
        for name, encoded in self._late.get(str(number), {}).items():
            set_state(self._generators[name], generators.decode_state(self._generators[name], encoded()))

    def _note_shared(self) -> None:
        """Another loader with the same generator may have started since this one did."""
        for name in self._own_after_start.keys() - self._of_dataset - self._late.get("0", {}).keys():
            state = get_state(self._own[name])
            if state_bytes(state) != self._own_after_start[name]:
                self._late.setdefault("0", {})[name] = functools.partial(generators.encode_state, state)

    def _forget_before(self, number: int) -> None:
        """No replay will begin earlier."""
        while self._late and int(oldest := next(iter(self._late))) < number:
            del self._late[oldest]

    def _note_draws(self, before: generators.SavedStates, number: int) -> None:
        after = generators.SavedStates()
        for index, (name, old, new) in enumerate(zip(_NAMES, before.marks(), after.marks(), strict=True)):
            if old == new or not self._left_at:
                continue
            self._used.add(name)
            self.has_drawn = True
            moved_by_others, self._left_at[index] = old != self._left_at[index], new
            if moved_by_others and len(self._late) < _MOST_LATE_STATES:
                encode = functools.partial(generators.encode_state, self._state_in(before, name))
                self._late.setdefault(str(number), {})[name] = functools.cache(encode)

    @guarded
    def _state_in(self, earlier: generators.SavedStates, name: str) -> State:
        with Kept(generators.SavedStates().restore):
            earlier.restore()
            return get_state(self._generators[name])

    def save(self, mid_epoch: bool, entries_read: int = 0) -> SavedDraws:
        """A stored format. ``states`` are as of the epoch's start, and ``now`` has the sampler's own.

        ``mark`` shows whether the caller has restored the global ones. It is None for a sampler on copies.
        ``late`` has the global states that an entry drew from in mid-epoch, and ``read`` counts the entries.
        """
        states = self._at_start if mid_epoch else self._states() | self._states_of(self._restored)
        used = self._used | {name for name in self._own if not self._at_start or self._has_moved(name)}
        apart = self._copies and self._copies_last_for is not None
        saved = {
            "states": {name: generators.encode_state(states[name]) for name in used},
            "mark": None if apart else self._mark(used),
        }
        if not mid_epoch:
            return saved
        own = self._states_of(used.intersection(self._own) - self._of_dataset)
        now = {name: generators.encode_state(state) for name, state in own.items()}
        late = {
            entry: {name: encoded() for name, encoded in states.items()}
            for entry, states in self._late.items()
        }
        return {**saved, "now": now, "late": late, "read": max(entries_read, self._reads)}

    def _mark(self, names: Iterable[str]) -> int:
        used = sorted(set(_NAMES).intersection(names))
        return zlib.crc32(b"".join(state_bytes(get_state(self._generators[name])) for name in used))

    def load(self, saved: SavedDraws, mid_epoch: bool) -> None:
        restored, self._copies = saved["mark"] == self._mark(saved["states"]), {}
        self._copies_last_for = None if restored else torch.initial_seed()
        self._real_from, self._reads = saved.get("read"), saved.get("read", 0)
        now = saved.get("now", {})
        self._restored = {*now, *(_NAMES if restored else ())}
        self._late = {
            entry: {name: functools.partial(str, text) for name, text in states.items()}
            for entry, states in saved.get("late", {}).items()
        }
        if saved["states"].keys() - self._generators.keys():
            self._search()
        for name in self._generators.keys() & saved["states"].keys():
            generator = self._generators[name]
            state = generators.decode_state(generator, saved["states"][name])
            if name in now:
                self._copies[name] = state
                set_state(generator, generators.decode_state(generator, now[name]))
            elif name not in (*_NAMES, *self._of_dataset):
                set_state(generator, state)
            elif mid_epoch or not restored or name in self._of_dataset:
                self._copies[name] = state
        self._restored &= self._generators.keys()


def global_states() -> dict[str, str]:
    return {name: generators.encode_state(get_state(one)) for name, one in zip(_NAMES, GLOBALS, strict=True)}


def set_global_states(states: dict[str, str]) -> None:
    for name, generator in zip(_NAMES, GLOBALS, strict=True):
        set_state(generator, generators.decode_state(generator, states[name]))


def on_real_generators(state: Any) -> Any:
    """A loader's state, changed so that from between epochs it takes no copies of the global generators."""
    if not isinstance(state, dict) or "random" not in state or state["position"]:
        return state
    own = {name: text for name, text in state["random"]["states"].items() if name not in _NAMES}
    return checkpoint.with_fields(state, random={"states": own, "mark": None})
