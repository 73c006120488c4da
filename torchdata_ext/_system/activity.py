"""What a thread, and the threads and processes that work for it, are doing at this moment."""

import contextlib
import os
from collections.abc import Collection
from typing import NamedTuple

from torchdata_ext._system import resources

_STATE, _MAJOR_FAULTS, _THREADS = 0, 9, 17  # in ``stat``, after the name


class Activity(NamedTuple):
    on_storage: bool = False  # in an uninterruptible wait
    major_faults: int = 0  # of the thread, so far
    helper_runs: bool = False  # another thread or a child, such as a decoder's, runs or is in line for a core
    runs: bool = False  # a helper does, or the thread itself. It is known only where there are helpers


def of_thread(thread: int, without: Collection[int], with_children: bool) -> Activity:
    """Both take the kernel's numbers of threads. Nothing is known without ``/proc``."""
    fields = resources.read_at_once(f"self/task/{thread}/stat").rpartition(b")")[2].split()
    if len(fields) <= _THREADS:
        return Activity()
    faults = int(fields[_MAJOR_FAULTS])
    children = resources.read_at_once(f"self/task/{thread}/children").split() if with_children else []
    if int(fields[_THREADS]) <= 1 + len(without) and not children:
        return Activity(fields[_STATE] == b"D", faults)
    # These reads give up the GIL, so a thread that has only been waiting for it shows as running.
    own, helpers = _state("self", thread), set()
    for process in ("self", *map(bytes.decode, children)):
        for other in _threads(process):
            if "R" not in helpers and other != thread and other not in without:
                helpers.add(_state(process, other))
    runs = own == "R" or "R" in helpers
    return Activity(not runs and (own == "D" or "D" in helpers), faults, "R" in helpers, runs)


def _threads(process: str) -> list[int]:
    with contextlib.suppress(OSError):
        return sorted(map(int, os.listdir(f"{resources.PROC}/{process}/task")), reverse=True)
    return []


def _state(process: str, thread: int) -> str:
    return resources.read(f"{resources.PROC}/{process}/task/{thread}/stat").rpartition(")")[2][1:2]
