"""What `--against` finds: each case's speed and peak memory on this package, over those on the other."""

import math
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from benchmarks.benchmark import Figures, ratio
from benchmarks.runner.results import BEFORE, Results

TOLERANCE = 0.05
NOISE_MIB = 2  # the machine's memory moves by so much on its own


class Pair(NamedTuple):
    """One figure on both versions."""

    before: float
    after: float
    ratios: list[float]  # after / before, in each round

    @property
    def ratio(self) -> float:
        return median(self.ratios) if self.ratios else math.nan


class Change(NamedTuple):
    name: str
    speed: Pair | None
    peak_mib: Pair | None

    def losses(self) -> Iterator[str]:
        speed, peak = self.speed, self.peak_mib
        if speed and speed.ratio < 1 - TOLERANCE:
            yield f"{speed.ratio:.2f} of the speed"
        if peak and peak.after - peak.before > NOISE_MIB:
            is_tolerable = peak.ratio <= 1 + TOLERANCE  # never if the ratio is NaN, from a peak of 0
            if not is_tolerable:
                yield f"a peak of {peak.after:,.0f} MiB, up from {peak.before:,.0f}"


def changes(results: Results) -> Iterator[Change]:
    for title, record in results.records.items():
        medians = record.medians()
        for label in [label for label in medians if label + BEFORE in medians]:
            rounds = list(zip(record.rounds[label + BEFORE], record.rounds[label], strict=False))
            compared = [name for name in medians[label] if name.rpartition(".")[2] in ("speed", "peak_mib")]
            for part in dict.fromkeys(name.rpartition(".")[0] for name in compared):
                prefix = f"{part}." if part else ""
                name = ", ".join(filter(None, [title, label, part]))
                yield Change(name, _pair(rounds, f"{prefix}speed"), _pair(rounds, f"{prefix}peak_mib"))


def _pair(rounds: list[tuple[Figures, Figures]], figure: str) -> Pair | None:
    values = [(before[figure], after[figure]) for before, after in rounds if figure in after]
    if not values:
        return None
    befores, afters = zip(*values, strict=True)
    ratios = [ratio(after, before) for before, after in values if before > 0]
    return Pair(median(befores), median(afters), ratios)
