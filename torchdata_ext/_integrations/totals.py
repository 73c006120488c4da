"""The sums that a report gives for a loader, which outlast the epochs that they come from."""

import dataclasses
from collections.abc import Iterable

from torchdata_ext._report.stats import Counters


@dataclasses.dataclass
class Totals:
    """What some epochs add up to. A ``LoaderLog`` keeps one in place of epochs that it has forgotten."""

    loaders: int = 0
    epochs: int = 0
    batches: int = 0
    seconds: float = 0.0  # without the time between ``iter()`` and the first ``next()``
    wait_seconds: float = 0.0
    peak_memory: int | None = None  # None without workers
    first_peak_memory: int | None = None  # of the first epoch that was more than a peek

    def add_epochs(self, epochs: Iterable[Counters]) -> None:
        for one in epochs:
            if one.batches or (one.wait_seconds and not one.complete):  # its first batch may never come
                peak = one.freeze().peak_memory + one.used().copied if one.workers else None
                seconds = one.start_seconds + one.first_wait_seconds + one.steady_seconds
                waited = one.start_seconds + one.wait_seconds
                self.add(Totals(0, 1, one.batches, seconds, waited, peak, None if one.only_peeked else peak))

    def add(self, later: "Totals") -> None:
        for name in ("loaders", "epochs", "batches", "seconds", "wait_seconds"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        if later.peak_memory is not None:
            self.peak_memory = max(self.peak_memory or 0, later.peak_memory)
        if self.first_peak_memory is None:
            self.first_peak_memory = later.first_peak_memory
