"""What a thread, and the threads and processes that work for it, are doing at this moment."""

import contextlib
import os
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from torchdata_ext._system import resources

_STATE, _MAJOR_FAULTS, _THREADS = 0, 9, 17  # in ``stat``, after the name
_RUNNING_SHARE = 0.9  # of the time since the last look, which then needs no file


class Activity(NamedTuple):
    on_storage: bool = False
    helper_runs: bool = False  # another thread or a child, such as a decoder's, runs or is in line for a core
    runs: bool = False  # a helper does, or the thread itself. It may be unknown where there are no helpers


class WatchedThread:
    """The thread that makes this. Another asks what it does, of which nothing is known without ``/proc``."""

    def __init__(self, with_children: bool) -> None:
        self._thread, self._with_children = threading.get_native_id(), with_children
        has_clock = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if has_clock else None
        self._cpu_s = time.thread_time()
        self._faults: bytes | None = None

    def activity(self, since_s: float, without: Collection[int]) -> Activity:
        """It was last asked so long ago. ``without`` has the kernel's numbers of threads that do not help."""
        before_s, faults, self._faults = self._cpu_s, self._faults, None
        with contextlib.suppress(OSError):  # it has ended
            self._cpu_s = before_s if self._clock is None else time.clock_gettime(self._clock)
        if _RUNNING_SHARE * since_s < self._cpu_s - before_s < since_s / _RUNNING_SHARE:
            return Activity(runs=True)
        task = f"self/task/{self._thread}"
        fields = resources.read_at_once(f"{task}/stat").rpartition(b")")[2].split()
        if len(fields) <= _THREADS:
            return Activity()
        # A page fault may hold the GIL, so that nobody sees the wait itself.
        has_faulted, self._faults = faults not in (None, fields[_MAJOR_FAULTS]), fields[_MAJOR_FAULTS]
        children = resources.read_at_once(f"{task}/children").split() if self._with_children else []
        if int(fields[_THREADS]) <= 1 + len(without) and not children:
            return Activity(has_faulted or fields[_STATE] == b"D")
        # These reads give up the GIL, so a thread that has only been waiting for it shows as running.
        own, helpers = _state("self", self._thread), set()
        for process in ("self", *map(bytes.decode, children)):
            for other in _threads(process):
                if "R" not in helpers and other != self._thread and other not in without:
                    helpers.add(_state(process, other))
        # A helper may just have woken it.
        runs = own == "R" or "R" in helpers or _state("self", self._thread) == "R"
        return Activity(has_faulted or (not runs and "D" in (own, *helpers)), "R" in helpers, runs)


def _threads(process: str) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(map(int, os.listdir(f"{resources.PROC}/{process}/task")), reverse=True)
    return []


def _state(process: str, thread: int) -> str:
    return resources.read(f"{resources.PROC}/{process}/task/{thread}/stat").rpartition(")")[2][1:2]
