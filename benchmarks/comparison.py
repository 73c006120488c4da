"""Several loaders on one workload, in alternating rounds."""

import sys
from dataclasses import dataclass, field

from benchmarks.measure import RunFailed, measure
from benchmarks.records import Figures, median_of
from benchmarks.workloads import Workload


@dataclass
class Comparison:
    workload: Workload
    rounds: dict[str, list[Figures]]
    failures: dict[str, str] = field(default_factory=dict)

    def medians(self) -> dict[str, Figures]:
        """A loader that failed in any round has no figures."""
        return {name: median_of(runs) for name, runs in self.rounds.items() if name not in self.failures}


def compare(name: str, workload: Workload, loaders: list[str], rounds: int, timeout_s: float) -> Comparison:
    """Let the loaders take turns, in an order that rotates, so that drift in the machine favours none."""
    comparison = Comparison(workload, {loader: [] for loader in loaders})
    for number in range(rounds):
        first = number % len(loaders)
        for loader in loaders[first:] + loaders[:first]:
            if loader in comparison.failures:
                continue
            print(f"{name}: round {number + 1} of {rounds}, {loader}", file=sys.stderr, flush=True)
            try:
                comparison.rounds[loader].append(measure(loader, workload, timeout_s))
            except RunFailed as error:
                comparison.failures[loader] = str(error)
    return comparison
