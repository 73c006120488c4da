"""What the monitor records. Sizes are bytes, and None is a figure that the system does not give."""

from collections.abc import Collection, Iterable
from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, NamedTuple

PROCESS_SIZES = ("rss", "pss", "uss", "anonymous", "file", "shared", "swap")
TREE_SIZES = ("total_pss", "unmapped", "shm_used", "shm_size", "cgroup_used", "cgroup_limit")


class _Growing:
    """Gives a record from an older release's pickle the defaults of the fields that it lacks."""

    __slots__ = ()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            field = self.__dataclass_fields__.get(name)
            if field is None or field.default is MISSING:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            return field.default


@dataclass(frozen=True, slots=True)
class ProcessMemory(_Growing):
    """One process in a ``MemorySnapshot``; ``anonymous``, ``file`` and ``shared`` add up to ``pss``."""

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
    job: str | None = None  # such as "training", "worker 3" or "fork server"
    loader: int | None = None  # the number of the one that it does that for, among its training process's


@dataclass(frozen=True, slots=True)
class MemorySnapshot(_Growing):
    """The monitor's reading of a process tree, which holds ``total_pss + unmapped`` bytes of RAM."""

    time: float
    processes: tuple[ProcessMemory, ...]
    total_pss: int | None
    unmapped: int | None
    shm_used: int | None
    shm_size: int | None
    cgroup_used: int | None
    cgroup_limit: int | None
    estimated: bool = False  # PSS and USS are the last page walk's, moved by the change in RSS since


class Mark(NamedTuple):
    time: float
    label: str


def titles(processes: Collection[ProcessMemory]) -> dict[int, str]:
    """What a table or a plot calls each pid. It names the loaders if there are several."""
    are_several = len({process.loader for process in processes} - {None}) > 1
    return {
        one.pid: f"loader {one.loader} {one.job}" if are_several and one.loader else one.job or one.name
        for one in processes
    }


def column_sum(processes: Iterable[ProcessMemory], field: str) -> int | None:
    known = [size for process in processes if (size := getattr(process, field)) is not None]
    return sum(known) if known else None


def footprint(snapshot: MemorySnapshot) -> int:
    """The one figure by which snapshots are compared: RAM held or, without PSS, summed RSS."""
    if snapshot.total_pss is None:
        return column_sum(snapshot.processes, "rss") or 0
    return snapshot.total_pss + (snapshot.unmapped or 0)
