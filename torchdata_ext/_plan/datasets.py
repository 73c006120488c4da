"""How items are got from torch's two kinds of dataset."""

from __future__ import annotations

import bisect
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, IterDataPipe, Subset, get_worker_info

from torchdata_ext._compat import pipes_compat, torch_compat, worker_info
from torchdata_ext._compat.pipes_compat import SHARDING_PRIORITIES
from torchdata_ext._plan import graph
from torchdata_ext._plan.object_scan import Derived
from torchdata_ext._plan.pipes import copied

_SPAN_BITS = 11
_LOOK_UPS = "__getitem__", "__getitems__"
_LISTS = (list, tuple)  # they hand out the records that they store, and a map may change those in place


def _plain_kind(own: type) -> type | None:
    """Subset or ConcatDataset, if this class looks items up as that class of torch's does."""
    for cls in (Subset, ConcatDataset):
        if issubclass(own, cls) and all(getattr(own, n, None) is getattr(cls, n, None) for n in _LOOK_UPS):
            return cls
    return None


def _is_plain(dataset: Any, cls: type) -> bool:
    return _plain_kind(type(dataset)) is cls


def loads_many(dataset: Any, through_concat: bool) -> bool:
    """Whether there is a ``__getitems__`` that is more than ``Subset``'s loop."""
    if _is_plain(dataset, Subset):
        return loads_many(dataset.dataset, through_concat)
    if through_concat and _is_plain(dataset, ConcatDataset):
        return any(loads_many(part, True) for part in dataset.datasets)
    return callable(getattr(dataset, "__getitems__", None))


def with_parts(look_up: Any) -> Any:
    """The dataset that a bound ``look_up`` indexes, if it is a concatenation or a subset of one."""
    dataset: Any = getattr(look_up, "__self__", None)
    inner = dataset = dataset.dataset if isinstance(dataset, Indexed) else dataset
    while _is_plain(inner, Subset):
        inner = inner.dataset
    return dataset if _is_plain(inner, ConcatDataset) else None


def part_of(dataset: Any, index: Any) -> Any:
    """The innermost dataset that has the item, through subsets and concatenations."""
    while (kind := _plain_kind(type(dataset))) is not None:
        if kind is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
        else:
            number, index = _locate(dataset, index)
            dataset = dataset.datasets[number]
    return dataset


def _locate(dataset: ConcatDataset, index: Any) -> tuple[int, int]:
    """The number of the part that has an item, and its index there."""
    ends = dataset.cumulative_sizes
    index = int(index) + (ends[-1] if index < 0 else 0)
    part = bisect.bisect_right(ends, index)
    return part, index - (ends[part - 1] if part else 0)


def _holds_a_list(dataset: Any) -> bool:
    if _is_plain(dataset, Subset):
        return _holds_a_list(dataset.dataset)
    if _is_plain(dataset, ConcatDataset):
        return any(map(_holds_a_list, dataset.datasets))
    return type(dataset) in _LISTS


def _load_many(dataset: Any, indices: list[Any]) -> list[Any]:
    if type(dataset) in _LISTS:
        return [copied(dataset[index], share_maps=True) for index in indices]
    if _is_plain(dataset, Subset):
        return _load_many(dataset.dataset, [dataset.indices[index] for index in indices])
    if _is_plain(dataset, ConcatDataset):
        return _load_from_parts(dataset, indices)
    if not callable(getattr(dataset, "__getitems__", None)):
        return [dataset[index] for index in indices]
    items = dataset.__getitems__(indices)
    if not isinstance(items, list) or len(items) != len(indices):
        raise TypeError(
            f"{type(dataset).__name__}.__getitems__ must return a list of one sample for each index. If it "
            "makes whole batches, use torchdata_ext.DataLoader, or batch indices and map it over them."
        )
    return items


def _load_from_parts(dataset: ConcatDataset, indices: list[Any]) -> list[Any]:
    wanted: dict[int, dict[int, int]] = {}
    for row, index in enumerate(indices):
        part, inner = _locate(dataset, index)
        wanted.setdefault(part, {})[row] = inner
    found: dict[int, Any] = {}
    for part, rows in wanted.items():
        found.update(zip(rows, _load_many(dataset.datasets[part], list(rows.values())), strict=True))
    return [found[row] for row in range(len(indices))]


