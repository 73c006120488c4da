"""The snapshots and marks of a run of any length, in bounded memory."""

import bisect
import math
import time
from collections import deque
from itertools import groupby

from torchdata_ext.monitor._records import Mark, MemorySnapshot, footprint

MAX_SNAPSHOTS = 2_000
MAX_PROCESS_ROWS = 20_000  # about 7 MB
MAX_MARKS = 10_000
_MIN_SNAPSHOTS = 16  # kept however many processes there are


class History:
    """One monitor's snapshots and marks; when full it keeps its ends, its peaks and the marks' samples."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.started = time.time()
        self.snapshots: list[MemorySnapshot] = []
        self.marks: deque[Mark] = deque(maxlen=MAX_MARKS)
        self._origin = time.monotonic()
        self._rows = 0

    def now(self) -> float:
        return time.monotonic() - self._origin

    def add(self, snapshot: MemorySnapshot) -> None:
        """A page walk may end after a later snapshot has been added."""
        bisect.insort(self.snapshots, snapshot, key=lambda each: each.time)
        self._rows += len(snapshot.processes)
        while len(self.snapshots) > (MAX_SNAPSHOTS if self._rows <= MAX_PROCESS_ROWS else _MIN_SNAPSHOTS):
            self._thin()

    def _thin(self) -> None:
        first, *middle, last = self.snapshots
        stretch_s = (last.time - first.time) / (len(middle) // 2) or 1.0
        stretches = groupby(middle, key=lambda snapshot: (snapshot.time - first.time) // stretch_s)
        peaks = (max(group, key=footprint) for _, group in stretches)
        times = {mark.time for mark in self.marks}
        marked = [snapshot for snapshot in middle if snapshot.time in times]
        marked = marked[:: math.ceil(len(marked) / (len(middle) // 4)) or 1]  # so that the history shrinks
        kept = {snapshot.time: snapshot for snapshot in (*marked, *peaks)}
        self.snapshots = [first, *(kept[time] for time in sorted(kept)), last]
        self._rows = sum(len(snapshot.processes) for snapshot in self.snapshots)
