"""Notes the item that the step has long been waiting for, while its worker can still be asked."""

import time
from collections.abc import Callable

from torchdata_ext._engine import status
from torchdata_ext._engine.processes import exit_report
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._report import code_lines
from torchdata_ext._report.clues import Stuck
from torchdata_ext._report.stats import Counters

_EVERY_S = 0.5
_NOTED_S = 1.5
_SIGNALLED_S = 3.0

_Mark = tuple[int, int, int]  # a worker, and how far it is


class StuckWatch:
    """The supervisor owns it for one epoch."""

    def __init__(self, counters: Counters) -> None:
        self.due, self._counters = time.monotonic() + _EVERY_S, counters
        self._since: dict[_Mark, float] = {}
        self._dumps: dict[_Mark, str] = {}

    def look(self, now: float, awaited: list[WorkerHandle], doing: Callable[[WorkerHandle], str]) -> None:
        """Call this when it is due, while no batch is ready."""
        self.due, waiting_since = now + _EVERY_S, self._counters.waiting_since
        marks = {(w.pid, w.status.position, w.status.replayed): w for w in awaited if w.busy}
        self._since = {mark: self._since.get(mark, now) for mark in marks}
        if not marks or waiting_since is None:
            return
        mark = min(self._since, key=self._since.__getitem__)
        seconds = min(now - self._since[mark] + _EVERY_S, time.perf_counter() - waiting_since)
        if seconds >= _NOTED_S:
            worker, batches = marks[mark], self._counters.batches
            stack = code_lines.lines_in(self._stack(worker, mark, seconds))
            self._counters.clues.note_stuck(Stuck(worker.name, doing(worker), seconds, stack, batches))

    def _stack(self, worker: WorkerHandle, mark: _Mark, seconds: float) -> str:
        """A signal can cut a call short, so it is sent only if a call holds the GIL, and no sample comes."""
        if (text := worker.status.slow_stack()) is not None:
            return text
        if mark in self._dumps:
            self._dumps[mark] += exit_report.stack(worker)
        elif seconds >= _SIGNALLED_S and worker.status.is_sampled:
            self._dumps = {mark: ""}
            worker.send_signal(status.DUMP_SIGNAL)
        return self._dumps.get(mark, "")
