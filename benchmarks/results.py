"""Everything that was measured on one machine, and its JSON file."""

import json
import os
import platform
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

from benchmarks.comparison import Comparison
from benchmarks.records import Figures
from benchmarks.targets import TARGETS, Verdict, judge


def machine() -> str:
    return (
        f"{platform.system()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}, "
        f"torch {version('torch')}, torchdata {version('torchdata')}"
    )


@dataclass
class Results:
    machine: str
    scale: float
    versions: dict[str, str] = field(default_factory=dict)  # by loader
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # by workload

    def verdicts(self) -> list[Verdict]:
        return [
            judge(target, comparison.medians())
            for name, comparison in self.comparisons.items()
            for target in TARGETS
            if target.workload == name
        ]

    def save(self, path: Path) -> None:
        """Medians and targets are written for the reader; `load` works them out again."""
        data = {**asdict(self), "targets": list(map(asdict, self.verdicts()))}
        for name, comparison in self.comparisons.items():
            data["comparisons"][name]["medians"] = {key: asdict(f) for key, f in comparison.medians().items()}
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(data, indent=1) + "\n")
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Results":
        data = json.loads(path.read_text())
        results = Results(data["machine"], data["scale"], data["versions"])
        for name, each in data["comparisons"].items():
            rounds = {loader: [Figures(**run) for run in runs] for loader, runs in each["rounds"].items()}
            results.comparisons[name] = Comparison(
                each["settings"], rounds, each["failures"], each["obstacles"]
            )
        return results
