"""What a run records, and the figures that follow from it."""

from bisect import bisect_right
from dataclasses import asdict, dataclass
from statistics import median

import numpy as np

Readings = list[tuple[float, int]]  # (time.monotonic(), bytes in use), in order of time

_MIB = 2**20


@dataclass(frozen=True)
class Epoch:
    start: float
    end: float
    waits_s: list[float]  # one for each batch; the first includes `iter(loader)`
    closing_s: float  # from the end of the last step until the loop is left


@dataclass(frozen=True)
class Timeline:
    built_at: float  # just before the loader was built
    epochs: list[Epoch]
    idle_at: float


@dataclass(frozen=True)
class Figures:
    """Times leave out the first epoch. Memory is the rise above the level before the loader was built."""

    samples_per_s: float
    wait_share: float
    wait_p95_ms: float
    peak_mib: float
    idle_mib: float
    epoch_peaks_mib: list[float]


def figures_of(timeline: Timeline, readings: Readings, items: int) -> Figures:
    times = [time for time, _ in readings]

    def highest(start: float, end: float) -> int:
        # An epoch shorter than the sampling interval takes the reading before it.
        stop = bisect_right(times, end)
        return max(used for _, used in readings[min(bisect_right(times, start), stop - 1) : stop])

    def rise_mib(start: float, end: float) -> float:
        return (highest(start, end) - highest(timeline.built_at, timeline.built_at)) / _MIB

    timed = timeline.epochs[1:]
    elapsed_s = timed[-1].end - timed[0].start
    waits_s = [wait for epoch in timed for wait in epoch.waits_s]
    return Figures(
        samples_per_s=items * len(timed) / elapsed_s,
        wait_share=(sum(waits_s) + sum(epoch.closing_s for epoch in timed)) / elapsed_s,
        wait_p95_ms=float(np.percentile(waits_s, 95)) * 1000,
        peak_mib=rise_mib(timeline.built_at, timed[-1].end),
        idle_mib=rise_mib(timeline.idle_at, timeline.idle_at),
        epoch_peaks_mib=[rise_mib(epoch.start, epoch.end) for epoch in timeline.epochs],
    )


def median_of(rounds: list[Figures]) -> Figures:
    """Take the median of each figure on its own."""
    rows = [asdict(figures) for figures in rounds]
    peaks = [median(epoch) for epoch in zip(*(row.pop("epoch_peaks_mib") for row in rows), strict=True)]
    return Figures(epoch_peaks_mib=peaks, **{name: median(row[name] for row in rows) for name in rows[0]})
