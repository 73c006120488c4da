"""Any dataset as a pipe."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes.datasets import Streamed, loads_many
from torchdata_ext._pipes.indices import Indices, Permutation
from torchdata_ext._pipes.lookups import Indexed
from torchdata_ext._pipes.pipes import Lookup
from torchdata_ext._pipes.resumable import Resumable

_CONTROLS = ("set_shuffle", "set_seed", "apply_sharding")


def from_dataset(dataset: Any) -> IterDataPipe:
    """Return a pipe of a map-style dataset's, a sequence's or an ``IterableDataset``'s items.

    The dataset is not copied. Directly after this, ``.shuffle()`` permutes all indices of a map-style
    dataset, and ``.sharding_filter()`` divides them, before anything is loaded.
    """
    if isinstance(dataset, IterDataPipe):
        return dataset
    cls = type(dataset)
    is_stream = isinstance(dataset, IterableDataset)
    if isinstance(dataset, (str, bytes)) or (isinstance(dataset, Mapping) and dataset and 0 not in dataset):
        fix = "Give a sequence of samples, such as a list of paths or of the values."
    elif not is_stream and hasattr(cls, "__getitem__") and hasattr(cls, "__len__"):
        indexed = Indexed(dataset)
        return DatasetPipe(Indices(indexed.length), indexed)
    elif not is_stream and isinstance(dataset, Iterator):
        fix = "It can be read only once: give a list, a SharedList or an IterableDataset."
    elif isinstance(dataset, Iterable):
        return Streamed(dataset)
    else:
        fix = "A dataset needs __getitem__ and __len__, or __iter__."
    raise TypeError(f"from_dataset() cannot read a {cls.__name__}. {fix}")


class DatasetPipe(Resumable, Lookup):
    """The pipe that ``from_dataset`` makes of a map-style dataset; it shuffles and shards the indices."""

    dataset: Indexed

    def __getattr__(self, name: str) -> Any:
        """Forward ``set_shuffle``, ``set_seed`` and ``apply_sharding`` to the pipe of indices.

        They are plain functions: loaders look for methods, and must find each shuffle or filter only once.
        """
        if name not in _CONTROLS or not hasattr(self.source, name):
            return super().__getattr__(name)

        def control(*args: Any, **kwargs: Any) -> Any:
            result = getattr(self.source, name)(*args, **kwargs)
            return self if result is self.source else result

        return control

    def shuffle(self, *, buffer_size: int | None = None, unbatch_level: int = 0) -> IterDataPipe:
        """Permute all indices. ``buffer_size`` is accepted, as by torch's shuffle, but limits nothing."""
        if unbatch_level:
            return self.unbatch(unbatch_level=unbatch_level).shuffle(buffer_size=buffer_size or 10_000)
        return DatasetPipe(Permutation(self.source), self.dataset)

    def sharding_filter(self, sharding_group_filter: Any = None) -> IterDataPipe:
        """Divide the indices, so that each item is loaded once."""
        return DatasetPipe(self.source.sharding_filter(sharding_group_filter), self.dataset)

    def _function(self) -> Callable[[Any], Any]:
        return self.dataset.lookup()

    def _looked_up(self) -> Any:
        return self.dataset.dataset

    def _many(self) -> Callable[[list[Any]], Sequence[Any]] | None:
        return self.dataset.many if loads_many(self.dataset.dataset, through_concat=True) else None

    def _describe(self) -> str:
        return f"{type(self.dataset.dataset).__name__}[index]"
