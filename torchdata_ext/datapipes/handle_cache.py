"""Open files, limited in number and private to each process.

A forked child inherits its parent's handles, with their file offsets. It never gets to use them: the fork
empties every cache, and the child's first look-up closes its copies. They have to be closed, not just
forgotten, because HDF5 and LMDB recognise a file that is open in the process and would go on sharing it.
Closing waits for that look-up so that no foreign code runs inside the fork.

Threads share the handles. A look-up has no end that the cache could see, so a thread is taken to be using its
last few handles for as long as it lives, and no other thread evicts those. The lock guards only the
book-keeping: files are opened and closed without it, and meanwhile their keys are marked as changing.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from torchdata_ext.datapipes import _sources

K = TypeVar("K", bound=Hashable)
H = TypeVar("H")

_STATE_VERSION = 1
_OWN_ATTRIBUTES = ("_open_fn", "_max_open", "_handles", "_changing", "_changed", "_thread", "_users")
_KEPT_PER_THREAD = 4
# The way in to the plain file, in this order: from NumPy's .npz, a zip, a tar, a text file and a gzip file.
_WRAPPED = ("zip", "fp", "fileobj", "buffer", "fileobj")

_caches: weakref.WeakValueDictionary[int, HandleCache[Any, Any]] = weakref.WeakValueDictionary()
_inherited: list[object] = []  # the parent's handles, until the first look-up in this process
_abandoned: list[object] = []  # handles that another thread was using at the fork, unsafe even to close
_inherited_lock = threading.RLock()


class _User:
    """The keys that one thread looked up last, the newest at the end. It is freed when the thread ends."""

    def __init__(self) -> None:
        self.keys: dict[Hashable, None] = {}


class HandleCache(Generic[K, H]):
    """The most recently used open files of this process: ``cache[key]`` is ``open_fn(key)``, opened once.

    No handle crosses a fork, a pickle or a copy; each process opens its own. Look a handle up every time
    you need it, since it is closed when it is evicted::

        files = HandleCache(h5py.File, max_open=32)
        image = files[path]["images"][row]

    Threads share the handles, and open different files at the same time. The last four handles that a thread
    looked up are not evicted by any other thread, even if that leaves more than ``max_open`` open.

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
        self._open_fn = open_fn
        self._max_open = _sources.positive("max_open", max_open)
        self._handles: OrderedDict[K, H] = OrderedDict()
        self._reset_threads()
        _caches[id(self)] = self
        weakref.finalize(self, _close_all, self._handles)

    def _reset_threads(self) -> None:
        self._changing: dict[K, int] = {}  # keys that are being opened or closed, and by which thread
        self._changed = threading.Condition()
        self._thread = threading.local()
        self._users: weakref.WeakSet[_User] = weakref.WeakSet()

    def __getitem__(self, key: K) -> H:
        me = threading.get_ident()
        try:
            with self._changed:
                self._note_use(key)
                while self._changing.get(key, me) != me:
                    self._changed.wait()
                if key in self._handles:
                    self._handles.move_to_end(key)
                    return self._handles[key]
                self._changing[key] = me
            _close_inherited()
            self._evict(me)
            handle = self._open_fn(key)
            with self._changed:
                self._note_use(key)  # again, since open_fn may have looked up other keys
                self._handles[key] = handle
            return handle
        finally:
            if self._changing.get(key) == me:
                self._finish([key])

    def _note_use(self, key: K) -> None:
        user = getattr(self._thread, "user", None)
        if user is None:
            user = self._thread.user = _User()
            self._users.add(user)
        user.keys.pop(key, None)
        user.keys[key] = None
        if len(user.keys) > min(self._max_open, _KEPT_PER_THREAD):
            del user.keys[next(iter(user.keys))]

    def _evict(self, me: int) -> None:
        """Close the least recently used handles that no thread is using, until those being opened fit."""
        with self._changed:
            excess = len(self._handles) + len(self._changing) - self._max_open
            if excess <= 0:
                return
            in_use = {key for user in self._users for key in user.keys}
            unused = itertools.islice((key for key in self._handles if key not in in_use), excess)
            evicted = self._take_out(list(unused), me)
        self._close_taken(evicted)

    def _take_out(self, keys: list[K], me: int) -> dict[K, H]:
        # Until a handle is closed its key stays marked, because LMDB cannot open a file twice.
        self._changing.update(dict.fromkeys(keys, me))
        return {key: self._handles.pop(key) for key in keys}

    def _close_taken(self, handles: dict[K, H]) -> None:
        try:
            _close_all(handles.copy())
        finally:
            self._finish(handles)

    def _finish(self, keys: Iterable[K]) -> None:
        with self._changed:
            for key in keys:
                self._changing.pop(key, None)
            self._changed.notify_all()

    def __contains__(self, key: object) -> bool:
        """Whether ``key`` is open in this process."""
        return key in self._handles

    def __len__(self) -> int:
        """The number of handles open in this process."""
        return len(self._handles)

    def close(self) -> None:
        """Close every handle of this process. A later look-up opens its file again.

        That includes the handles of other threads, so call it when they have finished reading.
        """
        me = threading.get_ident()
        _close_inherited()
        with self._changed:
            self._changed.wait_for(lambda: set(self._changing.values()) <= {me})
            handles = self._take_out(list(self._handles), me)
        self._close_taken(handles)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._open_fn!r}, max_open={self._max_open})"

    def __getstate__(self) -> dict[str, Any]:
        return _sources.state_of(
            self, _OWN_ATTRIBUTES, version=_STATE_VERSION, open_fn=self._open_fn, max_open=self._max_open
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        _sources.restore(self, state, "HandleCache", _STATE_VERSION)
        HandleCache.__init__(self, state["open_fn"], state["max_open"])

    def _disown(self) -> None:
        """Give up the parent's handles and lock. Runs in a child that was just forked."""
        idle = self._changed.acquire(blocking=False) and not self._changing
        (_inherited if idle else _abandoned).extend(self._handles.values())
        self._handles.clear()
        self._reset_threads()


def _close(handle: object) -> None:
    if (close := getattr(handle, "close", None)) is not None:
        close()


def _close_all(handles: dict[K, H]) -> None:
    with contextlib.ExitStack() as stack:  # a close that fails does not keep the others open
        while handles:
            stack.callback(_close, handles.popitem()[1])


def _close_inherited() -> None:
    with _inherited_lock:  # no thread may open a file before the last inherited one is closed
        while _inherited:
            handle = _inherited.pop()
            with contextlib.suppress(Exception):
                _renew_read_lock(handle)
            with contextlib.suppress(Exception):  # some libraries refuse to touch a handle after a fork
                _close(handle)


def _renew_read_lock(handle: object) -> None:
    """Python's files are locked during a read. If a thread was in one at the fork, closing would hang."""
    for name in _WRAPPED:
        handle = getattr(handle, name, handle)
    if isinstance(handle, io.BufferedReader):
        io.BufferedReader.__init__(handle, handle.raw)


def _after_fork_in_child() -> None:
    global _inherited_lock
    _inherited_lock = threading.RLock()
    for cache in list(_caches.values()):
        cache._disown()


os.register_at_fork(after_in_child=_after_fork_in_child)
