"""Tracks the descendants of a process over time, with the figures that the kernel has ready for each.

None of them needs a walk of page tables, so reading a process costs the same whatever it holds.
"""

import ctypes
import mmap
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from torchdata_ext._system import resources

UNREADABLE = (psutil.Error, OSError)  # the process has ended, or belongs to another user

# An unrelated pid is read again once in this many listings, because the tree may have reused it.
_RECHECK_UNRELATED_LISTINGS = 32
_MOST_QUICK_SCANS, _MOST_RECENT_PIDS = 32, 256
_PF_FORKNOEXEC = 0x40
_MOST_FILE_BYTES = 16 << 10
_SIZES = re.compile(
    rb"RssAnon:\s*(\d+) kB\nRssFile:\s*(\d+) kB\nRssShmem:\s*(\d+) kB.*?VmSwap:\s*(\d+)", re.S
)

# Calls through this keep the GIL. Beside a thread that computes, each call that gave it up could wait 5 ms
# to get it back, which is a second for 30 processes.
_libc = ctypes.PyDLL(None)


class Member(NamedTuple):
    """One process at one moment, as ``ProcessTree.members`` gives it. Sizes count shared pages in full."""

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

    @property
    def key(self) -> tuple[int, float]:
        return self.pid, self.started


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True


def read_at_once(name: str) -> bytes:
    """Read a short file of ``/proc`` that never blocks, without letting other threads run meanwhile."""
    descriptor = _libc.open(os.fsencode(f"{resources.PROC}/{name}"), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    try:
        text = ctypes.create_string_buffer(_MOST_FILE_BYTES)
        _libc.read(descriptor, text, ctypes.c_size_t(_MOST_FILE_BYTES - 1))
        return text.value
    finally:
        _libc.close(descriptor)


def look_at(pid: int) -> Member | None:
    """Return None if the process is gone or hidden. See proc_pid_stat(5) and proc_pid_status(5)."""
    head, _, rest = read_at_once(f"{pid}/stat").rpartition(b") ")
    if not head:
        return _look_with_psutil(pid)
    fields, name = rest.split(None, 22), os.fsdecode(head.partition(b"(")[2])
    identity = pid, int(fields[1]), name, int(fields[19]), fields[0] in b"ZX"
    is_fork = bool(int(fields[6]) & _PF_FORKNOEXEC)
    if (sizes := _SIZES.search(read_at_once(f"{pid}/status"))) is None:  # it is exiting, or this is gVisor
        return Member(*identity, is_fork, int(fields[21]) * mmap.PAGESIZE)
    anonymous, file, shared, swap = (int(kib) << 10 for kib in sizes.groups())
    return Member(*identity, is_fork, anonymous + file + shared, anonymous, file, shared, swap)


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
            recent = self._recent_pids()
            is_quick = quickly and recent is not None and self._quick_scans < _MOST_QUICK_SCANS
            self._quick_scans = self._quick_scans + 1 if is_quick else 0
            pids = set(filter(_is_process, recent or ())) if is_quick else self._unknown_pids(recent or ())
            new = defaultdict(list)
            for other in filter(None, map(look_at, sorted(pids - {member.pid for member in members}))):
                new[other.ppid].append(other)
            for parent in members:  # the list grows as it is walked
                members += new.pop(parent.pid, [])
            if not is_quick:
                self._unrelated.update(other.pid for others in new.values() for other in others)
        self._members = members
        return members

    def _recent_pids(self) -> range | None:
        """Those given out since the scan before the last, since a process shows after it has its pid."""
        last = int(read_at_once("sys/kernel/ns_last_pid") or 0)  # see pid_namespaces(7)
        since, self._last_pids = self._last_pids[0], (self._last_pids[1], last)
        return range(since + 1, last + 1) if since and 0 <= last - since <= _MOST_RECENT_PIDS else None

    def _unknown_pids(self, recent: Iterable[int]) -> set[int]:
        """List the machine's processes, without most of those that are known to be unrelated."""
        self._listings += 1
        pids, turn = set[int](), self._listings % _RECHECK_UNRELATED_LISTINGS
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
