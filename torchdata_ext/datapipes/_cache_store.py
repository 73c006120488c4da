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
import io
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._system import segments, shm
from torchdata_ext._transport.codec import Packed
from torchdata_ext.datapipes._cache_key import DIGEST_BYTES

_CHILDREN = 4
_WORD_BYTES = 8
LINKS_BYTES = _CHILDREN * _WORD_BYTES
NODE = struct.Struct(f"<{_CHILDREN}Q{DIGEST_BYTES}sQQ")
_NODE_WORDS = NODE.size // _WORD_BYTES
_TOTALS = struct.Struct("=QQ")  # nodes, bytes of values
_TOTALS_OFFSET = LINKS_BYTES
_MAX_SIZE_BYTES = 1 << 42  # of address space; only what is written takes memory
_WRITER_LOCK_BYTE = 0

_thread_lock = threading.Lock()  # for the writers' byte
_loading: dict[tuple[bytes, int], Any] = {}  # by store and byte, a lock that the thread which loads holds


def _after_fork() -> None:
    global _thread_lock
    _thread_lock = threading.Lock()
    _loading.clear()


os.register_at_fork(after_in_child=_after_fork)


class StoredValue(NamedTuple):
    """What a node holds after its links."""

    digest: bytes
    offset: int
    part_count: int


class Hit(NamedTuple):
    parts: list[np.ndarray]  # fresh copies of an entry's pickle stream and arrays
    writer: int | None = None  # on disk, the mark of the opening that wrote it


def find(digest: bytes, node_at: Callable[[int], Any]) -> tuple[int, int, StoredValue | None]:
    """Return the number of the digest's node, the index of the word that links to its place, and its entry.

    ``node_at`` unpacks a node, or gives None. A child is younger than its parent, so no damage makes a loop.
    """
    path, number, node = int.from_bytes(digest, "little"), 0, node_at(0)
    while True:
        path, branch = divmod(path, _CHILDREN)
        link, child = number * _NODE_WORDS + branch, node[branch] if node else 0
        if child <= number or (node := node_at(child)) is None:
            return 0, link, None
        if node[_CHILDREN] == digest:
            return child, link, StoredValue(*node[_CHILDREN:])
        number = child


def read_parts(file: io.FileIO, sizes: Sequence[int], offset: int) -> list[np.ndarray]:
    """Unlike a mapping, pread costs no page faults and keeps the cache out of each worker's RSS."""
    parts = [np.empty(size, np.uint8) for size in sizes]
    for part in parts:
        rest = part.data
        while rest:
            if not (done := os.preadv(file.fileno(), [rest], offset)):
                raise EOFError
            rest, offset = rest[done:], offset + done
    return parts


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
        size = min(max(max_bytes, NODE.size), _MAX_SIZE_BYTES)
        return Store(segment or segments.Segment(shm.create(size), token))

    def __reduce__(self) -> tuple[object, ...]:
        if segments.can_send():
            return Store, (self._segment,)
        return Store.open, (self._size, self._segment.token)

    def totals(self) -> tuple[int, int]:
        """Return the number of entries, and the bytes that they and the index take."""
        with self._writing():
            nodes, value_bytes = _TOTALS.unpack_from(self._segment.view, _TOTALS_OFFSET)
        return nodes, nodes * NODE.size + value_bytes

    def get(self, digest: bytes) -> Hit | None:
        *_, entry = find(digest, self._node_at)
        if entry is None:
            return None
        head = os.pread(self._file.fileno(), entry.part_count * _WORD_BYTES, entry.offset)
        sizes = struct.unpack(f"={entry.part_count}Q", head)
        return Hit(read_parts(self._file, sizes, entry.offset + len(head)))

    def put(self, digest: bytes, value: Packed) -> bool:
        """Add an entry if it is new and fits, and say whether it was added. Nothing is ever evicted."""
        sizes = [len(value.stream), *map(len, value.arrays)]
        parts = [memoryview(struct.pack(f"={len(sizes)}Q", *sizes) + value.stream), *value.arrays]
        with self._writing():
            found, link, _ = find(digest, self._node_at)
            nodes, value_bytes = _TOTALS.unpack_from(self._segment.view, _TOTALS_OFFSET)
            node, value_bytes = nodes + 1, value_bytes + sum(map(len, parts))
            start = offset = self._size - value_bytes
            self._refused = not found and start < (node + 1) * NODE.size
            if found or self._refused:
                return False
            for part in parts:
                shm.write(self._file, part, offset)
                offset += len(part)
            # These calls also order the writes for a reader on another core.
            shm.write(self._file, NODE.pack(0, 0, 0, 0, digest, start, len(sizes)), node * NODE.size)
            shm.write(self._file, _TOTALS.pack(node, value_bytes), _TOTALS_OFFSET)
            self._words[link] = node
        return True

    def _node_at(self, number: int) -> tuple[Any, ...]:
        return NODE.unpack_from(self._segment.view, number * NODE.size)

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
