"""Turns a loader's counters into findings in words. docs/troubleshooting.md lists the thresholds."""

from collections.abc import Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._report.stats import Counters
from torchdata_ext.monitor._causes import failures, memory, slowdowns, stalls, starts, storage
from torchdata_ext.monitor._causes.figures import EpochFigures
from torchdata_ext.monitor._findings import Diagnosis, Finding

__all__ = ["Diagnosis", "Finding", "diagnose"]  # stored pickles look for both classes here


def diagnose(history: Sequence[Counters], traits: LoaderTraits, loaders: int | None = None) -> Diagnosis:
    """``loaders`` is given for a report: how many loaders of one line have made this history."""
    epochs = [
        EpochFigures(counters, traits.workers_read_streams)
        for counters in history
        if counters.batches or counters.failed_samples
    ]
    if not epochs:
        raise RuntimeError(
            "There is nothing to diagnose yet. Iterate the loader first, and for a DataLoader2 call "
            "diagnose() on the loader or on loader.reading_service, which is a copy of your service."
        )
    # Prefer an epoch of several batches: one that only peeked at a batch says little.
    latest = next((epoch for epoch in reversed(epochs) if epoch.counters.batches > 1), epochs[-1])
    earlier = epochs[: epochs.index(latest)]
    stall, evicted = stalls.cause_of(latest, traits), storage.read_again(latest, earlier)
    if evicted and stall and stall.cause == "bottleneck" and slowdowns.faster_epoch(latest, earlier):
        stall = None  # the stage has shown that it can be quick, so its code needs no change
    found = (
        stall,
        evicted or slowdowns.cause_of(latest, earlier, traits),
        starts.cause_of(epochs, traits, loaders),
        *memory.causes_of(epochs, traits),
        failures.cause_of(epochs),
    )
    return Diagnosis(filter(None, found))
