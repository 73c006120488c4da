"""The monitor's slow readings: a walk of every process's page tables, and what the tree holds beside them."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from torchdata_ext._engine.process_names import Duty
from torchdata_ext._system import process_tree, resources, shared_files, smaps
from torchdata_ext._system.process_tree import UNREADABLE, Member, ProcessTree
from torchdata_ext.monitor._records import PROCESS_SIZES, MemorySnapshot, ProcessMemory

_SHMEM = re.compile(rb"\nShmem:\s*(\d+)")
_SAME_SHARED_BYTES = 1 << 20


class Surroundings(NamedTuple):
    """The shared files and the limits around a tree. Reading them costs more with each descriptor."""

    files: Mapping[smaps.FileId, int]  # the bytes of each shared-memory file that the tree keeps alive
    machine_shared: int  # all the shared memory of the machine, when those were listed
    limits: tuple[int | None, int | None, int | None, int | None]  # the last four sizes of a snapshot


class Walk(NamedTuple):
    """An exact snapshot, with what later estimates start from."""

    snapshot: MemorySnapshot
    counted: Mapping[int, Member]  # by pid: the kernel's counters when each process was walked
    surroundings: Surroundings


def machine_shared_bytes() -> int:
    match = _SHMEM.search(resources.read_at_once("meminfo"))
    return int(match[1]) << 10 if match else 0


def look_around(pids: Sequence[int], last: Surroundings | None = None) -> Surroundings:
    """The files of ``last`` stand while the machine has as much shared memory as it had then."""
    shared = machine_shared_bytes()
    if last is not None and shared and abs(shared - last.machine_shared) < _SAME_SHARED_BYTES:
        files, shared = last.files, last.machine_shared
    else:
        files = shared_files.held_files(pids)
    shm_used, shm_size = shared_files.shm_usage(pids[0]) or (None, None)
    cgroup_used, cgroup_limit = resources.cgroup_memory(pids[0]) or (None, None)
    return Surroundings(files, shared, (shm_used, shm_size, cgroup_used, cgroup_limit))


def walk(tree: ProcessTree, members: Sequence[Member], jobs: Mapping[int, Duty], time: float) -> Walk:
    first = members[0].pid if members else tree.pid
    tmpfs = smaps.tmpfs_devices(first)
    processes, counted = [], {}
    for member in members:
        if found := _read(member, tmpfs):
            counted[member.pid], sizes = found
            fields: dict[str, Any] = sizes | jobs[member.pid]._asdict()
            processes.append(ProcessMemory(member.pid, member.ppid, member.name, **fields))
    if tree.hidden and tree.root_is_alive():
        processes.append(ProcessMemory(tree.pid, None, "?"))

    total_pss = unmapped = None
    around = look_around(list(counted) or [first])
    shared_pss = {process.pid: process.shared for process in processes if process.shared is not None}
    if shared_pss or not processes:
        total_pss = sum(process.pss or 0 for process in processes)
        unmapped = shared_files.unmapped_bytes(around.files, shared_pss, tmpfs) if processes else 0
    return Walk(MemorySnapshot(time, tuple(processes), total_pss, unmapped, *around.limits), counted, around)


def has_ended(member: Member) -> bool:
    """A process that is exiting gives up its memory a moment before it becomes a zombie."""
    return member.is_zombie or (psutil.LINUX and member.anonymous is None and not member.rss)


def _read(member: Member, tmpfs: Collection[int]) -> tuple[Member, dict[str, int]] | None:
    """Return the counters of a process and what can be known of its sizes, or None if it has ended."""
    pages, now = smaps.pages(member.pid, tmpfs), process_tree.look_again(member)
    if now is None or has_ended(now):
        return None
    if pages is None:
        sizes = {"rss": now.rss} if now.rss else {}  # on Linux, anyone may read this much
        if not psutil.LINUX:
            with suppress(*UNREADABLE):
                sizes["uss"] = psutil.Process(member.pid).memory_full_info().uss
        return now, sizes
    # The walk's own count, or memory that was freed just after it would stay in every estimate.
    anonymous = None if now.anonymous is None else pages.resident_anonymous
    return now._replace(anonymous=anonymous), {name: getattr(pages, name) for name in PROCESS_SIZES}
