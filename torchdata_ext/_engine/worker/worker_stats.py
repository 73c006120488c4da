"""What a worker reports of its own time and memory."""

import functools
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.plan_interface import Job, places_of
from torchdata_ext._report import decoder_use
from torchdata_ext._report.stack_sampler import Profile, StackSampler
from torchdata_ext._report.stats import Usage
from torchdata_ext._report.worker_looks import WorkerLooks
from torchdata_ext._samples.meter import Metered
from torchdata_ext._system import heap, usage

_REPORT_EVERY_S = 0.5
_FRESH_S = 0.002


class WorkerStats:
    """A worker's account of the running epoch."""

    def __init__(self, job: Job, setup: m.Setup, forked: bool, sampler: StackSampler) -> None:
        self.busy_s = self.ready_at = self._squares = 0.0
        self._is_head, self._sampler, self._first = job.is_head, sampler, Profile()
        roots, is_alone = functools.partial(places_of, job.part), job.is_head or setup.workers < 2
        self._looks = WorkerLooks(roots, job.part.policy, setup.slot, forked, is_alone)
        self._look_at = 0  # bytes of memory; 0 until the epoch's first task is done
        self._gauge, self._copies = heap.Gauge(), usage.CopyGauge(forked)
        self._at_start = self._peak = self._latest = self._gauge.read()
        self._before, self._decoders = usage.ProcessCounters(), decoder_use.tally.now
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
        self._first, self._squares, self._look_at = self._sampler.take(), 0.0, 0
        self._decoders = decoder_use.tally.now
        if self.ready_at:  # that was the last epoch's, and not the set-up
            self._first = Profile()

    def note_ready(self, looks: bool) -> None:
        """The epoch has begun, and no batch of it has been made."""
        self.ready_at = self.ready_at or time.perf_counter()
        self._looks.begin(looks)

    def note_work(self, seconds: float, message: m.Begin | m.Task) -> None:
        self.busy_s += seconds
        self._squares += seconds * seconds
        if self._latest >= self._look_at and type(message) is not m.Begin:
            if not self._look_at:
                self._first = self._first.plus(self._sampler.take())
            self._look_at = self._looks.after_batch(self._latest)

    def report_if_due(self, now: float, meter: Metered) -> Usage | None:
        if now < self._due:
            return None
        self._due = now + _REPORT_EVERY_S
        return self.report(meter)

    def report(self, meter: Metered, released: int | None = None) -> Usage:
        """Only the last report of an epoch has ``released``, the bytes that ending it has freed."""
        counters, growth = usage.counters(), self._latest - self._at_start
        copied = self._copies.read(counters.minor_faults, growth, urgent=released is not None)
        if released is not None and self._look_at:
            self._looks.after_batch(self._latest, at_end=True)
        busy_s = 0.0 if self._is_head else self.busy_s
        return Usage(
            meter.read(),
            busy_s,
            self.busy_s if self._is_head else 0.0,
            counters.plus(self._before, -1),
            max(0, self._peak - self._at_start),
            max(0, released or 0),
            copied,
            self.ready_at,
            busy_s,
            0.0 if self._is_head else self._squares,
            self._sampler.profile,
            self._first,
            self._looks.seen(copied),
            decoder_use.tally.now.plus(self._decoders, -1),
        )
