"""What a plan knows of torch's datasets, and the pipes that stand for an ``IterableDataset``."""

import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, Subset, get_worker_info

from torchdata_ext._compat import pipes_compat, torch_compat, worker_info
from torchdata_ext._compat.datapipe_types import SHARDING_PRIORITIES
from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.resumable import Resumable
from torchdata_ext._state.sources import Keeper, SavableItems, Source

_LOOK_UPS = "__getitem__", "__getitems__"


def plain_kind(own: type) -> type | None:
    """Subset or ConcatDataset, if this class looks items up as that class of torch's does."""
    if own is Subset or own is ConcatDataset:
        return own
    for cls in (Subset, ConcatDataset):
        if issubclass(own, cls) and all(getattr(own, n, None) is getattr(cls, n, None) for n in _LOOK_UPS):
            return cls
    return None


def is_plain(dataset: Any, cls: type) -> bool:
    return plain_kind(type(dataset)) is cls


def innermost(dataset: Any, through_concat: bool = True) -> Iterator[Any]:
    """A dataset of each class that is inside plain ``Subset``s and ``ConcatDataset``s, at any depth.

    This runs at each epoch's start, and there may be very many parts, so it looks only at their types.
    """
    level, opened = [dataset], set[int]()
    while level:
        inner: list[Any] = []
        for cls, one in dict(zip(map(type, level), level, strict=True)).items():
            kind = plain_kind(cls)
            if kind is None or (kind is ConcatDataset and not through_concat):
                yield one
                continue
            wrappers = {id(each): each for each in level if type(each) is cls and id(each) not in opened}
            opened.update(wrappers)
            held = map(operator.attrgetter("dataset" if kind is Subset else "datasets"), wrappers.values())
            inner += held if kind is Subset else itertools.chain.from_iterable(held)
        level = inner


def loads_many(dataset: Any, through_concat: bool) -> bool:
    """Whether there is a ``__getitems__`` that is more than ``Subset``'s loop."""
    return any(callable(getattr(one, "__getitems__", None)) for one in innermost(dataset, through_concat))


class Held:
    """A dataset that a pipe holds. It is no collection, so torch's graph search does not pickle it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset


class Streamed(Resumable):
    """All items of an ``IterableDataset``. If a later pipe shards, it is told that it runs alone."""

    def __init__(self, dataset: Any) -> None:
        self.held = Held(dataset)
        self.seed: int | None = None  # set in a worker of ours

    def _iterated(self) -> Any:
        return self.held.dataset

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        source = Source(self.held.dataset, saved, keeper)
        return SavableItems(self._alone(source), source.save)

    def _alone(self, items: Iterable[Any]) -> Iterator[Any]:
        dataset, seed = self.held.dataset, self.seed
        if seed is None:
            seed = self._seed_under_torch()
        if seed is None:
            return iter(items)
        return worker_info.iterate(items, torch_compat.make_worker_info(0, 1, seed, dataset))

    def _seed_under_torch(self) -> int | None:
        """In a worker of torch's DataLoader, if a later pipe shards: the seed that all workers share."""
        info = get_worker_info()
        if info is None or not is_pipe(root := pipes_compat.unwrap_pipe(info.dataset)):
            return None
        # Torch shards in its default group alone, which a filter for another group ignores.
        covered = graph.up_to(
            root, lambda p: graph.shards_by_itself(p) and vars(p).get("num_of_instances") != 1
        )
        return info.seed - info.id if id(self) in covered else None

    def __len__(self) -> int:
        return len(self.held.dataset)

    def _describe(self) -> str:
        return type(self.held.dataset).__name__


class Divided(Streamed):
    """An ``IterableDataset`` that takes its own share, and sees the worker's real ``get_worker_info()``."""

    opens_at_once = False  # as in ``Keeper``

    def __iter__(self) -> Iterator[Any]:
        return self.items()

    def items(self) -> Iterator[Any]:
        """As ``iter()``, without the checks that torch adds to every pipe, which take 2 µs for each item."""
        # Not a generator, which an item's exception would end although the dataset's iterator can go on.
        dataset = self.held.dataset
        return itertools.chain.from_iterable([iter(dataset) if self.opens_at_once else dataset])

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        return Source(self.held.dataset, saved, keeper).savable_items()


class SelfSharded(Divided):
    """An ``IterableDataset`` with no sharding filter after it. It takes its share by ``get_worker_info()``.

    One that gives its first item without asking would repeat in every worker, so the first reads it alone.
    """

    def __init__(self, dataset: Any, trusted: bool, needed_by: str | None) -> None:
        super().__init__(dataset)
        self.trusted = trusted  # a worker_init_fn may have divided it
        self.needed_by = needed_by  # a later pipe that must get items from it in every worker
        self.groups: dict[int, tuple[int, int]] = {}

    def apply_sharding(self, count: int, index: int, sharding_group: int) -> None:
        self.groups[sharding_group] = count, index

    def __iter__(self) -> Iterator[Any]:
        yield from self._share_of(self.held.dataset, [self.trusted])

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        inner, divides = saved or (None, self.trusted)  # once its state is loaded, it need not ask again
        source, verdict = Source(self.held.dataset, inner, keeper), [divides]
        return SavableItems(self._share_of(source, verdict), lambda: (source.save(), verdict[0]))

    def _share_of(self, source: Iterable[Any], divides: list[bool]) -> Iterator[Any]:
        ranks, rank = self.groups.get(SHARDING_PRIORITIES.DISTRIBUTED, (1, 0))
        workers, worker = self.groups.get(SHARDING_PRIORITIES.MULTIPROCESSING, (1, 0))
        index, count, dataset = worker * ranks + rank, workers * ranks, self.held.dataset
        if count == 1:
            yield from self._alone(source)
            return
        info = _WatchedInfo(index, count, (self.seed or 0) + index, dataset)
        items = worker_info.iterate(source, info)
        first = list(itertools.islice(items, 1))
        divides[0] |= info.asked
        if first and not divides[0]:
            problem = f"{type(dataset).__name__} does not divide its items by get_worker_info()"
            if ranks > 1:
                raise RuntimeError(f"{problem}, so all ranks would repeat them. Add .sharding_filter().")
            if self.needed_by:
                raise RuntimeError(
                    f"{problem}, and {self.needed_by} needs some in every worker. Add .sharding_filter()."
                )
            if index:
                return
            warnings.warn(f"{problem}, so one worker reads it. Add .sharding_filter().", stacklevel=2)
            info.num_workers = 1
        while first:
            yield first.pop()
        yield from items

    def __len__(self) -> int:
        if any(count > 1 for count, _ in self.groups.values()):
            raise TypeError(f"The length of a worker's share of {self._describe()} is not known")
        return super().__len__()


class _WatchedInfo:
    """A ``get_worker_info()`` answer for a ``SelfSharded`` pipe, which notes whether its id is read."""

    def __init__(self, index: int, count: int, seed: int, dataset: Any) -> None:
        self._index, self.num_workers, self.seed, self.dataset = index, count, seed, dataset
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index
