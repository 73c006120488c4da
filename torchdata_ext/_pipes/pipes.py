"""The pipes that a plan puts into a graph."""

import copy
import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat.datapipe_types import IterDataPipe, MapDataPipe
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._pipes import graph, savable
from torchdata_ext._pipes.resumable import open_source
from torchdata_ext._pipes.traits import PipeTraits
from torchdata_ext._rng import draws
from torchdata_ext._rng.generators import PrivateRandomState
from torchdata_ext._rng.seeding import following
from torchdata_ext._state.failures import FailureLog, describe_item, failure_of
from torchdata_ext._state.snapshots import freeze
from torchdata_ext._state.sources import Keeper, SavableItems
from torchdata_ext._system import read_ahead
from torchdata_ext._transport.codec import ATOMS

GETITEMS_CHUNK = 16  # fixed, so that timing cannot change which items share a call


class SameLength(IterDataPipe, PipeTraits):
    """The base of our pipes that give as many items as their one source."""

    _is_savable = True

    def __init__(self, source: IterDataPipe) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]


class PerItem(SameLength):
    """A pipe that turns each item into one other and keeps no state, so any worker can run it."""

    _timed: Callable[[Any], Any] | None = None  # what a runner has put in place of ``_many`` or ``_function``
    _failures: FailureLog | None = None  # with it, an item that raises is left out

    def _function(self) -> Callable[[Any], Any]:
        """What the pipe does to one item, without a reference to ``source``."""
        raise NotImplementedError

    def _many(self) -> Callable[[list[Any]], Sequence[Any]] | None:
        """The same for several items at once, if that is better."""
        return None

    def __iter__(self) -> Iterator[Any]:
        yield from self._over(iter(self.source), deque())

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        inner, frozen = saved or (None, None)
        source, ready = open_source(self.source, inner, keeper), pickle.loads(frozen) if frozen else deque()
        name = graph.name(self)
        return SavableItems(
            self._over(source.items, ready), lambda: (source.save(), freeze(ready, name) if ready else None)
        )

    def _over(self, items: Iterator[Any], ready: deque[Any]) -> Iterator[Any]:
        """``ready`` has the results that are made and not yet given."""
        many = self._many()
        function = self._timed or many or self._function()
        if many is None and self._failures is None:
            for item in items:
                yield function(item)
            return
        size, apply = (GETITEMS_CHUNK, function) if many else (1, lambda chunk: [function(chunk[0])])
        while ready or (chunk := list(itertools.islice(items, size))):
            if not ready:
                ready += self._surviving(apply, chunk)
                del chunk
            while ready:
                yield ready.popleft()

    def _surviving(self, apply: Callable[[list[Any]], Sequence[Any]], chunk: list[Any]) -> Sequence[Any]:
        try:
            return apply(chunk)
        except Exception as error:
            if self._failures is None:
                raise
            if len(chunk) == 1:
                self._failures.add(failure_of(describe_item(chunk[0]), graph.name(self), error))
                return ()
        return [result for item in chunk for result in self._surviving(apply, [item])]


class Mapped(PerItem):
    """Stands for torch's ``map`` where its failures are survived."""

    def __init__(self, source: IterDataPipe, function: Callable[[Any], Any], name: str) -> None:
        super().__init__(source)
        self.function, self.name = function, name

    def _function(self) -> Callable[[Any], Any]:
        return self.function

    def _describe(self) -> str:
        return self.name


class Lookup(PerItem):
    """Turns keys into a dataset's items."""

    def __init__(self, source: IterDataPipe, dataset: Any) -> None:
        super().__init__(source)
        self.dataset = dataset

    def _function(self) -> Callable[[Any], Any]:
        return self.dataset.__getitem__

    def _looked_up(self) -> Any:
        return self.dataset

    def _describe(self) -> str:
        return f"{type(self.dataset).__name__.removesuffix('MapDataPipe')}[index]"


class Keys(MapDataPipe, PipeTraits):
    """Stands in for a dataset, and answers each key with itself."""

    _is_cheap = True

    def __init__(self, dataset: Any, keys: Any) -> None:
        # A shuffle is as long as its dataset, even when it was given fewer keys.
        self._length = len(keys if hasattr(keys, "__len__") else dataset)

    def __getitem__(self, key: Any) -> Any:
        return key

    def __len__(self) -> int:
        return self._length

    def _describe(self) -> str:
        return "indices"


