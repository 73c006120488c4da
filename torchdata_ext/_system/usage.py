"""What the kernel has counted for this process and for the machine."""

from __future__ import annotations

import mmap
import resource
import threading
from typing import NamedTuple

from torchdata_ext._system import resources, smaps
from torchdata_ext._system.pacing import CpuAllowance

_PAGE_WALK_TIME_SHARE = 0.002
_MIN_FAULTS_BETWEEN_WALKS = 4096


class ProcessCounters(NamedTuple):
    """The CPU time, page faults and reads of one process, or a sum of several."""

    cpu_s: float = 0.0
    queued_s: float = 0.0  # ready to run, but waiting for a CPU
    minor_faults: int = 0
    major_faults: int = 0
    read_bytes: int = 0  # from storage, not from the page cache
    copied_bytes: int = 0  # by ``read`` and its kin, from anywhere; a memory map adds nothing
    system_s: float = 0.0  # the part of ``cpu_s`` in the kernel
    children_s: float = 0.0  # the CPU time of those that it has waited for

    def plus(self, other: ProcessCounters, sign: int = 1) -> ProcessCounters:
        return ProcessCounters._make(mine + sign * theirs for mine, theirs in zip(self, other, strict=True))


def counters() -> ProcessCounters:
    used, schedule = resource.getrusage(resource.RUSAGE_SELF), _words("self/schedstat")
    return ProcessCounters(
        cpu_s=used.ru_utime + used.ru_stime,
        queued_s=int(schedule[1]) / 1e9 if schedule else 0.0,
        minor_faults=used.ru_minflt,
        major_faults=used.ru_majflt,
        read_bytes=used.ru_inblock * 512,
        copied_bytes=_field("rchar:", _words("self/io")),
        system_s=used.ru_stime,
        children_s=sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]),
    )


class Outlook(NamedTuple):
    """This process's counters and two of the whole machine's, or their change."""

    own: ProcessCounters
    swapped_in_bytes: int
    refaulted_bytes: int  # of files, read again after the kernel had dropped them to make room

    def since(self, earlier: Outlook) -> Outlook:
        swapped = self.swapped_in_bytes - earlier.swapped_in_bytes
        refaulted = self.refaulted_bytes - earlier.refaulted_bytes
        return Outlook(self.own.plus(earlier.own, -1), swapped, refaulted)


def outlook() -> Outlook:
    words = _words("vmstat")
    refaults = _field("workingset_refault_file", words) or _field("workingset_refault", words)  # before 5.9
    return Outlook(counters(), _field("pswpin", words) * mmap.PAGESIZE, refaults * mmap.PAGESIZE)


def _words(name: str) -> list[str]:
    return resources.read(f"{resources.PROC}/{name}").split()


def _field(name: str, words: list[str]) -> int:
    return int(words[words.index(name) + 1]) if name in words else 0


class CpuTimes(NamedTuple):
    cpu_s: float  # with that of the children that it has waited for
    queued_s: float  # ready to run, but waiting for a CPU; 0 where the kernel does not count it
    waits: int  # how often a thread has given up its CPU


def cpu_times() -> CpuTimes:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    # After a fork, Python may still have the parent's number for the main thread.
    threads = {threading.get_native_id(), *(thread.native_id for thread in threading.enumerate())}
    rows = [resources.read_at_once(f"self/task/{n}/schedstat").split() for n in threads]
    cpu_s = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
    return CpuTimes(cpu_s, sum(int(row[1]) for row in rows if row) / 1e9, own.ru_nvcsw)


class CopyGauge:
    """Measures, for a forked worker, how much inherited memory it has copied by writing to it.

    RSS does not show that, and the page walk that does takes milliseconds, so it is done rarely.
    """

    def __init__(self, forked: bool) -> None:
        self._copied = self._faults = 0
        self._forked, self._had_urgent = forked, False
        self._walks = CpuAllowance(_PAGE_WALK_TIME_SHARE, first_s=2.0)

    def read(self, faults: int, growth: int, urgent: bool) -> int:
        """Return the copied bytes as of the last walk. The first ``urgent`` walk skips the waiting time."""
        due = not self._walks.pause_s() or (urgent and not self._had_urgent)
        if self._forked and due and faults - self._faults >= _MIN_FAULTS_BETWEEN_WALKS:
            self._had_urgent |= urgent
            with self._walks.spending():
                sizes = smaps.rollup("self")
            private = sizes["Private_Dirty"] - sizes["Pss_Shmem"]
            self._copied, self._faults = max(0, private - max(0, growth)), faults
        return self._copied
