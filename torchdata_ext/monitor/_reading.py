"""Take one snapshot of a process tree."""

from collections.abc import Collection
from contextlib import suppress

import psutil

from torchdata_ext._system import resources, shared_files, smaps
from torchdata_ext._system.process_tree import UNREADABLE, ProcessTree
from torchdata_ext.monitor._records import ProcessMemory, Snapshot


def take_snapshot(tree: ProcessTree, time: float) -> Snapshot:
    members = tree.members()
    first = members[0].pid if members else tree.pid
    tmpfs = smaps.tmpfs_devices(first)
    processes = [row for process in members if (row := _read(process, tmpfs))]
    if tree.hidden and tree.root_is_alive():
        processes.append(ProcessMemory(tree.pid, None, "?"))

    total_pss = unmapped = None
    shared_pss = {process.pid: process.shared for process in processes if process.shared is not None}
    if shared_pss or not processes:
        total_pss = sum(process.pss or 0 for process in processes)
        unmapped = shared_files.unmapped_bytes(shared_pss, tmpfs)
    shm_used, shm_size = shared_files.shm_usage(first) or (None, None)
    cgroup_used, cgroup_limit = resources.cgroup_memory(first) or (None, None)
    return Snapshot(
        time, tuple(processes), total_pss, unmapped, shm_used, shm_size, cgroup_used, cgroup_limit
    )


def _read(process: psutil.Process, tmpfs: Collection[int]) -> ProcessMemory | None:
    """Return what can be known of a process, or None if it has ended."""
    pages = smaps.pages(process.pid, tmpfs)
    sizes = pages._asdict() if pages else _portable_sizes(process)
    try:
        # A process that is exiting gives up its memory a moment before it becomes a zombie.
        if sizes.get("rss") == 0 and not sizes.get("swap"):
            return None
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return ProcessMemory(process.pid, process.ppid(), process.name(), **sizes)
    except psutil.NoSuchProcess:
        return None
    except UNREADABLE:
        return ProcessMemory(process.pid, None, "?", **sizes)


def _portable_sizes(process: psutil.Process) -> dict[str, int]:
    sizes = {}
    with suppress(*UNREADABLE):
        sizes["rss"] = process.memory_info().rss  # on Linux, anyone may read this much
        if not psutil.LINUX:
            sizes["uss"] = process.memory_full_info().uss
    return sizes
