"""The snapshots and marks of a run of any length, in bounded memory."""

import time
from collections import deque
from itertools import groupby

from torchdata_ext.monitor._records import Mark, Snapshot, footprint

MAX_SNAPSHOTS = 2_000
MAX_PROCESS_ROWS = 20_000  # about 7 MB
MAX_MARKS = 10_000
_MIN_SNAPSHOTS = 16  # kept however many processes there are


class History:
    """One monitor's snapshots and marks; when full it keeps the first, the last and each period's peak."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.started = time.time()
        self.snapshots: list[Snapshot] = []
        self.marks: deque[Mark] = deque(maxlen=MAX_MARKS)
        self._origin = time.monotonic()
        self._rows = 0

    def now(self) -> float:
        return time.monotonic() - self._origin

    def add(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        self._rows += len(snapshot.processes)
        while len(self.snapshots) > (MAX_SNAPSHOTS if self._rows <= MAX_PROCESS_ROWS else _MIN_SNAPSHOTS):
            self._thin()

    def _thin(self) -> None:
        first, *middle, last = self.snapshots
        stretch_s = (last.time - first.time) / (len(middle) // 2) or 1.0
        stretches = groupby(middle, key=lambda snapshot: (snapshot.time - first.time) // stretch_s)
        self.snapshots = [first, *(max(group, key=footprint) for _, group in stretches), last]
        self._rows = sum(len(snapshot.processes) for snapshot in self.snapshots)
