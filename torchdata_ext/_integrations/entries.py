"""Sorts a log's loaders into the entries of a report, and gives each a label that no other has."""

import math
from collections import defaultdict
from typing import NamedTuple

from torchdata_ext._integrations.loader_log import LoaderLog, LoaderRecord
from torchdata_ext._integrations.origin import Origin
from torchdata_ext._integrations.totals import Totals

_MOST_FOR_A_PLACE = 8  # more come from a dataset that changes, such as a replay buffer
_MOST_NUMBERS = 3


class ReportEntry(NamedTuple):
    """One loader, or several that were made alike, one in the place of the other, as for each evaluation."""

    label: str
    records: list[LoaderRecord]
    forgotten: Totals


def entries(log: LoaderLog) -> list[ReportEntry]:
    by_place, forgotten = defaultdict(list), log.forgotten.copy()
    for record in log.records.copy().values():
        by_place[record.place].append(record)
    groups = []
    for place, records in by_place.items():
        successions = None if place in forgotten else _successions(records)
        groups += [(some, forgotten.get(place, Totals())) for some in successions or [records]]
    by_line = defaultdict(list)
    for origin, _ in by_place:
        by_line[str(origin)].append(origin)
    found = []
    for records, totals in groups:
        origin = records[0].origin
        numbers = _numbers(records) if len(groups) > 1 else ""
        found.append(
            ReportEntry(f"{origin}{_callers(origin, by_line[str(origin)])}{numbers}", records, totals)
        )
    return found


def _successions(records: list[LoaderRecord]) -> list[list[LoaderRecord]] | None:
    """A loader succeeds one like it that has begun no epoch since it was made. None if there are too many."""
    found: list[list[LoaderRecord]] = []
    for record in records:
        earlier = next((some for some in found if _succeeds(record, some[-1])), None)
        if earlier is not None:
            earlier.append(record)
        elif len(found) == _MOST_FOR_A_PLACE:
            return None
        else:
            found.append([record])
    return found


def _succeeds(record: LoaderRecord, earlier: LoaderRecord) -> bool:
    last_begun = max((epoch.started for epoch in earlier.history[-1:]), default=-math.inf)
    return record.description == earlier.description and last_begun <= record.made_at


def _callers(origin: Origin, on_its_line: list[Origin]) -> str:
    """For each other origin on that line, the innermost caller that sets this one apart from it."""
    depths = set()
    for other in on_its_line:
        differs = (n for n, call in enumerate(origin.callers) if other.callers[n : n + 1] != (call,))
        if (depth := next(differs, None)) is not None:
            depths.add(depth)
    return "".join(f", called from {origin.callers[depth]}" for depth in sorted(depths))


def _numbers(records: list[LoaderRecord]) -> str:
    numbers = [str(record.number) for record in records if record.number]
    if len(numbers) > _MOST_NUMBERS:
        numbers[_MOST_NUMBERS - 1 : -1] = ["..."]
    return f" (loader{'s' * (len(numbers) > 1)} {', '.join(numbers)})" if numbers else ""
