"""A map whose results are kept in one cache for all workers and epochs."""

import contextlib
import os
import pickle
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.pipes import PerItem
from torchdata_ext._pipes.resumable import Resumable
from torchdata_ext._system.identity import RunMark
from torchdata_ext._system.sizes import format_size, parse_size
from torchdata_ext._transport import codec
from torchdata_ext.datapipes import _cache_key, _sources
from torchdata_ext.datapipes._bounded import check_source
from torchdata_ext.datapipes._cache_folder import FolderStore
from torchdata_ext.datapipes._cache_store import Store
from torchdata_ext.datapipes._isolation import Isolation


class CacheInfo(NamedTuple):
    entries: int
    bytes: int
    max_bytes: int


def open_store(max_bytes: float | str, folder: Any) -> tuple[int, Store | FolderStore]:
    """Check the two arguments, and return the size with the store."""
    size = parse_size(max_bytes, "max_bytes")
    if folder is None:
        return size, Store.open(size)
    if not isinstance(folder, str | bytes | os.PathLike) or not os.fspath(folder):
        raise TypeError(f"folder={reprlib.repr(folder)} is not a path. Give one such as '/scratch/cache'.")
    if isinstance(max_bytes, str) and "%" in max_bytes:
        raise ValueError(f"max_bytes={max_bytes!r} is a share of the memory. Give a size, such as '50GiB'.")
    return size, FolderStore.open(_sources.absolute(os.fsdecode(folder)), size, RunMark())


class CachedMap(Resumable, PerItem):
    """Applies ``fn`` to each item and keeps the results (functional name: ``cached_map``).

    One cache serves all workers, all epochs and all copies of the pipe. It fills and then holds: nothing is
    evicted. Each result is a fresh copy, so changing it does not change the cache.

    The result must depend on the key alone. Random numbers that ``fn`` draws do: they are the same in every
    epoch, cached or not. Put random augmentation into a ``map`` after this.

    Args:
        source: The pipe of items, such as indices or paths.
        fn: Loads one item. Its results must be picklable.
        max_bytes: The size of the cache: a number, ``"2GiB"`` or ``"25%"``. Only what is filled takes memory.
        key: ``key(item)`` identifies an item's result. By default the item itself does.
        folder: A folder of its own on a local disk, where the cache serves all ranks and later runs.
            Delete it when the data or the code changes.
    """

    def __init__(
        self,
        source: IterDataPipe,
        fn: Callable[[Any], Any],
        max_bytes: float | str,
        key: Callable[[Any], Any] | None = None,
        folder: str | os.PathLike[str] | None = None,
    ) -> None:
        check_source(source, "cached_map")
        if not callable(fn):
            raise TypeError(f"cached_map needs a function of one item, but got fn={reprlib.repr(fn)}.")
        if key is not None and not callable(key):
            raise TypeError(
                f"key={reprlib.repr(key)} is not a function. Pass one that picks an item's identity, "
                "such as operator.itemgetter('path')."
            )
        super().__init__(source)
        self.max_bytes, store = open_store(max_bytes, folder)
        self._cached = _Cached(fn, key, store, Isolation.of(fn), "cached_map")

    def cache_info(self) -> CacheInfo:
        """How full the cache is, whichever processes filled it."""
        return CacheInfo(*self._cached.store.totals(), self.max_bytes)

    def _function(self) -> Callable[[Any], Any]:
        return self._cached

    def _describe(self) -> str:
        return f"cached_map({graph.function_name(self._cached.fn)}, {format_size(self.max_bytes)})"


class _Cached:
    """The function that a cache applies to each item: a look-up, and on a miss the user's ``fn``."""

    _name = "cached_map"  # older pickles lack it

    def __init__(
        self,
        fn: Callable[[Any], Any],
        key: Callable[[Any], Any] | None,
        store: Store | FolderStore,
        isolation: Isolation,
        name: str,
    ) -> None:
        self.fn, self.key, self.store, self._isolation, self._name = fn, key, store, isolation, name

    def __call__(self, item: Any) -> Any:
        digest = self._digest(item if self.key is None else self.key(item))
        if (found := self._look_up(digest)) is None:
            # Take the turn first: waiting for it while holding the entry's lock could block another worker.
            with self._isolation.turn(), self.store.loading(digest):
                if (found := self._look_up(digest)) is None:
                    result, packed = self._load(item, digest)
                    self.store.put(digest, packed)
                    return result
        result, writer = found
        if writer is not None:
            self._check_hit(item, digest, result, writer)
        return result

    def _check_hit(self, item: Any, digest: bytes, hit: Any, writer: int) -> None:
        """Load this process's first hit from each writer again. One writer says nothing of another."""
        store, check = cast(FolderStore, self.store), (os.getpid(), writer)
        if not store.is_stale and check not in store.checked:
            with self._isolation.turn():
                fresh, _ = self._load(item, digest)
            if not _cache_key.are_equal(hit, fresh):
                store.is_stale = True
            store.checked.add(check)
        if store.is_stale:  # other threads, and ``on_error``, go on to later hits, and none may be used
            raise ValueError(
                f"The cache in {store.folder} differs from what loading gives now, so {reprlib.repr(item)} "
                "cannot be taken from it. If the data or the code has changed, delete the folder. Give each "
                "dataset a folder of its own, and cache only results that are the same in every run."
            )

    def _digest(self, key: Any) -> bytes:
        try:
            return _cache_key.digest(key)
        except Exception as error:
            raise TypeError(
                f"{self._name} cannot use {reprlib.repr(key)} as a key ({type(error).__name__}: {error}). "
                "Pass key=, a function that gives each item's index, path or other plain identity."
            ) from error

    def _look_up(self, digest: bytes) -> tuple[Any, int | None] | None:
        """Return the result and its writer."""
        if (hit := self.store.get(digest)) is not None:
            # Another loader's worker, or another program, may have stored a class that is not known here.
            with contextlib.suppress(Exception):
                return pickle.loads(hit.parts[0].data, buffers=hit.parts[1:]), hit.writer
        return None

    def _load(self, item: Any, digest: bytes) -> tuple[Any, codec.Packed]:
        result = self._isolation.call(self.fn, item, int.from_bytes(digest[:8], "little"))
        try:
            packed = codec.pack(result, writable=True, lasting=isinstance(self.store, FolderStore))
            # Return a copy, so that a miss has the same strides as a hit and shares no memory with ``fn``.
            copy = pickle.loads(packed.stream, buffers=[np.array(part) for part in packed.arrays])
        except Exception as error:
            raise TypeError(
                f"{self._name} cannot store what {graph.function_name(self.fn)} returned for "
                f"{reprlib.repr(item)} ({type(error).__name__}: {error}). Return tensors, arrays or other "
                "data that can be pickled."
            ) from error
        return copy, packed
