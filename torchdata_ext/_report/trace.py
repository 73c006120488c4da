"""A timeline of each loader's steps and workers, in the object form of Chrome's JSON trace format.

The consumer's thread and the scheduler's only append to it. Workers time themselves by ``perf_counter``,
which is one clock for all processes.
"""

import json
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

FIRST_SPANS, LATEST_SPANS = 5_000, 35_000  # those in between are dropped. docs/formats.md states both
LOOP, HEAD, FIRST_WORKER = range(1, 4)  # the rows of one loader
_SHORTEST_S = 0.0002  # between two tasks, a worker needs less than this only to reply


class Span(NamedTuple):
    """A stretch of time on one row of a trace."""

    loader: int
    row: int
    name: str
    start: float
    end: float
    epoch: int


class Trace:
    """The spans of all loaders in one process."""

    def __init__(self) -> None:
        self._origin, self._count = time.perf_counter(), 0
        self._first: list[Span] = []
        self._latest: deque[Span] = deque(maxlen=LATEST_SPANS)
        self._last: dict[tuple[int, int], Span] = {}  # by loader and row

    def note_wait(self, loader: int, epoch: int, since: float, name: str = "wait") -> None:
        """The training loop has waited until now. Since its last wait it had been in a step."""
        last = self._last.get((loader, LOOP))
        if last is not None and last.name == name == "wait":
            self._add(Span(loader, LOOP, "step", last.end, since, epoch))
        self._add(Span(loader, LOOP, name, since, time.perf_counter(), epoch))

    def note_task(
        self, loader: int, epoch: int, row: int, joined: float, idle_s: float, busy_s: float, end: float
    ) -> None:
        """A worker that has been in the epoch since ``joined`` has been idle, and has then done a task."""
        last = span.end if (span := self._last.get((loader, row))) else 0.0
        since, idle_from = max(last, joined), end - busy_s - idle_s
        if idle_from - since > _SHORTEST_S:
            self._add(Span(loader, row, "load ahead" if last > joined else "start", since, idle_from, epoch))
        self._add(Span(loader, row, "load", max(last, end - busy_s), end, epoch))

    def _add(self, span: Span) -> None:
        (self._first if len(self._first) < FIRST_SPANS else self._latest).append(span)
        self._count += 1
        if len(self._last) >= FIRST_SPANS:  # a program may make a loader at each step
            self._last.clear()
        self._last[span.loader, span.row] = span

    def as_json(self, labels: Mapping[int, str], unfinished: Iterable[Span] = ()) -> str:
        """Each loader shows as a process, under the label that its number has."""
        spans = [*self._first.copy(), *self._latest.copy()]
        dropped, spans = max(0, self._count - len(spans)), [*spans, *unfinished]
        events = ",\n".join([*_names(spans, labels), *map(self._event, spans)])
        other = {"format": "torchdata_ext.trace", "version": 1, "pid": os.getpid(), "dropped_spans": dropped}
        return f'{{"otherData": {json.dumps(other)}, "traceEvents": [\n{events}\n]}}\n'

    def _event(self, span: Span) -> str:
        # In whole microseconds, so that a span ends exactly where the next begins. Viewers refuse overlaps.
        start, end = (round((moment - self._origin) * 1e6) for moment in (span.start, span.end))
        return (
            f'{{"ph":"X","cat":"loader","name":"{span.name}","pid":{span.loader},"tid":{_tid(span)},'
            f'"ts":{start},"dur":{max(0, end - start)},"args":{{"epoch":{span.epoch}}}}}'
        )


def _tid(span: Span) -> int:
    """Viewers expect that no two processes have the same one."""
    return span.loader * 10_000 + span.row


def _names(spans: list[Span], labels: Mapping[int, str]) -> Iterator[str]:
    def name(kind: str, span: Span, text: str) -> str:
        return json.dumps(
            {"ph": "M", "name": f"{kind}_name", "pid": span.loader, "tid": _tid(span), "args": {"name": text}}
        )

    for loader, span in {span.loader: span for span in spans}.items():
        yield name("process", span, labels.get(loader, f"loader {loader}"))
    for span in {_tid(span): span for span in spans}.values():
        named = {LOOP: "training loop", HEAD: "before the sharding point"}
        yield name("thread", span, named.get(span.row, f"worker {span.row - FIRST_WORKER}"))


recording: Trace | None = None  # under ``torchdata-ext run --trace``
