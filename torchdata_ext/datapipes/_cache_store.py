"""An append-only map from digests to packed values, in shared memory, for processes that may die at any time.

    | root | node | node | ... ->          free          <- ... | value | value |

The nodes form a trie: each holds one entry, and two bits of a digest pick among its four children. So the
index never has to be resized, and takes memory only for the entries that exist. The root holds the totals.

Readers take no lock. A writer, under the lock, writes the value and its node into free space, then moves the
totals, and last stores the node's number in its parent: one aligned word, which is there whole or not at all.
Whatever it leaves when it is killed is either unreachable or complete.

Locks are POSIX record locks, which the kernel releases when their process dies and which no child inherits.
Byte 0 is the writers' lock. The others stand for digests that are being loaded. A record lock does not
keep out the threads of its own process, so a thread first takes a lock of the process that stands for the
same byte. Threads that read, or that load different entries, do not wait for each other.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._system import segments, shm
from torchdata_ext._transport.codec import Packed
from torchdata_ext.datapipes._cache_key import DIGEST_BYTES

_CHILDREN = 4
_WORD_BYTES = 8
_NODE = struct.Struct(f"={_CHILDREN * _WORD_BYTES}x{DIGEST_BYTES}sQQ")  # digest, value offset, part count
_NODE_WORDS = _NODE.size // _WORD_BYTES
_TOTALS = struct.Struct("=QQ")  # nodes, bytes of values
_TOTALS_OFFSET = _CHILDREN * _WORD_BYTES
_MAX_SIZE_BYTES = 1 << 42  # of address space; only what is written takes memory
_WRITER_LOCK_BYTE = 0

_thread_lock = threading.Lock()  # for the writers' byte
_loading: dict[tuple[bytes, int], Any] = {}  # by store and byte, a lock that the thread which loads holds


def _after_fork() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()
    _loading.clear()


os.register_at_fork(after_in_child=_after_fork)


class Store(NotUserData):
    """One process's handle on the shared cache of a ``cached_map``."""

    def __init__(self, segment: segments.Segment) -> None:
        self._segment, self._file = segment, segment.file
        self._size = len(segment.view)
        self._words = segment.view[: self._size - self._size % _WORD_BYTES].cast("Q")
        self._refused = False

    @staticmethod
    def open(max_bytes: int, token: bytes | None = None) -> Store:
        """Return the store that ``token`` names if this process has it, and otherwise an empty one."""
        segment = segments.find(token) if token else None
        size = min(max(max_bytes, _NODE.size), _MAX_SIZE_BYTES)
        return Store(segment or segments.Segment(shm.create(size), token))

    def __reduce__(self) -> tuple[object, ...]:
        if segments.can_send():
            return Store, (self._segment,)
        return Store.open, (self._size, self._segment.token)

    def totals(self) -> tuple[int, int]:
        """Return the number of entries, and the bytes that they and the index take."""
        with self._writing():
            nodes, value_bytes = _TOTALS.unpack_from(self._segment.view, _TOTALS_OFFSET)
        return nodes, nodes * _NODE.size + value_bytes

    def get(self, digest: bytes) -> list[np.ndarray] | None:
        """Return fresh copies of an entry's pickle stream and arrays, or None if there is no entry."""
        node, _ = self._find(digest)
        if not node:
            return None
        _, offset, count = _NODE.unpack_from(self._segment.view, node * _NODE.size)
        # Unlike the mapping, pread costs no page faults and keeps the cache out of each worker's RSS.
        sizes = struct.unpack(f"={count}Q", os.pread(self._file.fileno(), count * _WORD_BYTES, offset))
        offset += count * _WORD_BYTES
        parts = [np.empty(size, np.uint8) for size in sizes]
        for part in parts:
            rest = part.data
            while rest:
                done = os.preadv(self._file.fileno(), [rest], offset)
                rest, offset = rest[done:], offset + done
        return parts

    def put(self, digest: bytes, value: Packed) -> None:
        """Add an entry if it fits. Nothing is ever evicted."""
        sizes = [len(value.stream), *map(len, value.arrays)]
        parts = [memoryview(struct.pack(f"={len(sizes)}Q", *sizes) + value.stream), *value.arrays]
        with self._writing():
            found, link = self._find(digest)
            nodes, value_bytes = _TOTALS.unpack_from(self._segment.view, _TOTALS_OFFSET)
            node, value_bytes = nodes + 1, value_bytes + sum(map(len, parts))
            start = offset = self._size - value_bytes
            self._refused = not found and start < (node + 1) * _NODE.size
            if found or self._refused:
                return
            for part in parts:
                shm.write(self._file, part, offset)
                offset += len(part)
            # These calls also order the writes for a reader on another core.
            shm.write(self._file, _NODE.pack(digest, start, len(sizes)), node * _NODE.size)
            shm.write(self._file, _TOTALS.pack(node, value_bytes), _TOTALS_OFFSET)
            self._words[link] = node

    def _find(self, digest: bytes) -> tuple[int, int]:
        """Return the digest's node (0 if it has none), and the index of the word that links to that place."""
        words, view, path, node = self._words, self._segment.view, int.from_bytes(digest, "little"), 0
        while True:
            link = node * _NODE_WORDS + path % _CHILDREN
            node, path = words[link], path // _CHILDREN
            if not node or _NODE.unpack_from(view, node * _NODE.size)[0] == digest:
                return node, link

    @contextlib.contextmanager
    def loading(self, digest: bytes) -> Iterator[None]:
        """Wait for a thread or process that is loading this entry, or else make others wait for this one.

        Nobody waits once the store is full. Those that did wait continue in parallel, without the lock.
        """
        if self._refused:
            yield
            return
        byte = 1 + (int.from_bytes(digest[:8], "little") >> 2)
        name, own = (self._segment.token, byte), threading.RLock()
        with own:
            try:
                first = _loading.setdefault(name, own)
                if first is own:
                    with self._loading_for_this_process(byte):
                        yield
                    return
            finally:
                if _loading.get(name) is own:
                    del _loading[name]
        with first:
            pass
        yield

    @contextlib.contextmanager
    def _loading_for_this_process(self, byte: int) -> Iterator[None]:
        claimed = self._lock(byte, wait=False)
        try:
            if not claimed and self._lock(byte, wait=True):
                self._unlock(byte)
            yield
        finally:
            if claimed:
                self._unlock(byte)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with _thread_lock:
            try:
                while not self._lock(_WRITER_LOCK_BYTE, wait=True):
                    os.sched_yield()
                yield
            finally:
                self._unlock(_WRITER_LOCK_BYTE)

    def _lock(self, byte: int, wait: bool) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), 1, byte)
        except OSError as error:
            # The kernel does not tell a process's threads apart, so it may report a false deadlock.
            if error.errno not in (errno.EACCES, errno.EAGAIN, errno.EDEADLK):
                raise
            return False
        return True

    def _unlock(self, byte: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, byte)
