"""Nameless shared memory, and mappings of it that hold no descriptor (Python's ``mmap`` holds one each)."""

import ctypes
import errno
import io
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from torchdata_ext._system import resources, syscalls

PAGE = mmap.PAGESIZE
HUGE_PAGE = resources.read_int("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") or 0  # 0 without them
NAME = "torchdata_ext"
_MADV_POPULATE_READ = 22  # Linux 5.14; older kernels refuse it, and the pages are faulted in on use
_MADV_COLLAPSE = 25  # Linux 6.1
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def on_death(obj: object, callback: Callable[..., object], *args: Any) -> Callable[[], object]:
    """A finalizer that does not run at exit, when a thread may still be using the memory."""
    finalizer = weakref.finalize(obj, callback, *args)
    finalizer.atexit = False  # type: ignore[misc]
    return finalizer


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def create(size: int) -> io.FileIO:
    """Make a file that has no name, takes memory only where it is written, and dies with its last user."""
    try:
        file = syscalls.memfd_create(NAME)
    except OSError:
        # Not /dev/shm, which containers keep small.
        fd, path = tempfile.mkstemp(prefix=NAME)
        file = io.FileIO(fd, "r+")
        os.unlink(path)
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
    """Exposes a range of addresses to NumPy; every array over the range keeps it, and so ``owner``, alive."""

    def __init__(self, address: int, size: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


def _mmap(address: int | None, size: int, access: int, flags: int, fd: int) -> int:
    found = _libc.mmap(address, size, access, flags, fd, 0)
    if found == _MAP_FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map {size} bytes of shared memory: {os.strerror(code)}")
    return found


def map_read_only(file: BinaryIO, size: int, advice: int) -> np.ndarray:
    """The first bytes of a file. ``advice`` is a ``MADV_*``."""
    try:
        address = _mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno())
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise OSError(error.errno, f"Cannot map {size} bytes: {reason}", file.name) from None
    _libc.madvise(address, size, advice)  # only a hint, so a refusal is ignored
    return _owning_array(address, size)


def map_private(file: io.FileIO) -> np.ndarray:
    """The bytes of a file. They take memory of their own only where they are written."""
    size = size_of(file)
    address = _mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, file.fileno())
    return _owning_array(address, size)


def _owning_array(address: int, size: int) -> np.ndarray:
    """The range is unmapped when the array and all its views are gone."""
    exporter = Exporter(address, size, None)
    on_death(exporter, _libc.munmap, address, size)
    return np.asarray(exporter)


def _map(file: io.FileIO, size: int) -> int:
    """Map a file at an address aligned to the huge page size, so that huge pages can back it."""
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if not 0 < HUGE_PAGE <= size:
        return _mmap(None, size, access, mmap.MAP_SHARED, file.fileno())
    reserved_size = whole_pages(size) + HUGE_PAGE
    reserved = _mmap(None, reserved_size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    start = reserved + -reserved % HUGE_PAGE
    try:
        _mmap(start, size, access, mmap.MAP_SHARED | _MAP_FIXED, file.fileno())
    except OSError:
        _libc.munmap(reserved, reserved_size)
        raise
    end = start + whole_pages(size)
    _libc.munmap(reserved, start - reserved)
    _libc.munmap(end, reserved + reserved_size - end)
    return start


class Mapping:
    """A shared, writable mapping of a whole file, which lasts until the last view of it is gone."""

    def __init__(self, file: io.FileIO) -> None:
        self.size = size_of(file)
        self.address = _map(file, self.size)
        self._bytes = np.asarray(Exporter(self.address, self.size, None))  # stays private: it has no owner
        self.unmap = on_death(self, _libc.munmap, self.address, self.size)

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

    def make_resident(self, offset: int, size: int) -> None:
        """As ``populate``, on any kernel. The pages then count towards this process's RSS and PSS."""
        if _libc.madvise(self.address + offset, size, _MADV_POPULATE_READ):
            self._bytes[offset : offset + size : PAGE].max()

    def mark_as_inherited(self, offset: int, size: int) -> None:
        """Leave a flag in ``smaps`` for the monitor. The advice itself matters only for swapped pages."""
        _libc.madvise(self.address + offset, size, mmap.MADV_RANDOM)

    def make_huge(self, number: int) -> bool:
        """Turn the ``number``-th range into a huge page, keeping its bytes. Return False if none is free."""
        self.populate(number * HUGE_PAGE, PAGE)  # the kernel refuses a range with no page at all
        failed = _libc.madvise(self.address + number * HUGE_PAGE, HUGE_PAGE, _MADV_COLLAPSE)
        return not failed or ctypes.get_errno() == errno.EAGAIN  # another process is collapsing the range

    def punch(self, offset: int, size: int) -> None:
        """Free whole pages at once, whoever else maps them. Outside Linux they stay until the file goes."""
        if size > 0 and hasattr(mmap, "MADV_REMOVE"):
            _libc.madvise(self.address + offset, size, mmap.MADV_REMOVE)
