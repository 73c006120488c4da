"""Tracks the descendants of a process over time, with the figures that the kernel has ready for each.

None of them needs a walk of page tables, so reading a process costs the same whatever it holds.
"""

import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from torchdata_ext._system.resources import read_at_once

UNREADABLE = (psutil.Error, OSError)  # the process has ended, or belongs to another user

# An unrelated pid is read again once in this many listings, because the tree may have reused it.
_RECHECK_UNRELATED_LISTINGS = 32
_MOST_QUICK_SCANS, _MOST_RECENT_PIDS = 32, 256
_PF_FORKNOEXEC = 0x40
_SIZES = re.compile(
    rb"RssAnon:\s*(\d+) kB\nRssFile:\s*(\d+) kB\nRssShmem:\s*(\d+) kB.*?VmSwap:\s*(\d+)", re.S
)


class Member(NamedTuple):
    """One process at one moment. Sizes count shared pages in full."""

    pid: int
    ppid: int
    name: str
    started: float  # it tells two processes with one pid apart
    is_zombie: bool = False
    is_fork: bool = False  # it has not called exec since its fork
    rss: int = 0
    # The parts of ``rss``. Where the system does not give them, ``anonymous`` is None.
    anonymous: int | None = None
    file: int = 0
    shared: int = 0
    swap: int = 0


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True


def look_at(pid: int) -> Member | None:
    """Return None if the process is gone or hidden. See proc_pid_stat(5) and proc_pid_status(5)."""
    head, _, rest = read_at_once(f"{pid}/stat").rpartition(b") ")
    if not head:
        return _look_with_psutil(pid)
    fields, name = rest.split(None, 22), os.fsdecode(head.partition(b"(")[2])
    ppid, flags, started, resident_pages = int(fields[1]), int(fields[6]), int(fields[19]), int(fields[21])
    identity = pid, ppid, name, started, fields[0] in b"ZX", bool(flags & _PF_FORKNOEXEC)
    if (sizes := _SIZES.search(read_at_once(f"{pid}/status"))) is None:  # it is exiting, or this is gVisor
        return Member(*identity, resident_pages * mmap.PAGESIZE)
    anonymous, file, shared, swap = (int(kib) << 10 for kib in sizes.groups())
    return Member(*identity, anonymous + file + shared, anonymous, file, shared, swap)


def _look_with_psutil(pid: int) -> Member | None:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            is_zombie = process.status() == psutil.STATUS_ZOMBIE
            member = Member(pid, process.ppid(), process.name(), process.create_time(), is_zombie)
            with suppress(psutil.AccessDenied, psutil.ZombieProcess):
                member = member._replace(rss=process.memory_info().rss)
    except (*UNREADABLE, OverflowError):
        return None
    return member


class ProcessTree:
    """A process and its descendants, including those that were seen once and have since been orphaned.

    ``psutil.Process.children`` would lose those orphans, and reads every process of the machine on each call.
    The kernel's ``children`` files skip live processes while others exit; see proc_tid_children(5).
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._root = look_at(pid)
        self._members = [self._root] if self._root else []
        self._unrelated: set[int] = set()
        self._listings = self._quick_scans = 0
        self._last_pids = 0, 0  # the kernel's latest, at each of the last two scans
        self.hidden = self._root is None and exists(pid)  # /proc is not mounted, or has `hidepid`

    def root_is_alive(self) -> bool:
        if self.hidden:
            return exists(self.pid)
        root = self._root and look_again(self._root)
        return root is not None and not root.is_zombie

    def members(self, quickly: bool = False) -> list[Member]:
        """Return the members, each after its parent. Zombies are among them.

        ``quickly`` looks for new ones only among the pids that were given out lately, if those are known.
        """
        members = list(filter(None, map(look_again, self._members)))
        if members:
            self._add_new(members, quickly)
        self._members = members
        return members

    def _add_new(self, members: list[Member], quickly: bool) -> None:
        recent = self._recent_pids()
        if quickly and recent is not None and self._quick_scans < _MOST_QUICK_SCANS:
            self._quick_scans += 1
            pids = set(filter(_is_process, recent))
        else:
            self._quick_scans = 0
            pids = self._unknown_pids(recent or ())
        children = defaultdict(list)
        for pid in sorted(pids - {member.pid for member in members}):
            if (other := look_at(pid)) is not None:
                children[other.ppid].append(other)
        for parent in members:  # the list grows as it is walked
            members += children.pop(parent.pid, [])
        if not self._quick_scans:
            self._unrelated.update(other.pid for others in children.values() for other in others)

    def _recent_pids(self) -> range | None:
        """Those given out since the scan before the last, since a process shows after it has its pid."""
        last = int(read_at_once("sys/kernel/ns_last_pid") or 0)  # see pid_namespaces(7)
        since, previous = self._last_pids
        self._last_pids = previous, last
        return range(since + 1, last + 1) if since and 0 <= last - since <= _MOST_RECENT_PIDS else None

    def _unknown_pids(self, recent: Iterable[int]) -> set[int]:
        """List the machine's processes, without most of those that are known to be unrelated."""
        self._listings += 1
        turn = self._listings % _RECHECK_UNRELATED_LISTINGS
        pids: set[int] = set()
        with suppress(*UNREADABLE):
            pids.update(psutil.pids())
        kept = (self._unrelated & pids).difference(recent)
        self._unrelated = {pid for pid in kept if pid % _RECHECK_UNRELATED_LISTINGS != turn}
        return pids - self._unrelated


def _is_process(pid: int) -> bool:
    """A thread has a number of the same kind, and a folder in ``/proc`` that no listing shows."""
    return b"\nTgid:\t%d\n" % pid in read_at_once(f"{pid}/status")


def look_again(member: Member) -> Member | None:
    """Return None also if another process has the pid by now."""
    now = look_at(member.pid)
    return now if now is not None and now.started == member.started else None
