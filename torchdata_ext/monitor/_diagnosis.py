"""Asks each question of a loader's epochs, and sorts the answers. It only reads, and any thread may ask."""

from collections.abc import Sequence

from torchdata_ext._integrations.loader_traits import LoaderTraits
from torchdata_ext._report.stats import Counters
from torchdata_ext.monitor._findings import Diagnosis, Finding
from torchdata_ext.monitor._questions import (
    memory,
    mishaps,
    slowdowns,
    starts,
    storage,
    videos,
    waits,
    wrong_data,
)
from torchdata_ext.monitor._questions.answers import Answer, Harm
from torchdata_ext.monitor._questions.figures import EpochFigures

__all__ = ["Diagnosis", "Finding", "diagnose"]  # stored pickles look for both classes here


def diagnose(history: Sequence[Counters], traits: LoaderTraits, loaders: int | None = None) -> Diagnosis:
    """``loaders`` is given for a report: how many loaders of one line have made this history."""
    epochs = [EpochFigures(counters.so_far(), traits.workers_read_streams) for counters in list(history)]
    if not epochs:
        raise RuntimeError(
            "There is nothing to diagnose yet. Iterate the loader first, and for a DataLoader2 call "
            "diagnose() on the loader or on loader.reading_service, which is a copy of your service."
        )
    halts = list(filter(None, [mishaps.stuck(epochs), mishaps.deaths(epochs, traits)]))
    found = [*halts, mishaps.failed_samples(epochs), *wrong_data.answers(epochs, traits)]
    if loaded := [epoch for epoch in epochs if epoch.counters.batches]:
        found += memory.answers(loaded, traits)
        about_time = filter(None, _about_time(loaded, traits, loaders))
        found += (one for one in about_time if not any(_explains(halt, one) for halt in halts))
    answers = sorted(filter(None, found), key=lambda one: (-one.harm, -one.amount))
    return Diagnosis(one.finding for one in answers)


def _explains(halt: Answer, wait: Answer) -> bool:
    """Whether a stuck item or a death is what the step has waited for."""
    if halt.harm is Harm.TIME:
        return wait.amount < 2 * halt.amount
    return halt.harm is Harm.NO_PROGRESS or wait.finding.cause != "bottleneck"


def _about_time(epochs: list[EpochFigures], traits: LoaderTraits, loaders: int | None) -> list[Answer | None]:
    # Prefer an epoch of several batches: one that only peeked at a batch says little.
    latest = next((epoch for epoch in reversed(epochs) if epoch.counters.batches > 1), epochs[-1])
    earlier = epochs[: epochs.index(latest)]
    stall, evicted = waits.why(latest, traits), storage.read_again(latest, earlier, traits)
    if evicted and stall and stall.finding.cause == "bottleneck" and slowdowns.faster_epoch(latest, earlier):
        stall = None  # the stage has shown that it can be quick, so its code needs no change
    if (reopened := videos.reopened(latest, traits)) and stall and stall.finding.cause == "bottleneck":
        stall = None
    slower = evicted or slowdowns.slower_stage(latest, earlier, traits)
    return [stall, reopened, slower, starts.slow_start(epochs, traits, loaders)]
