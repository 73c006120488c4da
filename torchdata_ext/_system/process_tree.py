"""Tracks the descendants of a process over time."""

import os
from collections import defaultdict
from contextlib import suppress

import psutil

UNREADABLE = (psutil.Error, OSError)  # the process has ended, or belongs to another user

# Unrelated pids are skipped for this many scans only, because the tree may reuse one of them.
_RECHECK_UNRELATED_SCANS = 32


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except PermissionError:
        return True
    except (ProcessLookupError, OverflowError):
        return False
    return True


class ProcessTree:
    """A process and its descendants, including those that were seen once and have since been orphaned.

    ``psutil.Process.children`` would lose those orphans, and reads every process of the machine on each call.
    The kernel's ``children`` files skip live processes while others exit; see proc_tid_children(5).
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._members: dict[int, psutil.Process] = {}
        self._unrelated: set[int] = set()
        self._scans = 0
        with suppress(*UNREADABLE):
            self._members[pid] = psutil.Process(pid)
        self.hidden = not self._members and exists(pid)  # /proc is not mounted, or has `hidepid`

    def root_is_alive(self) -> bool:
        if self.hidden:
            return exists(self.pid)
        root = self._members.get(self.pid)
        try:
            return root is not None and root.is_running() and root.status() != psutil.STATUS_ZOMBIE
        except UNREADABLE:
            return False

    def members(self) -> list[psutil.Process]:
        """Return the members, each after its parent. Zombies are among them."""
        members = []
        for process in self._members.values():
            with suppress(*UNREADABLE):
                if process.is_running():  # false also for a reused pid
                    members.append(process)
        if members:
            new = self._new_processes({process.pid for process in members})
            for parent in members:  # the list grows as it is walked
                members += new.pop(parent.pid, [])
            self._unrelated.update(process.pid for others in new.values() for process in others)
        self._members = {process.pid: process for process in members}
        return members

    def _new_processes(self, known: set[int]) -> dict[int, list[psutil.Process]]:
        """Return the processes that were not seen before, by the pid of their parent."""
        self._scans += 1
        if self._scans % _RECHECK_UNRELATED_SCANS == 0:
            self._unrelated.clear()
        by_parent = defaultdict(list)
        with suppress(*UNREADABLE):
            pids = set(psutil.pids())
            self._unrelated &= pids
            for pid in sorted(pids - known - self._unrelated):
                with suppress(*UNREADABLE):
                    process = psutil.Process(pid)
                    by_parent[process.ppid()].append(process)
        return by_parent
