"""The cache of ``_cache_store`` in two files, for programs that share a folder and may die at any time.

The index has that module's nodes, and the root's digest is a random salt. The other file has the values. Both
only grow, so their sizes are the totals. This is a stored format (docs/formats.md).

Readers take no lock, and trust nothing: a value counts only if its checksums, which cover its key, are right.
So a kill, a power cut or any damage costs a miss. A writer, under the lock, appends the value and then its
node, and last links that node to its parent. A damaged value is appended again, and its node is corrected.

Each opening of the folder may be by other code or on other data, so each value has the mark of its writer.

No file stays open between two calls, so there is nothing for a fork to inherit. Nobody waits long for the
lock, since its holder may be another program that has been stopped.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import io
import operator
import os
import re
import struct
import time
import warnings
from collections.abc import Iterator
from typing import Any

import xxhash

from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._system import segments, shm
from torchdata_ext._system.identity import RunMark
from torchdata_ext._transport.codec import Packed
from torchdata_ext.datapipes._cache_key import DIGEST_BYTES
from torchdata_ext.datapipes._cache_store import LINKS_BYTES, NODE, Hit, Store, StoredValue, find, read_parts

_VERSION = 1
_INDEX, _VALUES = (f"torchdata-ext-cache-{_VERSION}.{ending}" for ending in ("index", "values"))
_OF_ANY_VERSION = re.compile(r"torchdata-ext-cache-(\d+)\.\w+")
_WORD = struct.Struct("<Q")
_WORDS_AFTER_SIZES = 3  # in a value's head: the writer and two checksums
_MOST_PARTS = 1 << 16
_PATIENCE_S = 2.0
_RETRY_S = 0.0005
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FolderStore(NotUserData):
    """One process's handle on a cache on disk."""

    def __init__(self, folder: str, max_bytes: int, writer: RunMark, salt: bytes, warned: Store) -> None:
        self.folder, self._max_bytes, self._writer = folder, max_bytes, writer
        # If the folder is deleted and filled by another program, the two share no key.
        self._salt = salt
        self._warned = warned  # has an entry once any worker has warned
        self._patience_s = _PATIENCE_S
        self.checked: set[tuple[int, int]] = set()  # pids, each with a writer whose entry it has loaded again
        self.is_stale = False  # such a load has differed

    @staticmethod
    def open(folder: str, max_bytes: int, writer: RunMark) -> FolderStore:
        """Take up the cache that the folder has, or start one."""
        store = FolderStore(folder, max_bytes, writer, os.urandom(DIGEST_BYTES), Store.open(4 * NODE.size))
        try:
            _claim(folder)
            if not store._has_root():
                with store._writing(os.O_CREAT):
                    pass
            with store._file(_INDEX) as index:
                root = _node_at(index, 0)
            store._salt = store._salt if root is None else StoredValue(*root[4:]).digest
        except OSError as error:
            if error.errno not in _FULL:
                message = f"Cannot keep a cache in this folder ({error.strerror}). Give another"
                raise OSError(error.errno, message, folder) from None
            store._warn_once(error)
        return store

    def __reduce__(self) -> tuple[object, ...]:
        if segments.can_send():
            return FolderStore, (self.folder, self._max_bytes, self._writer, self._salt, self._warned)
        return FolderStore.open, (self.folder, self._max_bytes, self._writer)

    def _file(self, name: str, flags: int = os.O_RDONLY) -> io.FileIO:
        fd = os.open(f"{self.folder}/{name}", flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        return io.FileIO(fd, "r+" if flags & os.O_RDWR else "r")

    def _size(self, name: str) -> int:
        try:
            return os.stat(f"{self.folder}/{name}").st_size
        except FileNotFoundError:
            return 0

    def _has_root(self) -> bool:
        return self._size(_INDEX) >= NODE.size and os.path.exists(f"{self.folder}/{_VALUES}")

    def _salted(self, digest: bytes) -> bytes:
        return bytes(map(operator.xor, digest, self._salt))

    def totals(self) -> tuple[int, int]:
        """Return the number of entries, and the bytes of both files."""
        index_bytes = self._size(_INDEX)
        return max(0, index_bytes // NODE.size - 1), index_bytes + self._size(_VALUES)

    def loading(self, digest: bytes) -> contextlib.AbstractContextManager[None]:
        """Nobody waits for an entry that another is loading."""
        return contextlib.nullcontext()

    def get(self, digest: bytes) -> Hit | None:
        """Return None if there is no whole entry."""
        with contextlib.suppress(OSError), self._file(_INDEX) as index:
            *_, entry = find(self._salted(digest), functools.partial(_node_at, index))
            if entry is not None:
                with self._file(_VALUES) as values:
                    return _read(values, entry)
        return None

    def put(self, digest: bytes, value: Packed) -> None:
        """Add an entry if it fits. Nothing is ever evicted."""
        key, parts = self._salted(digest), [memoryview(value.stream), *value.arrays]
        head_bytes = _WORD.size * (len(parts) + _WORDS_AFTER_SIZES)
        needed = NODE.size + head_bytes + sum(map(len, parts))
        try:
            if len(parts) > _MOST_PARTS or self.totals()[1] + needed > self._max_bytes:
                return
            head = struct.pack(f"<{len(parts) + 2}Q", *map(len, parts), self._writer.number, _checksum(parts))
            head += _WORD.pack(_checksum([key, head]))
            with self._writing() as files:
                if files is not None and sum(map(shm.size_of, files)) + needed <= self._max_bytes:
                    _add(*files, key, head, parts)
        except OSError as error:
            self._warn_once(error)

    @contextlib.contextmanager
    def _writing(self, flags: int = 0) -> Iterator[tuple[io.FileIO, io.FileIO] | None]:
        """Give the index and the values, or None if the lock stays taken."""
        with self._file(_INDEX, os.O_RDWR | flags) as index, self._file(_VALUES, os.O_RDWR | flags) as values:
            try:
                if not self._lock(index):
                    yield None
                    return
                if shm.size_of(index) < NODE.size:
                    values.truncate(0)
                    shm.write(index, NODE.pack(0, 0, 0, 0, self._salt, 0, 0), 0)
                yield index, values
            finally:
                fcntl.flock(index, fcntl.LOCK_UN)  # closing is not enough if another thread has forked

    def _lock(self, index: io.FileIO) -> bool:
        """After one wait in vain, only try, until that succeeds."""
        deadline = time.monotonic() + self._patience_s
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._patience_s = _PATIENCE_S
                return True
            if time.monotonic() >= deadline:
                self._patience_s = 0
                return False
            time.sleep(_RETRY_S)

    def _warn_once(self, error: OSError) -> None:
        is_first = True
        with contextlib.suppress(OSError):  # a limit on the size of files holds for shared memory too
            is_first = self._warned.put(bytes(DIGEST_BYTES), Packed(b"", []))
        if is_first:
            fix = "Free some space, or lower max_bytes" if error.errno in _FULL else "Give another folder"
            warnings.warn(
                f"The cache in {self.folder} cannot be written ({error.strerror}), so the items that it "
                f"lacks are loaded each time. {fix}.",
                stacklevel=1,
            )


def _claim(folder: str) -> None:
    """Make the folder, or check that it holds nothing but a cache."""
    os.makedirs(folder, exist_ok=True)
    with os.scandir(folder) as entries:
        for entry in entries:
            match = _OF_ANY_VERSION.fullmatch(entry.name)
            if match and int(match[1]) > _VERSION:
                raise ValueError(
                    f"The cache in {folder} has format {match[1]}, and this torchdata-ext reads formats "
                    f"up to {_VERSION}. Upgrade it, or give another folder."
                )
            if entry.name not in (_INDEX, _VALUES, ".DS_Store") or not entry.is_file(follow_symlinks=False):
                raise ValueError(
                    f"{folder} holds {entry.name!r}, which is no part of a cache, and was left as it is. "
                    f"Give the cache a folder of its own, such as {os.path.join(folder, 'cache')!r}."
                )


def _node_at(index: io.FileIO, number: int) -> tuple[Any, ...] | None:
    data = os.pread(index.fileno(), NODE.size, number * NODE.size) if number < 1 << 48 else b""
    return NODE.unpack(data) if len(data) == NODE.size else None


def _checksum(parts: list[Any]) -> int:
    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.intdigest()


def _read(values: io.FileIO, entry: StoredValue) -> Hit | None:
    """The head has a checksum of its own, so that no damaged size is ever allocated."""
    words = entry.part_count + _WORDS_AFTER_SIZES
    head_bytes = _WORD.size * words
    if entry.part_count > _MOST_PARTS or entry.offset + head_bytes > shm.size_of(values):
        return None
    head = os.pread(values.fileno(), head_bytes, entry.offset).ljust(head_bytes)
    *sizes, writer, of_parts, of_head = struct.unpack(f"<{words}Q", head)
    if of_head != _checksum([entry.digest, head[: -_WORD.size]]):
        return None
    with contextlib.suppress(EOFError):
        parts = read_parts(values, sizes, entry.offset + head_bytes)
        if _checksum(parts) == of_parts:
            return Hit(parts, writer)
    return None


def _add(index: io.FileIO, values: io.FileIO, key: bytes, head: bytes, parts: list[memoryview]) -> None:
    number, link, entry = find(key, functools.partial(_node_at, index))
    if entry is not None and _read(values, entry) is not None:
        return
    start = offset = shm.size_of(values)
    fields = NODE.pack(0, 0, 0, 0, key, start, len(parts))
    try:
        for part in (memoryview(head), *parts):
            shm.write(values, part, offset)
            offset += len(part)
        if entry is None:
            number = shm.size_of(index) // NODE.size
            shm.write(index, fields, number * NODE.size)
            shm.write(index, _WORD.pack(number), link * _WORD.size)
        else:
            shm.write(index, fields[LINKS_BYTES:], number * NODE.size + LINKS_BYTES)
    except OSError:
        values.truncate(start)
        raise
