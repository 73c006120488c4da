"""This process's heap: its size, and how glibc keeps and returns it. Without glibc, only the size."""

from __future__ import annotations

import ctypes
import mmap
import os

import psutil

from torchdata_ext._system import resources

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 << 20  # the most that glibc accepts


def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None)
    return library if hasattr(library, "gnu_get_libc_version") else None


GLIBC = _glibc()


def trim() -> None:
    """Return freed heap to the system."""
    if GLIBC is not None:
        GLIBC.malloc_trim(ctypes.c_size_t(0))


def reuse_freed_blocks() -> None:
    """Serve sample-sized blocks from the heap and keep them until ``trim``.

    By default glibc gives the top of the heap back as soon as two samples' worth is free, and the next
    sample faults it in again.
    """
    chosen = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if GLIBC is not None and not chosen:
        GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)


class Gauge:
    """Reads the anonymous memory of the process that made it, cheaply enough for every task."""

    def __init__(self) -> None:
        try:
            self._statm: int | None = os.open(f"{resources.PROC}/self/statm", os.O_RDONLY)
        except OSError:
            self._statm = None

    def read(self) -> int:
        if self._statm is None:
            info = psutil.Process().memory_info()
            return info.rss - getattr(info, "shared", 0)
        pages = os.pread(self._statm, 128, 0).split()
        return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