class Held:
    """A dataset inside a pipe. This is no collection, so torch's graph search does not pickle it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset


class Indexed(Held, Derived):
    """A map-style dataset."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.length = len(dataset)
        self._shift = max(0, self.length.bit_length() - _SPAN_BITS)
        # For a ConcatDataset, by an index's leading bits: the start and end of the first part there, and it.
        self._spans: list[tuple[int, int, Any]] = []

    def refresh(self, after_hooks: bool) -> None:
        # Only then, since torch never asks a worker's dataset for its length.
        if after_hooks and (length := len(self.dataset)) != self.length:
            raise ValueError(
                f"{type(self.dataset).__name__} had {self.length:,} items when from_dataset() was called, "
                f"and has {length:,} now. Keep its length, also in set_epoch(), or make a new pipe."
            )
        if self._spans:
            self._find_spans()

    def _find_spans(self) -> None:
        ends, parts = self.dataset.cumulative_sizes, self.dataset.datasets
        firsts = range(0, self.length, 1 << self._shift)
        numbers = [min(bisect.bisect_right(ends, first), len(ends) - 1) for first in firsts]
        spans = {n: (ends[n - 1] if n else 0, ends[n], parts[n]) for n in set(numbers)}
        self._spans = [spans[n] for n in numbers]

    def lookup(self) -> Callable[[int], Any]:
        if _holds_a_list(self.dataset):
            return self._stored if type(self.dataset) in _LISTS else self._wrapped
        if not _is_plain(self.dataset, ConcatDataset):
            return self._one
        self._find_spans()
        return self._from_part

    def _from_part(self, index: int) -> Any:
        """ConcatDataset's own search takes a tenth as long as a tiny sample does, so it is rarely used."""
        start, end, part = self._spans[index >> self._shift]
        return part[index - start] if index < end else self.dataset[index]

    def _one(self, index: int) -> Any:
        return self.dataset[index]

    def _stored(self, index: int) -> Any:
        return copied(self.dataset[index], share_maps=True)

    def _wrapped(self, index: int) -> Any:
        return _load_many(self.dataset, [index])[0]

    def many(self, indices: list[int]) -> list[Any]:
        return _load_many(self.dataset, indices)


class Streamed(IterDataPipe):
    """All items of an ``IterableDataset``. If a later pipe shards, it is told that it runs alone."""

    def __init__(self, dataset: Any) -> None:
        self.held = Held(dataset)
        self.seed: int | None = None  # set in a worker of ours

    def __iter__(self) -> Iterator[Any]:
        yield from self._alone()

    def _alone(self) -> Iterator[Any]:
        dataset, seed = self.held.dataset, self.seed
        if seed is None:
            seed = self._seed_under_torch()
        if seed is None:
            return iter(dataset)
        return worker_info.iterate(dataset, torch_compat.make_worker_info(0, 1, seed, dataset))

    def _seed_under_torch(self) -> int | None:
        """In a worker of torch's DataLoader, if a later pipe shards: the seed that all workers share."""
        info = get_worker_info()
        if info is None or not graph.is_pipe(root := pipes_compat.unwrap_pipe(info.dataset)):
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

    def __iter__(self) -> Iterator[Any]:
        # Not a generator, which an item's exception would end although the dataset's iterator can go on.
        return itertools.chain.from_iterable([self.held.dataset])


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
        ranks, rank = self.groups.get(SHARDING_PRIORITIES.DISTRIBUTED, (1, 0))
        workers, worker = self.groups.get(SHARDING_PRIORITIES.MULTIPROCESSING, (1, 0))
        index, count, dataset = worker * ranks + rank, workers * ranks, self.held.dataset
        if count == 1:
            yield from self._alone()
            return
        info = _WatchedInfo(index, count, (self.seed or 0) + index, dataset)
        items = worker_info.iterate(dataset, info)
        first = list(itertools.islice(items, 1))
        if first and not (info.asked or self.trusted):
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
    def __init__(self, index: int, count: int, seed: int, dataset: Any) -> None:
        self._index, self.num_workers, self.seed, self.dataset = index, count, seed, dataset
        self.asked = False

    @property
    def id(self) -> int:
        self.asked = True
        return self._index
