"""Iterates a graph so that it can say where it stands, and go on from there in another process.

Torch's pipes keep their place in the frame of a generator, where nothing can set it. So each well-known pipe
has a function here that gives the same items. Our own pipes have an ``_open`` method instead.
"""

import collections.abc
import contextlib
import copy
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat import pipes_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._objects.object_scan import NotUserData, UserObjectScan
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.traits import PipeTraits, traits
from torchdata_ext._rng import draws, generators
from torchdata_ext._state import snapshots
from torchdata_ext._state.snapshots import NotYet, Unsavable, freeze, has_state
from torchdata_ext._state.sources import Keeper, SavableItems, Source, may_have_state
from torchdata_ext._transport.measure import size_of

_ORDERED = collections.abc.Sequence, dict, np.ndarray, torch.Tensor
_SEEDS = "_seed", "seed"  # where a pipe keeps the seed of its next pass
_WATCHED = 64  # results of a flatmap's generators, beside the first of each


def is_ours(pipe: Pipe) -> bool:
    return type(pipe).__module__.startswith("torchdata_ext.") and traits(pipe)._is_savable


def is_users(pipe: Pipe) -> bool:
    """Whether it is a pipe of the user's with the state protocol."""
    return not is_ours(pipe) and hasattr(type(pipe), "state_dict") and has_state(pipe)


def iterated_by(pipe: Pipe) -> Any:
    """The user's object that a source pipe reads from start to end, if it is no plain container."""
    if pipes_compat.kind(pipe) == "wrapper":
        return None if isinstance(pipe.iterable, _ORDERED) else pipe.iterable
    return pipe if is_users(pipe) else traits(pipe)._iterated()


def _holds_more_than_inputs(pipe: Pipe) -> bool:
    """Whether it may hold pipes that it does not iterate."""
    return traits(pipe)._looked_up() is not None or is_users(pipe)


def obstacle(root: Pipe) -> str | None:
    """Words for the first pipe whose place cannot be saved."""
    for pipe in graph.pipes(root, stop=_holds_more_than_inputs):
        inputs = [one for one in graph.inputs(pipe) if isinstance(one, IterDataPipe)]
        if (owner := iterated_by(pipe)) is not None:
            known = may_have_state(owner) and not isinstance(owner, (set, frozenset))
        else:
            known = is_ours(pipe) or pipes_compat.kind(pipe) in _OPENERS
        if not known:
            return f"{graph.name(pipe)} has no state_dict() and load_state_dict()"
        if _holds_more_than_inputs(pipe):
            for source in inputs:
                if found := obstacle(source):
                    return found
    return None


