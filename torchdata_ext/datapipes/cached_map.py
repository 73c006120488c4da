"""A map whose results are kept in one cache for all workers and epochs."""

import contextlib
import pickle
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.pipes import PerItem
from torchdata_ext._pipes.resumable import Resumable
from torchdata_ext._system.sizes import format_size, parse_size
from torchdata_ext._transport import codec
from torchdata_ext.datapipes import _cache_key
from torchdata_ext.datapipes._bounded import check_source
from torchdata_ext.datapipes._cache_store import Store
from torchdata_ext.datapipes._isolation import Isolation

_MISSING = object()


class CacheInfo(NamedTuple):
    entries: int
    bytes: int
    max_bytes: int


class CachedMap(Resumable, PerItem):
    """Applies ``fn`` to each item and keeps the results in shared memory (functional name: ``cached_map``).

    One cache serves all workers, all epochs and all copies of the pipe. It fills and then holds: nothing is
    evicted. Each result is a fresh copy, so changing it does not change the cache.

    The result must depend on the key alone. Random numbers that ``fn`` draws do: they are the same in every
    epoch, cached or not. Put random augmentation into a ``map`` after this.

    Args:
        source: The pipe of items, such as indices or paths.
        fn: Loads one item. Its results must be picklable.
        max_bytes: The size of the cache: a number, ``"2GiB"`` or ``"25%"``. Only what is filled takes memory.
        key: ``key(item)`` identifies an item's result. By default the item itself does.
    """

    def __init__(
        self,
        source: IterDataPipe,
        fn: Callable[[Any], Any],
        max_bytes: float | str,
        key: Callable[[Any], Any] | None = None,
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
        self.max_bytes = parse_size(max_bytes, "max_bytes")
        self._cached = _Cached(fn, key, Store.open(self.max_bytes))

    def cache_info(self) -> CacheInfo:
        """How full the cache is, whichever processes filled it."""
        return CacheInfo(*self._cached.store.totals(), self.max_bytes)

    def _function(self) -> Callable[[Any], Any]:
        return self._cached

    def _describe(self) -> str:
        return f"cached_map({graph.function_name(self._cached.fn)}, {format_size(self.max_bytes)})"


class _Cached:
    """The function that a ``CachedMap`` applies to each item: a look-up, and on a miss the user's ``fn``."""

    def __init__(self, fn: Callable[[Any], Any], key: Callable[[Any], Any] | None, store: Store) -> None:
        self.fn, self.key, self.store = fn, key, store
        self._isolation = Isolation.of(fn)

    def __call__(self, item: Any) -> Any:
        digest = self._digest(item if self.key is None else self.key(item))
        result = self._look_up(digest)
        if result is _MISSING:
            # Take the turn first: waiting for it while holding the entry's lock could block another worker.
            with self._isolation.turn(), self.store.loading(digest):
                result = self._look_up(digest)
                if result is _MISSING:
                    result = self._load(item, digest)
        return result

    def _digest(self, key: Any) -> bytes:
        try:
            return _cache_key.digest(key)
        except Exception as error:
            raise TypeError(
                f"cached_map cannot use {reprlib.repr(key)} as a key ({type(error).__name__}: {error}). Pass "
                "key=, a function that gives each item's index, path or other plain identity."
            ) from error

    def _look_up(self, digest: bytes) -> Any:
        parts = self.store.get(digest)
        if parts is not None:
            # Another loader's worker may have put a class here that this process knows under another name.
            with contextlib.suppress(KeyError, AttributeError, ImportError):
                return pickle.loads(parts[0].data, buffers=parts[1:])
        return _MISSING

    def _load(self, item: Any, digest: bytes) -> Any:
        result = self._isolation.call(self.fn, item, int.from_bytes(digest[:8], "little"))
        try:
            packed = codec.pack(result, writable=True)
            # Return a copy, so that a miss has the same strides as a hit and shares no memory with ``fn``.
            copy = pickle.loads(packed.stream, buffers=[np.array(part) for part in packed.arrays])
        except Exception as error:
            raise TypeError(
                f"cached_map cannot store what {graph.function_name(self.fn)} returned for "
                f"{reprlib.repr(item)} ({type(error).__name__}: {error}). Return tensors, arrays or other "
                "data that can be pickled."
            ) from error
        self.store.put(digest, packed)
        return copy
