"""The report of ``install()`` and ``torchdata-ext run``, as text and as JSON."""

import dataclasses
import json
import textwrap
from typing import Any

from torchdata_ext._integrations.entries import ReportEntry, entries
from torchdata_ext._integrations.loader_log import LoaderLog
from torchdata_ext._report.notebook import printable
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._diagnosis import diagnose
from torchdata_ext.monitor._findings import Diagnosis

_VERSION = 1
_GROWN_RATIO, _GROWN_BYTES = 1.5, 32 << 20


class Report(str):
    """The text that ``report()`` returns, which a notebook or a prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


class _Summary:
    """The figures of the loaders that one line has made alike, as for each evaluation."""

    def __init__(self, entry: ReportEntry) -> None:
        self.label, records, forgotten = entry
        self.last = records[-1]
        self.totals = totals = dataclasses.replace(forgotten)
        for record in records:
            record.add_to(totals)
        totals.seconds = max(totals.seconds, totals.wait_seconds)
        totals.first_peak_memory = totals.first_peak_memory or totals.peak_memory
        self._wait_share = totals.wait_seconds / totals.seconds if totals.seconds else None
        epochs = [counters for record in records for counters in record.epochs]
        self._findings = diagnose(epochs, self.last.traits, totals.loaders) if epochs else Diagnosis()

    def fields(self) -> dict[str, Any]:
        return {
            "label": self.label,
            **self.last.origin._asdict(),
            "description": self.last.description,
            "left_to_torch": self.last.left_to_torch,
            "mode": self.last.traits.mode,
            **vars(self.totals),
            "wait_share": self._wait_share,
            "findings": list(map(vars, self._findings)),
        }

    def lines(self) -> list[str]:
        if self.last.left_to_torch is not None:
            return [f"It stayed on torch's own engine. {self.last.left_to_torch}"]
        if self._wait_share is None:
            return ["It gave no batch.", *map(str, self._findings)]
        totals = self.totals
        of_loaders = f" of {totals.loaders} loaders" if totals.loaders > 1 else ""
        ran = f"{_counted(totals.epochs, 'epoch')}{of_loaders}, {_counted(totals.batches, 'batch', 'es')}."
        waited = f"The step waited for {self._wait_share:.0%} of {totals.seconds:,.1f} s."
        return [f"{ran} {waited}", self._memory(), repr(self._findings).replace("\n\n", "\n")]

    def _memory(self) -> str:
        peak, first = self.totals.peak_memory, self.totals.first_peak_memory
        if peak is None or first is None:
            return "Peak memory: none of its own, since it loads in the training process."
        has_grown = peak > max(_GROWN_RATIO * first, first + _GROWN_BYTES)
        grown = f", up from {format_size(first)} in the first epoch" if has_grown else ""
        return f"Peak memory: {format_size(peak)} in batches and workers{grown}."


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def as_text(log: LoaderLog) -> Report:
    on_rank = "" if log.rank is None else f" on rank {log.rank}"
    summaries = list(map(_Summary, entries(log)))
    loaders = sum(summary.totals.loaders for summary in summaries)
    count = _counted(loaders, "loader") if summaries else "no loader"
    parts = [f"torchdata-ext: {count} ran{on_rank}."]
    for summary in summaries:
        details = "\n".join([summary.last.description, *summary.lines()])
        parts.append(f"{summary.label}\n{textwrap.indent(details, '  ')}")
    return Report("\n".join(map(printable, "\n\n".join(parts).split("\n"))))


def as_json(log: LoaderLog) -> str:
    loaders = [summary.fields() for summary in map(_Summary, entries(log))]
    report = {"format": "torchdata_ext.report", "version": _VERSION, "rank": log.rank, "loaders": loaders}
    return json.dumps(report, indent=2) + "\n"
