"""Nameless shared memory, and mappings of it that hold no descriptor (Python's ``mmap`` holds one each)."""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import sys
import tempfile
import weakref
from typing import Any

import numpy as np

PAGE = mmap.PAGESIZE
NAME = "torchdata_ext"
_MADV_POPULATE_READ = 22  # Linux 5.14; older kernels refuse it, and the pages are faulted in on use

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def create(size: int) -> io.FileIO:
    """Make a file that has no name, takes memory only where it is written, and dies with its last user."""
    try:
        fd = os.memfd_create(NAME)
    except (AttributeError, OSError):
        # Not /dev/shm, which containers keep small.
        fd, path = tempfile.mkstemp(prefix=NAME)
        os.unlink(path)
    file = io.FileIO(fd, "r+")
    file.truncate(size)
    return file


def size_of(file: io.FileIO) -> int:
    return os.fstat(file.fileno()).st_size


def write(file: io.FileIO, data: bytes | memoryview, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        done = os.pwrite(file.fileno(), rest, offset)
        rest, offset = rest[done:], offset + done


class Exporter:
    """Shows NumPy a range of addresses. Every array and tensor over the range keeps this object alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


class Mapping:
    """A shared, writable mapping of a whole file. It lasts until the last view of it is gone."""

    def __init__(self, file: io.FileIO) -> None:
        self.size = size_of(file)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self.address: int = _libc.mmap(None, self.size, access, mmap.MAP_SHARED, file.fileno(), 0)
        if self.address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map {self.size} bytes of shared memory: {os.strerror(code)}")
        self._bytes = np.asarray(Exporter(self.address, self.size, None))  # never handed out
        self.unmap = weakref.finalize(self, _libc.munmap, self.address, self.size)
        self.unmap.atexit = False  # type: ignore[misc]

    def view(self, offset: int, size: int) -> np.ndarray:
        if offset < 0 or offset + size > self.size:
            raise ValueError(f"bytes {offset} to {offset + size} lie outside a mapping of {self.size}")
        return np.asarray(Exporter(self.address + offset, size, self))

    def copy(self, offset: int, size: int) -> np.ndarray:
        return self._bytes[offset : offset + size].copy()

    def populate(self, offset: int, size: int) -> None:
        """Fault a range in with one call instead of one trap for each page."""
        if sys.platform == "linux":
            start = offset - offset % PAGE
            _libc.madvise(self.address + start, offset + size - start, _MADV_POPULATE_READ)

    def punch(self, offset: int, size: int) -> None:
        """Free whole pages at once, whoever else maps them. Elsewhere than Linux they go with the file."""
        if size > 0 and hasattr(mmap, "MADV_REMOVE"):
            _libc.madvise(self.address + offset, size, mmap.MADV_REMOVE)
