"""Batching and collation at the end of a DataLoader's stream."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes import pipes
from torchdata_ext._pipes.datasets import Divided
from torchdata_ext._pipes.pipes import PerItem
from torchdata_ext._samples.stages import Stage


class Collate(PerItem):
    """The pipe that ends the replica of an ``IterableDataset``: it batches and collates as torch does."""

    _makes_samples = False
    in_rows: Callable[[list[Any]], Any] | None = None  # a worker's quicker way to stack, which may give None

    def __init__(self, source: IterDataPipe, size: int | None, drop_last: bool, stage: Stage) -> None:
        super().__init__(source)
        self.size, self.drop_last, self.stage = size, drop_last, stage

    def _function(self) -> Callable[[Any], Any]:
        return self.stage.apply if self.in_rows is None else self._stacked

    def _stacked(self, samples: list[Any]) -> Any:
        return (self.in_rows and self.in_rows(samples)) or self.stage.apply(samples)

    def __iter__(self) -> Iterator[Any]:
        return self._over(self.source.items() if type(self.source) is Divided else iter(self.source), deque())

    def _over(self, items: Iterator[Any], ready: deque[Any]) -> Iterator[Any]:
        batches = pipes.groups(items, self.size, self.drop_last) if self.size else items
        return map(self._timed or self._function(), batches)

    def _describe(self) -> str:
        return f"batch({self.size}), {self.stage.name}" if self.size else self.stage.name
