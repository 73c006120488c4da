"""The machine's memory, read from outside the measured process."""

import re
import time
from bisect import bisect_right
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.benchmark import MIB, Figures, MedianRise, Rise

MEMINFO = Path("/proc/meminfo")

Reading = tuple[float, int]  # time.monotonic(), bytes in use

_IN_USE = re.compile(rb"^(?:AnonPages|Shmem): +(\d+) kB", re.MULTILINE)


def read() -> Reading:
    """Count the whole machine, because summed PSS misses shared segments that wait in a queue unmapped."""
    used = 1024 * sum(map(int, _IN_USE.findall(MEMINFO.read_bytes())))
    return time.monotonic(), used


def fill_in(figures: Figures, readings: list[Reading]) -> Figures:
    """Put a number in the place of each `Rise`. Without readings, such figures are left out."""
    times = [moment for moment, _ in readings]

    def highest(start: float, end: float) -> int:
        # A span that is shorter than the sampling interval takes the reading before it.
        stop = bisect_right(times, end)
        return max(used for _, used in readings[min(bisect_right(times, start), stop - 1) : stop])

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(filled, value))
        if isinstance(value, MedianRise):
            return median(map(filled, value.rises))
        if isinstance(value, Rise):
            peak = max(highest(start, end) for start, end in value.spans)
            return (peak - highest(value.baseline_at, value.baseline_at)) / MIB
        return value

    known = {
        name: one for name, one in figures.items() if readings or not isinstance(one, (Rise, MedianRise))
    }
    return {name: filled(value) for name, value in known.items()}