class Elements(IterDataPipe, PipeTraits):
    """``IterableWrapper`` on a container, copying each element as it goes instead of all before the first."""

    _is_cheap = _is_savable = True

    def __init__(self, container: Any, copies: bool) -> None:
        self.container = container
        self.copies = copies

    def __iter__(self) -> Iterator[Any]:
        yield from self.elements()

    def _iterated(self) -> Any:
        return self.container if isinstance(self.container, (set, frozenset)) else None

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        return savable.counted(self.elements, saved)

    def elements(self, start: int = 0) -> Iterator[Any]:
        elements = self.container
        if start or isinstance(elements, torch.Tensor):  # a tensor's iterator first makes a view of every row
            elements = savable.from_position(elements, start)
        return map(copied, elements) if self.copies and type(self.container) is not range else iter(elements)

    def __len__(self) -> int:
        return len(self.container)

    def _describe(self) -> str:
        return f"IterableWrapper({type(self.container).__name__} of {len(self):,})"


def copied(item: Any, share_maps: bool = False) -> Any:
    """A deep copy. With ``share_maps``, a memory map in its plain containers becomes a read-only view."""
    try:
        return item if type(item) in ATOMS else _copied(item, share_maps)
    except RecursionError:  # it holds itself
        return copy.deepcopy(item)


def _copied(item: Any, share_maps: bool) -> Any:
    cls = type(item)
    if cls in ATOMS:
        return item
    if cls in (list, tuple):
        return cls([_copied(value, share_maps) for value in item])
    if cls is dict:
        return {key: _copied(value, share_maps) for key, value in item.items()}
    if cls is np.memmap and share_maps and item.filename is not None:
        view = item.view()
        view.flags.writeable = False
        return view
    if cls is torch.Tensor and not item.requires_grad:
        return item.clone()  # deepcopy would copy all of a view's storage
    try:
        return copy.deepcopy(item)
    except TypeError:
        return item


class SharedDraws(SameLength):
    """Runs a sharding filter's sources on random numbers that are alike in all workers.

    Otherwise a source that shuffles or filters at random would show each worker another stream, and the
    shards would overlap.
    """

    seed = 0
    draws_globally = False  # for its first item, and so probably for others

    def __iter__(self) -> Iterator[Any]:
        yield from self._drawing(lambda: SavableItems(iter(self.source), tuple), {}).items

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        inner, states = saved or (None, {})
        return self._drawing(lambda: savable.open_pipe(self.source, inner, keeper), states)

    def _drawing(self, open_source: Callable[[], SavableItems], states: draws.States) -> SavableItems:
        with read_ahead.turn():
            own, self.seed = PrivateRandomState(self.seed), following(self.seed)
            with own:
                watch = draws.DrawWatch()
                draws.restore(states)
                source = open_source()

        def items() -> Iterator[Any]:
            for is_later in itertools.chain([False], itertools.repeat(True)):
                with read_ahead.turn(), own:
                    item = next(source.items, own)
                    if not is_later:
                        self.draws_globally = bool(watch.moved_globals())
                if item is own:
                    return
                yield item

        def save() -> Any:
            with read_ahead.turn(), own:
                return source.save(), draws.states(watch.moved())

        return SavableItems(items(), save)


class Port(NotUserData):
    """Where a ``Junction`` gets its items. It is set in the process that runs the graph."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.open: Callable[[], Iterator[Any]] | None = None
        self.length: Callable[[], int] | None = None

    def __reduce__(self) -> Any:
        return Port, (self.label,)


class Junction(IterDataPipe, PipeTraits):
    """Stands in for the part of a graph that runs in other processes."""

    def __init__(self, label: str) -> None:
        self.port = Port(label)

    def __iter__(self) -> Iterator[Any]:
        if self.port.open is None:
            raise RuntimeError(
                "This pipe belongs to a reading service that is not running. Iterate its loader."
            )
        return self.port.open()

    def __len__(self) -> int:
        if self.port.length is None:
            raise TypeError(f"The number of {self.port.label} is not known in advance")
        return self.port.length()

    def _describe(self) -> str:
        return self.port.label


def groups(items: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Lists of ``size`` items. Unlike a generator, this holds none of them once it has given them."""
    ended = False

    def take() -> list[Any] | None:
        nonlocal ended
        group = [] if ended else list(itertools.islice(items, size))
        ended = len(group) < size
        return group if group and not (ended and drop_last) else None

    return iter(take, None)
