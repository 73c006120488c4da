"""Everything that one benchmark measured on one machine, and its JSON file."""

import json
import os
import platform
import sys
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.benchmark import CannotRun, Column, Figures, Verdict

BEFORE = " (before)"  # ends the label of a case that runs on the package of --against


def machine() -> str:
    gil = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else " free-threaded"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    libraries = [
        f"{name} {each.version}" for name in ("torch", "torchdata") for each in distributions(name=name)
    ]
    return (
        f"{platform.system()} {platform.machine()}, {cores} cores, "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}{gil}, "
        f"{', '.join(dict.fromkeys(libraries))}"
    )


def median_of(values: list[Any]) -> Any:
    """Take the median of each figure on its own, and of each place in a list. A text is the last round's."""
    last = values[-1]
    if isinstance(last, dict):
        return {name: median_of([each[name] for each in values if name in each]) for name in last}
    if isinstance(last, list):
        return [median_of(list(place)) for place in zip(*values, strict=True)]
    return last if isinstance(last, str) else median(values)


@dataclass
class Record:
    """The rounds of one table, by label, with what it takes to print them."""

    note: str
    heading: str
    columns: list[Column]
    reference: str | None
    rounds: dict[str, list[Figures]] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)

    def medians(self) -> dict[str, Figures]:
        """A case that failed in any round has no figures."""
        rounds = self.rounds.items()
        return {label: median_of(runs) for label, runs in rounds if runs and label not in self.failures}

    def discard(self, label: str) -> None:
        for each in (label, label + BEFORE):
            if each in self.rounds:
                self.rounds[each] = []
            self.failures.pop(each, None)
            self.obstacles.pop(each, None)


@dataclass
class Results:
    machine: str
    settings: dict[str, Any]  # the benchmark's name, and the options that change its figures
    about: dict[str, str] = field(default_factory=dict)  # what each label stands for
    records: dict[str, Record] = field(default_factory=dict)  # by title

    def save(self, path: Path, verdicts: list[Verdict]) -> None:
        """Medians and targets are written for the reader; `load` does not need them."""
        data = {**asdict(self), "targets": [verdict._asdict() for verdict in verdicts]}
        for title, record in self.records.items():
            data["records"][title]["medians"] = record.medians()
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(data, indent=1) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        try:
            data = json.loads(path.read_text())
            results = Results(data["machine"], data["settings"], data["about"])
            for title, saved in data["records"].items():
                del saved["medians"]
                saved["columns"] = [Column(*column) for column in saved["columns"]]
                results.records[title] = Record(**saved)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise CannotRun(f"{path} holds no results ({error!r}): give --json another file") from None
        return results
