"""When the monitor works: samples at a fixed interval, and slower readings within a share of a core."""

import math
import numbers
import time
from collections.abc import Iterator
from contextlib import contextmanager

INTERVAL_S = 0.25
_INTERVALS_S = 0.01, 86_400


def checked_interval(seconds: object) -> float:
    least, most = _INTERVALS_S
    fix = f"Give the seconds between two samples, from {least} to {most:,}."
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"interval={seconds!r} is not a number. {fix}")
    if not least <= float(seconds) <= most:
        raise ValueError(f"interval={seconds!r} is out of range. {fix}")
    return float(seconds)


class Metronome:
    """When samples are due. One that is late moves no later one. The sampling loop owns it."""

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
    """Spaces the runs of one kind of reading so that they use a share of a core. A ``Sampler`` owns it."""

    def __init__(self, share: float, least_pause_s: float) -> None:
        self._share, self._least_pause_s = share, least_pause_s
        self._due = 0.0

    def pause_s(self) -> float:
        return max(0.0, self._due - time.monotonic())

    @contextmanager
    def spending(self) -> Iterator[None]:
        before = time.thread_time()
        yield
        self._due = time.monotonic() + max(self._least_pause_s, (time.thread_time() - before) / self._share)
