"""A map-style dataset whose samples are kept in one cache for all workers and epochs."""

import contextlib
import inspect
import operator
import os
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import Dataset, IterableDataset

from torchdata_ext._calls.pool import running_pool
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._rng import draws
from torchdata_ext.datapipes import _cache_key
from torchdata_ext.datapipes._isolation import Isolation
from torchdata_ext.datapipes.cached_map import CacheInfo, _Cached, open_store

_MOST_OWNED = 32  # generators that are watched
_MOST_DOUBTS = 16  # samples that a process loads twice, to tell whether a draw has changed them


class CachedDataset(Dataset[Any]):
    """Keeps a dataset's samples in shared memory, or on disk. It fills and then holds: nothing is evicted.

    A sample must depend on its index alone. One that draws random numbers is refused, since every epoch
    would repeat its draws. Augment after the cache. Each sample is a fresh copy.

    Args:
        dataset: A map-style dataset. Its samples must be picklable.
        max_bytes: The size of the cache: a number, ``"2GiB"`` or, without a folder, ``"25%"`` of the memory.
        folder: A folder of its own on a local disk, where the cache serves all ranks and later runs.
            Delete it when the data or the code changes.
    """

    def __init__(
        self, dataset: Any, max_bytes: float | str, folder: str | os.PathLike[str] | None = None
    ) -> None:
        cls = type(dataset)
        if issubclass(cls, IterableDataset) or not (hasattr(cls, "__getitem__") and hasattr(cls, "__len__")):
            raise TypeError(
                f"CachedDataset needs a dataset with __getitem__ and __len__, but got {cls.__name__}. "
                "For a stream, use cached_map."
            )
        self.dataset = dataset
        self.max_bytes, store = open_store(max_bytes, folder)
        self._cached = _Cached(dataset.__getitem__, None, store, _NoDraws(cls.__name__), "CachedDataset")

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        if getattr(index, "ndim", 0) == 0 and hasattr(index, "__index__"):
            index = operator.index(index)
            if not 0 <= index < len(self.dataset):  # a folder may be from a longer dataset
                return self.dataset[index]
        return self._cached(index)

    def cache_info(self) -> CacheInfo:
        """How full the cache is, whichever processes filled it."""
        return CacheInfo(*self._cached.store.totals(), self.max_bytes)


class _NoDraws(Isolation):
    """Loads a sample as it is, and refuses it if it draws random numbers."""

    def __init__(self, name: str) -> None:
        self._name, self._owned, self._doubts = name, None, 0

    def __reduce__(self) -> Any:
        return _NoDraws, (self._name,)

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def call(self, fn: Callable[[Any], Any], item: Any, seed: int) -> Any:
        if self._owned is None:
            self._owned = UserObjectScan([fn], nearby=True).generators[:_MOST_OWNED]
        watch = draws.DrawWatch(self._owned)
        sample = self._awaited(fn(item))
        if not (moved := watch.moved()):
            return sample
        is_alone = running_pool() is None and threading.current_thread() is threading.main_thread()
        if not (is_alone and moved[0] in draws.COMMON):
            # Another thread may have drawn, or the dataset may seed a generator of its own from the index.
            self._doubts += 1
            if self._doubts > _MOST_DOUBTS or _cache_key.are_equal(sample, self._awaited(fn(item))):
                return sample
        self._doubts = 0  # under ``on_error`` the loading goes on
        raise ValueError(
            f"CachedDataset cannot cache {self._name}, whose sample {item!r} draws random numbers: every "
            "epoch would repeat them. Cache it without its random transforms, and augment after the cache."
        )

    def _awaited(self, sample: Any) -> Any:
        if not inspect.iscoroutine(sample):
            return sample
        if (pool := running_pool()) is not None:
            return pool.wait_for(sample)
        sample.close()
        raise TypeError(
            f"CachedDataset can await {self._name}.__getitem__ only on threads. Pass concurrency."
        )
