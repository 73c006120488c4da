"""The pipes that a plan puts into a graph."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterDataPipe, MapDataPipe

from torchdata_ext._plan import graph
from torchdata_ext._plan.object_scan import NotUserData
from torchdata_ext._rng.generators import PrivateRandomState
from torchdata_ext._rng.seeding import following
from torchdata_ext._system import read_ahead
from torchdata_ext._transport.codec import ATOMS

GETITEMS_CHUNK = 16  # fixed, so that timing cannot change which items share a call


class SameLength(IterDataPipe):
    """The base of our pipes that give as many items as their one source."""

    def __init__(self, source: IterDataPipe) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]


class PerItem(SameLength):
    """A pipe that turns each item into one other and keeps no state, so any worker can run it."""

    _timed: Callable[[Any], Any] | None = None  # what a runner has put in place of ``_many`` or ``_function``

    def _function(self) -> Callable[[Any], Any]:
        """What the pipe does to one item, without a reference to ``source``."""
        raise NotImplementedError

    def _many(self) -> Callable[[list[Any]], Sequence[Any]] | None:
        """The same for several items at once, if that is better."""
        return None

    def __iter__(self) -> Iterator[Any]:
        function, many, items = self._timed or self._function(), self._many(), iter(self.source)
        if many is None:
            for item in items:
                yield function(item)
        else:
            while chunk := list(itertools.islice(items, GETITEMS_CHUNK)):
                yield from (self._timed or many)(chunk)


class Lookup(PerItem):
    """Turns keys into a dataset's items."""

    def __init__(self, source: IterDataPipe, dataset: Any) -> None:
        super().__init__(source)
        self.dataset = dataset

    def _function(self) -> Callable[[Any], Any]:
        return self.dataset.__getitem__

    def _describe(self) -> str:
        return f"{type(self.dataset).__name__.removesuffix('MapDataPipe')}[index]"


class Keys(MapDataPipe):
    """Stands in for a dataset, and answers each key with itself."""

    def __init__(self, dataset: Any, keys: Any) -> None:
        # A shuffle is as long as its dataset, even when it was given fewer keys.
        self._length = len(keys if hasattr(keys, "__len__") else dataset)

    def __getitem__(self, key: Any) -> Any:
        return key

    def __len__(self) -> int:
        return self._length

    def _describe(self) -> str:
        return "indices"


class Elements(IterDataPipe):
    """``IterableWrapper`` on a container, copying each element as it goes instead of all before the first."""

    def __init__(self, container: Any, copies: bool) -> None:
        self.container = container
        self.copies = copies

    def __iter__(self) -> Iterator[Any]:
        yield from self.elements()

    def elements(self) -> Iterator[Any]:
        elements = self.container
        if isinstance(elements, torch.Tensor):  # its own iterator would first make a view of every row
            elements = map(elements.__getitem__, range(len(elements)))
        return map(copied, elements) if self.copies and type(elements) is not range else iter(elements)

    def __len__(self) -> int:
        return len(self.container)

    def _describe(self) -> str:
        return f"IterableWrapper({type(self.container).__name__} of {len(self):,})"


def copied(item: Any, share_maps: bool = False) -> Any:
    """A deep copy. With ``share_maps``, a memory map in its plain containers becomes a read-only view."""
    cls = type(item)
    if cls in ATOMS:
        return item
    if cls in (list, tuple):
        return cls([copied(value, share_maps) for value in item])
    if cls is dict:
        return {key: copied(value, share_maps) for key, value in item.items()}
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

    def __iter__(self) -> Iterator[Any]:
        draws, self.seed = PrivateRandomState(self.seed), following(self.seed)
        with read_ahead.turn(), draws:
            items = iter(self.source)
        while True:
            with read_ahead.turn(), draws:
                item = next(items, self)
            if item is self:
                return
            yield item


class Port(NotUserData):
    """Where a ``Junction`` gets its items. It is set in the process that runs the graph."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.open: Callable[[], Iterator[Any]] | None = None
        self.length: Callable[[], int] | None = None

    def __reduce__(self) -> Any:
        return Port, (self.label,)


class Junction(IterDataPipe):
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


def flow(root: graph.Pipe) -> list[str]:
    """The names of a graph's pipes, sources first."""
    return [graph.name(pipe) for pipe in reversed(graph.pipes(root)) if not isinstance(pipe, SharedDraws)]


def groups(items: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    """Lists of ``size`` items. Unlike a generator, this holds none of them once it has given them."""
    ended = False

    def take() -> list[Any] | None:
        nonlocal ended
        group = [] if ended else list(itertools.islice(items, size))
        ended = len(group) < size
        return group if group and not (ended and drop_last) else None

    return iter(take, None)
