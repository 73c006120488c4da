"""Looks items up in a map-style dataset, through torch's subsets and concatenations."""

import bisect
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from torchdata_ext._objects.object_scan import Derived
from torchdata_ext._pipes.datasets import Held, innermost, is_plain, plain_kind
from torchdata_ext._pipes.pipes import copied

_SPAN_BITS = 11
_LISTS = (list, tuple)  # they hand out the records that they store, and a map may change those in place


def with_parts(look_up: Any) -> Any:
    """The dataset that a bound ``look_up`` indexes, if it is a concatenation or a subset of one."""
    dataset: Any = getattr(look_up, "__self__", None)
    inner = dataset = dataset.dataset if isinstance(dataset, Indexed) else dataset
    while is_plain(inner, Subset):
        inner = inner.dataset
    return dataset if is_plain(inner, ConcatDataset) else None


def part_of(dataset: Any, index: Any) -> Any:
    """The innermost dataset that has the item, through subsets and concatenations."""
    while (kind := plain_kind(type(dataset))) is not None:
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
    return any(type(one) in _LISTS for one in innermost(dataset))


def _load_many(dataset: Any, indices: list[Any]) -> Any:
    if type(dataset) in _LISTS:
        return [copied(dataset[index], share_maps=True) for index in indices]
    if is_plain(dataset, Subset):
        return _load_many(dataset.dataset, [dataset.indices[index] for index in indices])
    if is_plain(dataset, ConcatDataset):
        return _load_from_parts(dataset, indices)
    if not callable(getattr(dataset, "__getitems__", None)):
        return [dataset[index] for index in indices]
    items: Any = dataset.__getitems__(indices)
    return (
        _when_loaded(items, dataset, indices)
        if inspect.iscoroutine(items)
        else _checked(items, dataset, indices)
    )


async def _when_loaded(items: Awaitable[Any], dataset: Any, indices: list[Any]) -> list[Any]:
    return _checked(await items, dataset, indices)


def _checked(items: Any, dataset: Any, indices: list[Any]) -> list[Any]:
    if not isinstance(items, list) or len(items) != len(indices):
        raise TypeError(
            f"{type(dataset).__name__}.__getitems__ must return a list of one sample for each index. If it "
            "makes whole batches, use torchdata_ext.DataLoader, or batch indices and map it over them."
        )
    return items


def _load_from_parts(dataset: ConcatDataset, indices: list[Any]) -> Any:
    wanted: dict[int, dict[int, int]] = {}
    for row, index in enumerate(indices):
        part, inner = _locate(dataset, index)
        wanted.setdefault(part, {})[row] = inner
    loaded = [_load_many(dataset.datasets[part], list(rows.values())) for part, rows in wanted.items()]
    rows = [row for of_part in wanted.values() for row in of_part]
    return (
        _when_all_loaded(rows, loaded) if any(map(inspect.iscoroutine, loaded)) else _in_order(rows, loaded)
    )


async def _when_all_loaded(rows: list[int], loaded: list[Any]) -> list[Any]:
    return _in_order(rows, [await part if inspect.iscoroutine(part) else part for part in loaded])


def _in_order(rows: list[int], loaded: list[Any]) -> list[Any]:
    found = dict(zip(rows, (sample for part in loaded for sample in part), strict=True))
    return [found[row] for row in range(len(rows))]


class Indexed(Held, Derived):
    """A map-style dataset and the quickest way to index it."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self.length = len(dataset)
        self._shift = max(0, self.length.bit_length() - _SPAN_BITS)
        # For a ConcatDataset, by an index's leading bits: the start and end of the first part there, and it.
        self._spans: list[tuple[int, int, Any]] = []

    def refresh(self, after_hooks: bool) -> None:
        # The length is read only after a hook has run, since torch never asks a worker's dataset for it.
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
        if not is_plain(self.dataset, ConcatDataset):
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
