"""Open files, limited in number and private to each process.

A forked child inherits its parent's handles, with their file offsets. It never gets to use them: the fork
empties every cache, and the child's first look-up closes its copies. They have to be closed, not just
forgotten, because HDF5 and LMDB recognise a file that is open in the process and would go on sharing it.
Closing waits for that look-up so that no foreign code runs inside the fork.
"""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
H = TypeVar("H")

_STATE_VERSION = 1
_OWN_ATTRIBUTES = ("_open_fn", "_max_open", "_handles", "_lock")

_caches: weakref.WeakValueDictionary[int, HandleCache[Any, Any]] = weakref.WeakValueDictionary()
_inherited: list[object] = []  # the parent's handles, until the first look-up in this process
_abandoned: list[object] = []  # handles that another thread was using at the fork, unsafe even to close


class HandleCache(Generic[K, H]):
    """The most recently used open files of this process: ``cache[key]`` is ``open_fn(key)``, opened once.

    No handle crosses a fork, a pickle or a copy; each process opens its own. Look a handle up every time
    you need it, since it is closed when it is evicted::

        files = HandleCache(h5py.File, max_open=32)
        image = files[path]["images"][row]

    Args:
        open_fn: Takes a key, usually a path, and returns a handle for reading. The handle's ``close()``
            is called, if it has one, on eviction, on :meth:`close` and when the cache is collected.
        max_open: The most handles open at once in each process.
    """

    # Without this, Python would iterate by calling open_fn(0), open_fn(1), ...
    __iter__ = None

    def __init__(self, open_fn: Callable[[K], H], max_open: int = 32) -> None:
        if not callable(open_fn):
            raise TypeError(
                f"open_fn must be a function that opens a key, such as h5py.File; got {open_fn!r}"
            )
        try:
            max_open = operator.index(max_open)
        except TypeError:
            raise TypeError(f"max_open must be an integer, got {max_open!r}") from None
        if max_open < 1:
            raise ValueError(f"max_open must be at least 1, got {max_open}")
        self._open_fn = open_fn
        self._max_open = max_open
        self._handles: OrderedDict[K, H] = OrderedDict()
        self._lock = threading.RLock()
        _caches[id(self)] = self
        weakref.finalize(self, _close_all, self._handles)

    def __getitem__(self, key: K) -> H:
        with self._lock:
            if key in self._handles:
                self._handles.move_to_end(key)
                return self._handles[key]
            _close_inherited()
            while len(self._handles) >= self._max_open:
                _close(self._handles.popitem(last=False)[1])
            handle = self._handles[key] = self._open_fn(key)
            return handle

    def __contains__(self, key: object) -> bool:
        """Whether ``key`` is open in this process."""
        return key in self._handles

    def __len__(self) -> int:
        """The number of handles open in this process."""
        return len(self._handles)

    def close(self) -> None:
        """Close every handle of this process. A later look-up opens its file again."""
        with self._lock:
            _close_inherited()
            _close_all(self._handles)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._open_fn!r}, max_open={self._max_open})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _STATE_VERSION,
            "open_fn": self._open_fn,
            "max_open": self._max_open,
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _STATE_VERSION:
            raise ValueError("This HandleCache was pickled by a newer torchdata-ext; upgrade to open it")
        HandleCache.__init__(self, state["open_fn"], state["max_open"])
        vars(self).update(state["attributes"])

    def _disown(self) -> None:
        """Give up the parent's handles and lock. Runs in a child that was just forked."""
        idle = self._lock.acquire(blocking=False)
        (_inherited if idle else _abandoned).extend(self._handles.values())
        self._handles.clear()
        self._lock = threading.RLock()


def _close(handle: object) -> None:
    if (close := getattr(handle, "close", None)) is not None:
        close()


def _close_all(handles: OrderedDict[K, H]) -> None:
    with contextlib.ExitStack() as stack:  # a close that fails does not keep the others open
        while handles:
            stack.callback(_close, handles.popitem()[1])


def _close_inherited() -> None:
    while _inherited:
        with contextlib.suppress(Exception):  # some libraries refuse to touch a handle after a fork
            _close(_inherited.pop())


def _after_fork_in_child() -> None:
    for cache in list(_caches.values()):
        cache._disown()


os.register_at_fork(after_in_child=_after_fork_in_child)
