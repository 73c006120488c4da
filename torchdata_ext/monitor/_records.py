"""What the monitor records. Sizes are bytes, and None is a figure that the system does not give."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

PROCESS_SIZES = ("rss", "pss", "uss", "anonymous", "file", "shared", "swap")
TREE_SIZES = ("total_pss", "unmapped", "shm_used", "shm_size", "cgroup_used", "cgroup_limit")


@dataclass(frozen=True, slots=True)
class ProcessMemory:
    """One process in a ``Snapshot``; ``anonymous``, ``file`` and ``shared`` add up to ``pss``."""

    pid: int
    ppid: int | None
    name: str
    rss: int | None = None
    pss: int | None = None
    uss: int | None = None
    anonymous: int | None = None
    file: int | None = None
    shared: int | None = None
    swap: int | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The monitor's reading of a process tree, which holds ``total_pss + unmapped`` bytes of RAM."""

    time: float
    processes: tuple[ProcessMemory, ...]
    total_pss: int | None
    unmapped: int | None
    shm_used: int | None
    shm_size: int | None
    cgroup_used: int | None
    cgroup_limit: int | None


class Mark(NamedTuple):
    """A labelled moment in the history, made by ``MemoryMonitor.mark``."""

    time: float
    label: str


def column_sum(processes: Iterable[ProcessMemory], field: str) -> int | None:
    known = [size for process in processes if (size := getattr(process, field)) is not None]
    return sum(known) if known else None


def footprint(snapshot: Snapshot) -> int:
    """The one figure by which snapshots are compared: RAM held or, without PSS, summed RSS."""
    if snapshot.total_pss is None:
        return column_sum(snapshot.processes, "rss") or 0
    return snapshot.total_pss + (snapshot.unmapped or 0)
