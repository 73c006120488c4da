"""What a worker reports of its own time and memory."""

from torchdata_ext._report.stats import Usage
from torchdata_ext._samples.meter import Metered
from torchdata_ext._system import heap, usage

_REPORT_EVERY_S = 0.5
_FRESH_S = 0.002


class WorkerStats:
    """A worker's account of the running epoch."""

    def __init__(self, is_head: bool, forked: bool) -> None:
        self.busy_s = self.ready_at = 0.0
        self._is_head = is_head
        self._gauge, self._copies = heap.Gauge(), usage.CopyGauge(forked)
        self._at_start = self._peak = self._latest = self._gauge.read()
        self._before = usage.ProcessCounters()
        self._due = self._read_at = 0.0

    def memory(self) -> int:
        self._latest = self._gauge.read()
        self._peak = max(self._peak, self._latest)
        return self._latest

    def recent_memory(self, now: float) -> int:
        """As ``memory``, but not read again for each of many tiny tasks."""
        if now < self._read_at + _FRESH_S:
            return self._latest
        self._read_at = now
        return self.memory()

    def begin(self, now: float) -> None:
        self.busy_s, self._peak, self._before, self._due = 0.0, 0, usage.counters(), now + _REPORT_EVERY_S

    def report_if_due(self, now: float, meter: Metered) -> Usage | None:
        if now < self._due:
            return None
        self._due = now + _REPORT_EVERY_S
        return self.report(meter)

    def report(self, meter: Metered, released: int | None = None) -> Usage:
        """Only the last report of an epoch has ``released``, the bytes that ending it has freed."""
        counters, growth = usage.counters(), self._latest - self._at_start
        return Usage(
            meter.read(),
            0.0 if self._is_head else self.busy_s,
            self.busy_s if self._is_head else 0.0,
            counters.plus(self._before, -1),
            max(0, self._peak - self._at_start),
            max(0, released or 0),
            self._copies.read(counters.minor_faults, growth, urgent=released is not None),
            self.ready_at,
        )