def open_pipe(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    """A pass over a graph that has no ``obstacle``. ``saved`` is what an earlier pass has saved."""
    if is_ours(pipe):
        if saved is None and vars(pipe).get("_loaded"):  # the user has called its load_state_dict()
            saved = pipe._take_loaded(keeper)
        return pipe._open(saved, keeper)
    return (
        _users(pipe, saved, keeper)
        if is_users(pipe)
        else _OPENERS[pipes_compat.kind(pipe) or ""](pipe, saved, keeper)
    )


def unsavable(items: Iterable[Any], reason: str) -> SavableItems:
    def save() -> Any:
        raise Unsavable(reason)

    return SavableItems(itertools.chain.from_iterable([items]), save)


def counted(items_from: Callable[[int], Iterator[Any]], saved: int | None) -> SavableItems:
    """For a source that can be entered at any position."""
    count = saved or 0

    def items() -> Iterator[Any]:
        nonlocal count
        for item in items_from(count):
            count += 1
            yield item

    return SavableItems(items(), lambda: count)


def from_position(container: Any, start: int) -> Iterator[Any]:
    if isinstance(container, dict) or not isinstance(container, _ORDERED):
        return itertools.islice(container, start, None)
    return (
        iter(container[start:])
        if type(container) is range
        else map(container.__getitem__, range(start, len(container)))
    )


def every(
    pipe: Pipe, first: int, step: int, saved: Any, keeper: Keeper, stop: int | None = None
) -> SavableItems:
    """Every ``step``-th of a pipe's items, from number ``first`` up to ``stop``."""
    inner, read = saved or (None, 0)
    source = open_pipe(pipe, inner, keeper)

    def items() -> Iterator[Any]:
        nonlocal read
        for item in source.items if stop is None or read <= stop else ():
            read += 1
            if stop is not None and read > stop:  # torchdata's header reads one more too
                return
            if read > first and (read - 1 - first) % step == 0:
                yield item

    return SavableItems(items(), lambda: (source.save(), read))


def flattened(
    source_pipe: Pipe, expand: Callable[[Any], Any], name: str, saved: Any, keeper: Keeper
) -> SavableItems:
    """All that ``expand`` gives for each item. Of a list the rest is saved; anything else is made again."""
    inner, frozen = saved or (None, None)
    rest, again, given = pickle.loads(frozen) if frozen else (deque(), [], 0)
    source, drew, watched = open_pipe(source_pipe, inner, keeper), None, 0

    def lazily(results: Iterator[Any], skip: int) -> Iterator[Any]:
        nonlocal given, drew, watched
        given = sum(1 for _ in itertools.islice(results, skip))
        while True:
            watch = draws.DrawWatch() if not drew and (watched < _WATCHED or not given) else None
            result = next(results, source)
            if watch is not None:
                drew, watched = drew or bool(watch.moved()), watched + 1
            if result is source:
                return
            given += 1
            yield result

    def items() -> Iterator[Any]:
        nonlocal drew
        while rest:
            yield rest.popleft()
        if again:
            yield from lazily(iter(expand(again[0])), given)
        for item in source.items:
            again.clear()
            watch = draws.DrawWatch() if drew is None else None
            if isinstance(results := expand(item), (list, tuple)):
                drew = drew if watch is None else False
                rest.extend(results)
                del results, item
                while rest:
                    yield rest.popleft()
                continue
            if watch is not None:
                drew = bool(watch.moved() or UserObjectScan([expand], [source_pipe], nearby=True).generators)
            again.append(item)
            yield from lazily(iter(results), 0)
        again.clear()

    def save() -> Any:
        if again and drew:
            raise Unsavable(f"{name} draws random numbers in a generator, and not for a list")
        check_buffer(rest, name, keeper)
        return source.save(), freeze((rest, again, given), name)

    return SavableItems(items(), save)


def check_buffer(buffer: Any, name: str, keeper: Keeper) -> None:
    some = list(itertools.islice(buffer, 8))
    keeper.check_size(sum(map(size_of, some)) * len(buffer) // max(1, len(some)), name)


# ---- the pipes of torch and torchdata


def _stateless(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    """It holds nothing when it gives an item, so its own code can run, on items whose place can be saved."""
    ((name, source_pipe),) = ((name, value) for name, value in vars(pipe).items() if is_pipe(value))
    source, twin = open_pipe(source_pipe, saved, keeper), object.__new__(type(pipe))
    vars(twin).update(vars(pipe), **{name: source.items})
    return SavableItems(iter(twin), source.save)


def _wrapper(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    iterable = pipe.iterable
    with contextlib.suppress(TypeError):  # torch then reads the original too
        iterable = copy.deepcopy(iterable) if pipe.deepcopy else iterable
    if iterated_by(pipe) is not None:
        return Source(iterable, saved, keeper).savable_items()
    return counted(lambda start: from_position(iterable, start), saved)


def _sharding_filter(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    return every(pipe.source_datapipe, pipe.instance_id, pipe.num_of_instances, saved, keeper)


def _header(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    return every(pipe.source_datapipe, 0, 1, saved, keeper, pipe.limit)


def _flatmap(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    return flattened(pipe.datapipe, pipes_compat.flatmap_function(pipe), graph.name(pipe), saved, keeper)


def _shuffle(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    inner, frozen = saved or (None, None)
    # As under torch, an unseeded shuffle draws its seed before the pipes that it reads do.
    later: list[Iterator[Any]] = []
    items, buffer, generator = pipes_compat.shuffle_pass(pipe, itertools.chain.from_iterable(later))
    source = open_pipe(pipe.datapipe, inner, keeper)
    later.append(source.items)
    if frozen is not None:
        buffer[:], state = pickle.loads(frozen)
        generators.set_state(generator, state)

    def save() -> Any:
        check_buffer(buffer, "shuffle", keeper)
        return source.save(), freeze((buffer, generators.get_state(generator)), "shuffle")

    return SavableItems(items, save)


def _in_sequence(pipes: Callable[[int], Pipe | None], root: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    """One pass after another. Each starts from the seeds that those before it have left in the pipes."""
    number, inner, seeds = saved or (0, None, None)
    places: list[tuple[Any, str]] = [
        (vars(pipe), name) for pipe in graph.pipes(root)[1:] for name in _SEEDS if _is_seeded(pipe, name)
    ]
    current: SavableItems | None = None

    def items() -> Iterator[Any]:
        nonlocal number, inner, seeds, current
        for (attributes, name), seed in zip(places, seeds or (), strict=False):
            attributes[name] = seed
        while (pipe := pipes(number)) is not None:
            seeds = [attributes[name] for attributes, name in places]
            current = open_pipe(pipe, inner, keeper)
            yield from current.items
            number, inner, current = number + 1, None, None

    return SavableItems(items(), lambda: (number, current.save() if current else inner, seeds))


def _is_seeded(pipe: Pipe, name: str) -> bool:
    return name in vars(pipe) and (is_ours(pipe) or pipes_compat.kind(pipe) is not None)


def _cycle(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    def nth(number: int) -> Pipe | None:
        return pipe.source_datapipe if pipe.count is None or number < pipe.count else None

    return _in_sequence(nth, pipe, saved, keeper)


def _concat(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    return _in_sequence(dict(enumerate(pipe.datapipes)).get, pipe, saved, keeper)


def _zip(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    inner, ended = saved or ([None] * len(pipe.datapipes), False)
    sources = [open_pipe(one, state, keeper) for one, state in zip(pipe.datapipes, inner, strict=True)]

    def items() -> Iterator[Any]:
        nonlocal ended
        yield from () if ended else zip(*(source.items for source in sources), strict=False)
        ended = True

    return SavableItems(items(), lambda: ([source.save() for source in sources], ended))


_OPENERS: dict[str, Callable[[Pipe, Any, Keeper], SavableItems]] = {
    **dict.fromkeys(("map", "collate", "filter", "batch", "dispatch"), _stateless),
    **dict.fromkeys(("flatmap", "unbatch"), _flatmap),
    "wrapper": _wrapper,
    "sharding_filter": _sharding_filter,
    "header": _header,
    "shuffle": _shuffle,
    "cycle": _cycle,
    "concat": _concat,
    "zip": _zip,
}

# ---- the user's pipes


class _Track(NotUserData):
    """One pass of the pipe that reads a ``Tracked``, which owns this."""

    def __init__(self, saved: Any, keeper: Keeper) -> None:
        self.saved, self.keeper = saved, keeper
        self.is_asked = False  # the reader puts this state into its own
        self.count = 0  # of the items that it has read
        self.cursor_save: Callable[[], Any] | None = None

    def save(self) -> Any:
        return self.cursor_save() if self.cursor_save else self.saved

    def note(self, item: Any) -> Any:
        self.count += 1
        return item


class Tracked(IterDataPipe, PipeTraits):
    """Stands between a pipe of the user's that has the state protocol and its input."""

    _is_savable = _passes_on = True
    _track: _Track | None = None

    def __init__(self, source: Pipe) -> None:
        self.source = source

    def __getattr__(self, name: str) -> Any:
        is_own = name.startswith("_") or name == "source" or name in IterDataPipe.functions
        return super().__getattr__(name) if is_own else getattr(self.source, name)

    def __len__(self) -> int:
        return len(self.source)

    def _expect(self, saved: Any, keeper: Keeper) -> _Track:
        self._track = _Track(saved, keeper)
        return self._track

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        return open_pipe(self.source, saved, keeper)

    def __iter__(self) -> Iterator[Any]:
        if (track := self._track) is None:
            return itertools.chain(self.source)
        cursor, track.saved = self._open(track.saved, track.keeper), None
        track.cursor_save = cursor.save
        return map(track.note, cursor.items)

    def state_dict(self) -> dict[str, Any]:
        if self._track is None:
            return {"state": None}
        self._track.is_asked = True
        return {"state": self._track.save()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._track is not None:
            self._track.saved = state_dict["state"]


def _users(pipe: Pipe, saved: Any, keeper: Keeper) -> SavableItems:
    """Its state is its own part. Its inputs, which are ``Tracked``, are saved beside that."""
    inputs: list[Any] = [one for one in graph.inputs(pipe) if isinstance(one, IterDataPipe)]
    if not all(isinstance(one, Tracked) for one in inputs):
        return unsavable(pipe, f"only a loader can save the inputs of {graph.name(pipe)}")
    own, inner = saved or (None, [None] * len(inputs))
    tracks = [one._expect(state, keeper) for one, state in zip(inputs, inner, strict=True)]
    source = Source(pipe, own, keeper, watches_draws=not inputs)
    given = counted(lambda _: iter(source), 0)

    def save() -> Any:
        state, apart = source.save(), [track for track in tracks if not track.is_asked]
        counts = {given.save(), *(track.count for track in apart)}
        if apart and saved is None and _has_count(snapshots.state_of(pipe), counts):
            raise NotYet(
                f"{graph.name(pipe)} counts its items, and so may skip them by itself when it resumes"
            )
        return state, [None if track.is_asked else track.save() for track in tracks]

    return SavableItems(given.items if inputs else iter(source), save)


def _has_count(state: Any, counts: set[int]) -> bool:
    values = state.values() if isinstance(state, dict) else [state]
    return any(type(value) is int and counts & {value, value + 1} for value in values)
