"""The report of ``install()`` and ``torchdata-ext run``, as text and as JSON."""

import dataclasses
import json
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torchdata_ext._integrations.loader_log import LoaderLog, LoaderRecord
from torchdata_ext._integrations.origin import Origin
from torchdata_ext._integrations.totals import Totals
from torchdata_ext._system.sizes import format_size
from torchdata_ext.monitor._diagnosis import diagnose
from torchdata_ext.monitor._findings import Diagnosis

_VERSION = 1
_ENTRIES_FOR_A_LINE = 8  # more come from a dataset that changes, such as a replay buffer
_GROWN_RATIO, _GROWN_BYTES = 1.5, 32 << 20


class Report(str):
    """The text that ``report()`` returns, which a notebook or a prompt shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


@dataclasses.dataclass
class _Summary:
    """The figures of the loaders that one line has made alike, as for each evaluation. A report owns it."""

    origin: Origin
    description: str
    left_to_torch: str | None
    mode: str | None
    loaders: int
    epochs: int
    batches: int
    seconds: float
    wait_seconds: float
    wait_share: float | None
    peak_memory: int | None  # None without workers
    first_peak_memory: int | None
    findings: Diagnosis

    def lines(self) -> list[str]:
        if self.left_to_torch is not None:
            return [f"It stayed on torch's own engine. {self.left_to_torch}"]
        if self.wait_share is None:
            return ["It gave no batch."]
        of_loaders = f" of {self.loaders} loaders" * (self.loaders > 1)
        ran = f"{_counted(self.epochs, 'epoch')}{of_loaders}, {_counted(self.batches, 'batch', 'es')}."
        waited = f"The step waited for {self.wait_share:.0%} of {self.seconds:,.1f} s."
        return [f"{ran} {waited}", self._memory(), repr(self.findings).replace("\n\n", "\n")]

    def _memory(self) -> str:
        if self.peak_memory is None or self.first_peak_memory is None:
            return "Peak memory: none of its own, since it loads in the training process."
        peak, first = self.peak_memory, self.first_peak_memory
        has_grown = peak > max(_GROWN_RATIO * first, first + _GROWN_BYTES)
        grown = f", up from {format_size(first)} in the first epoch" * has_grown
        return f"Peak memory: {format_size(peak)} in batches and workers{grown}."


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{plural * (count != 1)}"


def _summarize(records: list[LoaderRecord], forgotten: Totals) -> _Summary:
    last, totals = records[-1], dataclasses.replace(forgotten)
    for record in records:
        record.add_to(totals)
    totals.seconds = max(totals.seconds, totals.wait_seconds)
    totals.first_peak_memory = totals.first_peak_memory or totals.peak_memory
    epochs = [counters for record in records for counters in record.epochs if counters.batches]
    return _Summary(
        *(last.origin, last.description, last.left_to_torch, last.traits.mode),
        **vars(totals),
        wait_share=totals.wait_seconds / totals.seconds if totals.seconds else None,
        findings=diagnose(epochs, last.traits, totals.loaders) if epochs else Diagnosis(),
    )


def _summaries(log: LoaderLog) -> Iterator[_Summary]:
    by_place = defaultdict(list)
    for record in list(log.records.values()):
        by_place[record.origin, record.left_to_torch].append(record)
    for place, records in by_place.items():
        alike = defaultdict(list)
        for record in records:
            alike[record.description].append(record)
        is_one = place in log.forgotten or len(alike) > _ENTRIES_FOR_A_LINE
        for some in [records] if is_one else alike.values():
            yield _summarize(some, log.forgotten.get(place, Totals()))


def as_text(log: LoaderLog) -> Report:
    on_rank = "" if log.rank is None else f" on rank {log.rank}"
    summaries = list(_summaries(log))
    count = _counted(sum(summary.loaders for summary in summaries), "loader") if summaries else "no loader"
    parts = [f"torchdata-ext: {count} ran{on_rank}."]
    for summary in summaries:
        details = "\n".join([summary.description, *summary.lines()])
        parts.append(f"{summary.origin}\n{textwrap.indent(details, '  ')}")
    return Report("\n\n".join(parts))


def as_json(log: LoaderLog) -> str:
    def fields(summary: _Summary) -> dict[str, Any]:
        own = {name: value for name, value in vars(summary).items() if name != "origin"}
        return {**summary.origin._asdict(), **own, "findings": list(map(vars, summary.findings))}

    loaders = list(map(fields, _summaries(log)))
    report = {"format": "torchdata_ext.report", "version": _VERSION, "rank": log.rank, "loaders": loaders}
    return json.dumps(report, indent=2) + "\n"
