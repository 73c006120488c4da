"""Measures this process's heap and, under glibc, controls when freed memory goes back to the system."""

import ctypes
import math
import mmap
import os
from collections.abc import Callable

import psutil

from torchdata_ext._system import resources, shm

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_HEAP_BLOCK_BYTES = 32 << 20  # the highest mmap threshold that glibc accepts
_SWEPT_BYTES_PER_S = 32 << 20
_SWEEP_FROM_BYTES = 4 << 20
_WORTH_A_TRIM_S = 0.02  # a trim of a fragmented heap, and the page faults after it, take up to 8 ms

_libc = ctypes.CDLL(None)
GLIBC = _libc if hasattr(_libc, "gnu_get_libc_version") else None


def trim() -> None:
    """Return freed heap to the system."""
    if GLIBC is not None:
        GLIBC.malloc_trim(ctypes.c_size_t(0))


def trim_after(cpu_s: float) -> None:
    """Trim the caller's heap, unless loading took so little time that the trim would be most of the cost."""
    if cpu_s >= _WORTH_A_TRIM_S:
        trim()


def reuse_freed_blocks() -> None:
    """Serve sample-sized blocks from the heap and keep them until ``trim``.

    By default glibc gives the top of the heap back as soon as two samples' worth is free, and the next
    sample faults it in again.
    """
    set_by_user = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if GLIBC is not None and not set_by_user:
        GLIBC.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES)
        GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_HEAP_BLOCK_BYTES)


class Sweeper:
    """Trims a worker's heap when it has grown, as often as the page faults after a trim cost little.

    Torch asks for aligned blocks. glibc cuts each from a larger one, and hands the leftovers on both sides to
    the next small requests. While such a neighbour lives, the freed block cannot merge and is too short for
    another aligned request of its size. So each small object that stays can cost a whole sample's memory.
    """

    def __init__(self, read: Callable[[], int]) -> None:
        self._read, self._trimmed_at = read, 0.0
        self._trimmed_to = read()
        self._level: float = self._trimmed_to  # the least memory between tasks, since the last trim

    def note(self, level: int, now: float) -> None:
        """Take the memory after a task or an epoch."""
        self._level = min(self._level, level)
        # The next task faults in again what it needs. The growth, and the time since, must be worth that.
        grown, needed = level - self._level, self._level - self._trimmed_to
        if grown >= _SWEEP_FROM_BYTES and grown + (now - self._trimmed_at) * _SWEPT_BYTES_PER_S >= needed:
            trim()
            self._trimmed_at, self._trimmed_to, self._level = now, self._read(), math.inf


class Gauge:
    """Reads the anonymous memory of the process that made it, cheaply enough for every task.

    That is RSS less its shared pages. gVisor and macOS report no shared pages, so every buffer or file that
    a worker touched would look like a leak. There the mappings are counted one by one. That takes
    milliseconds, so it is done again only when RSS has moved.
    """

    _RECOUNT_AFTER_BYTES = 8 << 20

    def __init__(self) -> None:
        try:
            self._statm: int | None = os.open(f"{resources.PROC}/self/statm", os.O_RDONLY)
            shm.on_death(self, os.close, self._statm)
        except OSError:
            self._statm = None
        self._counted = self._resident_when_counted = 0

    def read(self) -> int:
        resident, shared = self._resident_and_shared()
        if shared:  # never 0 where it is reported, since the interpreter's own code is among it
            return resident - shared
        if not self._counted or abs(resident - self._resident_when_counted) >= self._RECOUNT_AFTER_BYTES:
            self._counted = self._count_mappings() or resident
            self._resident_when_counted = resident
        return self._counted

    def _resident_and_shared(self) -> tuple[int, int]:
        if self._statm is None:
            info = psutil.Process().memory_info()
            return info.rss, getattr(info, "shared", 0)
        pages = os.pread(self._statm, 128, 0).split()
        return int(pages[1]) * mmap.PAGESIZE, int(pages[2]) * mmap.PAGESIZE

    @staticmethod
    def _count_mappings() -> int:
        """Return the anonymous bytes, or without ``/proc`` the private ones, or 0 if neither is known."""
        if smaps := resources.read(f"{resources.PROC}/self/smaps"):
            return 1024 * sum(int(rest.split(None, 1)[0]) for rest in smaps.split("\nAnonymous:")[1:])
        try:
            return psutil.Process().memory_full_info().uss
        except (psutil.Error, OSError):
            return 0
