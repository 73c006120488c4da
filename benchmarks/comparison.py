"""Several loaders on one workload, in alternating rounds."""

import sys
from dataclasses import dataclass, field
from typing import Any

from benchmarks.loaders import obstacle
from benchmarks.measure import RunFailed, ready
from benchmarks.records import Figures, median_of
from benchmarks.workloads import Workload


@dataclass
class Comparison:
    settings: dict[str, Any]
    rounds: dict[str, list[Figures]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)  # why a loader was not started

    def medians(self) -> dict[str, Figures]:
        """A loader that failed in any round has no figures."""
        return {name: median_of(runs) for name, runs in self.rounds.items() if name not in self.failures}

    def discard(self, loader: str) -> None:
        for record in (self.rounds, self.failures, self.obstacles):
            record.pop(loader, None)

    def play(self, title: str, workload: Workload, loaders: list[str], number: int, timeout_s: float) -> None:
        """Run round `number`, from 0, for the loaders that lack it.

        Their order rotates from round to round, so that drift in the machine favours none.
        """
        first, due = number % len(loaders), []
        for loader in loaders[first:] + loaders[:first]:
            if loader in self.failures or len(self.rounds.get(loader, ())) > number:
                continue
            self.obstacles.pop(loader, None)
            if reason := obstacle(loader, workload):
                self.obstacles[loader] = reason
            else:
                due.append(loader)
        with ready(due, workload, timeout_s) as runs:
            for loader, run in runs.items():
                print(f"{title}: round {number + 1}, {loader}", file=sys.stderr, flush=True)
                try:
                    figures = run.measure()
                except RunFailed as error:
                    self.failures[loader] = str(error)
                else:
                    self.rounds.setdefault(loader, []).append(figures)
