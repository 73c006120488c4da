"""The records of ``stats()`` as tables for a notebook."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchdata_ext._report import notebook
from torchdata_ext._system.sizes import format_size

_LAST_EPOCHS = 20
_COLUMNS: dict[str, Callable[[Any], str]] = {
    "Epoch": lambda row: f"{row.epoch}{' (incomplete)' * (not row.complete)}",
    "Batches": lambda row: f"{row.batches:,}",
    "Bytes": lambda row: format_size(row.bytes),
    "Seconds": lambda row: f"{row.seconds:,.2f}",
    "Waited": lambda row: f"{row.wait_seconds:,.2f} s",
    "Longest wait": lambda row: f"{row.longest_wait_seconds:,.3f} s",
    "Workers busy": lambda row: f"{row.worker_busy:.0%}",
    "Peak memory": lambda row: format_size(row.peak_memory),
    "Major faults": lambda row: f"{row.major_faults:,}",
    "Restarts": lambda row: f"{row.restarts:,}",
    "Failed samples": lambda row: f"{row.failed_samples:,}",
}


def of_loader(stats: Any) -> str:
    """A row for each epoch of a ``Stats``, and the stages, probes and failures of the latest."""
    shown = stats.epochs[-_LAST_EPOCHS:]
    lines = [
        f"Plan: {stats.mode or 'none yet'}. Workers running: {len(stats.worker_pids)}. In flight: "
        f"{stats.batches_in_flight} batches and {format_size(stats.bytes_in_flight)}, of a budget of "
        f"{format_size(stats.memory_budget)}."
    ]
    if len(shown) < len(stats.epochs):
        lines.append(f"These are the last {len(shown)} of {len(stats.epochs):,} epochs.")
    rows = ([cell(row) for cell in _COLUMNS.values()] for row in shown)
    return (
        notebook.notes(lines) + notebook.table(list(_COLUMNS), rows, ()) + "".join(map(_details, shown[-1:]))
    )


def of_epoch(row: Any, fields: Mapping[str, float]) -> str:
    """An ``EpochStats``, given its fields that are single numbers."""
    cells = (
        [name, f"{value:,.3f}" if isinstance(value, float) else f"{value:,}"]
        for name, value in fields.items()
    )
    return notebook.table(["Field", "Value"], cells, [0]) + _details(row)


def _details(row: Any) -> str:
    stages = [[name, f"{seconds:,.3f}"] for name, seconds in row.stage_seconds.items()]
    probes = [
        [name, f"{p.items:,}", format_size(p.bytes), f"{p.seconds:,.3f}"] for name, p in row.probes.items()
    ]
    tables: list[tuple[list[str], Sequence[Sequence[str]], Sequence[int]]] = [
        ([f"Stage in epoch {row.epoch}", "Seconds"], stages, [0]),
        ([f"Probe in epoch {row.epoch}", "Items", "Bytes", "Seconds"], probes, [0]),
        ([f"Failed in epoch {row.epoch}", "Stage", "Error"], row.failures, [0, 1, 2]),
    ]
    return "".join(notebook.table(*table) for table in tables if table[1])
