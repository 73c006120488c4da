"""When to take a reading: at a fixed interval, or as often as a share of a core allows."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Metronome:
    """When samples are due. One that is late moves no later one."""

    def __init__(self, interval_s: float, first_s: float) -> None:
        self._interval_s, self._due = interval_s, time.monotonic() + first_s

    def pause_s(self) -> float:
        return max(0.0, self._due - time.monotonic())

    def tick(self) -> bool:
        """Say whether a sample is due, and if so move on to the next moment that is still to come."""
        late_s = time.monotonic() - self._due
        if late_s >= 0:
            self._due += (math.floor(late_s / self._interval_s) + 1) * self._interval_s
        return late_s >= 0


class CpuAllowance:
    """Spaces the runs of one kind of reading so that they use a share of a core."""

    def __init__(self, share: float, least_pause_s: float = 0.0, first_s: float = 0.0) -> None:
        self._share, self._least_pause_s = share, least_pause_s
        self._due = time.monotonic() + first_s

    def pause_s(self) -> float:
        return max(0.0, self._due - time.monotonic())

    @contextmanager
    def spending(self) -> Iterator[None]:
        before = time.thread_time()
        yield
        self._due = time.monotonic() + max(self._least_pause_s, (time.thread_time() - before) / self._share)
