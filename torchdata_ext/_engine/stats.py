"""What ``stats()`` returns."""

from __future__ import annotations

import dataclasses
import time


@dataclasses.dataclass(frozen=True)
class EpochStats:
    epoch: int  # from 0, as given to ``set_epoch``
    complete: bool  # False while it runs, and if it was left early
    batches: int  # handed over
    bytes: int  # of those batches, as sent by the workers
    seconds: float
    wait_seconds: float  # that the consumer spent waiting for batches
    peak_bytes_in_flight: int
    peak_batches_in_flight: int
    messages: int  # replies from workers
    restarts: int  # workers replaced, for a death or for growth
    dropped_batches: int  # of this rank, so that all ranks end together


@dataclasses.dataclass(frozen=True)
class Stats:
    mode: str | None = None  # "pooled" or "replicas"; None before there is a plan
    worker_pids: tuple[int, ...] = ()
    memory_budget: int = 0  # bytes, for the latest epoch
    prefetch_batches: int = 0  # the limit now in force
    bytes_in_flight: int = 0  # loading, waiting, or free for reuse
    batches_in_flight: int = 0
    epochs: tuple[EpochStats, ...] = ()

    @property
    def restarts(self) -> int:
        return sum(epoch.restarts for epoch in self.epochs)

    @property
    def wait_seconds(self) -> float:
        return sum(epoch.wait_seconds for epoch in self.epochs)


@dataclasses.dataclass
class Tally:
    """An epoch's counters. Each has one writer: the consumer, or the scheduler's thread."""

    epoch: int
    complete: bool = False
    batches: int = 0
    bytes: int = 0
    wait_seconds: float = 0.0
    peak_bytes_in_flight: int = 0
    peak_batches_in_flight: int = 0
    messages: int = 0
    restarts: int = 0
    dropped_batches: int = 0
    latest: int = -1  # the number of the batch that was handed over last
    started: float = dataclasses.field(default_factory=time.perf_counter)
    ended: float | None = None

    def freeze(self) -> EpochStats:
        values = dataclasses.asdict(self)
        del values["latest"]
        seconds = (values.pop("ended") or time.perf_counter()) - values.pop("started")
        return EpochStats(seconds=seconds, **values)
