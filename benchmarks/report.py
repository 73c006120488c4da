"""Results as Markdown and as JSON."""

import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from benchmarks.comparison import Comparison
from benchmarks.records import Figures
from benchmarks.targets import Verdict, ratio

_REFERENCE = "torch"
_COLUMNS = [  # heading, figure, format
    ("Samples/s", "samples_per_s", ",.0f"),
    ("Peak MiB", "peak_mib", ",.0f"),
    ("Idle MiB", "idle_mib", ",.0f"),
    ("Step waits", "wait_share", ".1%"),
    ("p95 wait, ms", "wait_p95_ms", ",.1f"),
]


def machine() -> str:
    return (
        f"{platform.system()} {platform.machine()}, {len(os.sched_getaffinity(0))} cores, "
        f"{' '.join(platform.libc_ver())}, Python {platform.python_version()}, "
        f"torch {version('torch')}, torchdata {version('torchdata')}"
    )


def introduction(rounds: int, scale: float) -> str:
    lines = [
        f"{machine()}.",
        f"Medians of {rounds} round(s), with the ratio to {_REFERENCE} in brackets. Times leave out the "
        "first epoch. Memory is the machine's rise in AnonPages + Shmem, which other programs disturb.",
    ]
    if scale != 1:
        lines.append(f"Run at scale {scale:g}: the targets are set for scale 1.")
    return "\n".join(lines) + "\n"


def section(name: str, comparison: Comparison) -> str:
    workload, medians = comparison.workload, comparison.medians()
    step = f"a step of {workload.step_s * 1000:g} ms" if workload.step_s else "no step"
    settings = (
        f"{workload.items:,} items, batches of {workload.batch_size}, {workload.workers} workers, {step}, "
        f"{workload.epochs} epochs."
    )
    if workload.service_arguments and "ours" in comparison.rounds:
        arguments = ", ".join(f"{key}={value!r}" for key, value in workload.service_arguments.items())
        settings += f" Ours has `{arguments}`."
    lines = [f"## `{name}`", "", settings, ""]
    if medians:
        headings = ["Loader", *(heading for heading, _, _ in _COLUMNS), "Peak MiB by epoch"]
        rows = [headings, ["---"] * len(headings)]
        for loader, figures in medians.items():
            rows.append([loader, *_cells(figures, None if loader == _REFERENCE else medians.get(_REFERENCE))])
        lines += ["| " + " | ".join(row) + " |" for row in rows]
        lines += ["", "Each loader in the table delivered every item exactly once in every epoch.", ""]
    lines += [f"**{loader} failed**: {reason}.\n" for loader, reason in comparison.failures.items()]
    return "\n".join(lines)


def _cells(figures: Figures, reference: Figures | None) -> list[str]:
    cells = []
    for _, name, spec in _COLUMNS:
        value = getattr(figures, name)
        suffix = f" ({ratio(value, getattr(reference, name)):.2f}x)" if reference else ""
        cells.append(f"{value:{spec}}{suffix}")
    return [*cells, " / ".join(f"{peak:,.0f}" for peak in figures.epoch_peaks_mib)]


def target_lines(verdicts: list[Verdict]) -> str:
    lines = ["## Targets", ""]
    for verdict in verdicts:
        value = "" if verdict.value is None else f": {verdict.value:.3f}"
        lines.append(f"- **{verdict.outcome}** {verdict.target}{value}")
    return "\n".join(lines)


def as_json(comparisons: dict[str, Comparison], verdicts: list[Verdict], scale: float) -> dict[str, Any]:
    return {
        "machine": machine(),
        "scale": scale,
        "workloads": {
            name: {
                "settings": {key: value for key, value in vars(each.workload).items() if key != "load"},
                "medians": {loader: asdict(figures) for loader, figures in each.medians().items()},
                "rounds": {loader: [asdict(run) for run in runs] for loader, runs in each.rounds.items()},
                "failures": each.failures,
            }
            for name, each in comparisons.items()
        },
        "targets": [asdict(verdict) for verdict in verdicts],
    }
