"""The memory of a process tree, now and over time."""

from __future__ import annotations

import numbers
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex

from torchdata_ext._integrations import loader_log
from torchdata_ext._system.pacing import Metronome
from torchdata_ext._system.process_tree import ProcessTree
from torchdata_ext.monitor import _formats, _table
from torchdata_ext.monitor._history import History
from torchdata_ext.monitor._records import Mark, MemorySnapshot
from torchdata_ext.monitor._sampler import Sampler

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_WRITERS = {".csv": _formats.write_csv, ".json": _formats.write_json}
INTERVAL_S = 0.25
_INTERVALS_S = 0.01, 86_400


def checked_interval(seconds: object) -> float:
    least, most = _INTERVALS_S
    fix = f"Give the seconds between two samples, from {least} to {most:,}."
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"interval={seconds!r} is not a number. {fix}")
    if not least <= float(seconds) <= most:
        raise ValueError(f"interval={seconds!r} is out of range. {fix}")
    return float(seconds)


class MemoryMonitor:
    """Measure a process and all its descendants, whichever loader started them.

    ``snapshot()`` and ``table()`` work at any time. ``with`` records a history: one sample on entering,
    one on leaving, one at each mark, and one at each interval::

        with MemoryMonitor() as monitor:
            for epoch in range(3):
                monitor.mark(f"epoch {epoch}")
                train(loader)
        monitor.plot("memory.png")

    Args:
        pid: The root of the tree. The default is the calling process.
        interval: The seconds between two samples.
    """

    def __init__(self, pid: int | None = None, *, interval: float = INTERVAL_S) -> None:
        self._interval_s = checked_interval(interval)
        if pid is None:
            pid = os.getpid()
        if isinstance(pid, bool) or not isinstance(pid, SupportsIndex):
            raise TypeError(f"pid={pid!r} is not a process id. Give an integer, or None for this process.")
        if pid < 1:
            raise ValueError(
                f"pid={pid} is not a process id. Give one of 1 or more, or None for this process."
            )
        self._tree = ProcessTree(int(pid))
        if not self._tree.root_is_alive():
            raise ProcessLookupError(f"No running process has pid {pid}. Look the number up with `ps`.")
        self._history = History(int(pid))
        # Both are keyed by pid, because a forked child inherits a lock that may be held, and no thread.
        self._samplers: dict[int, Sampler] = {}
        self._threads: dict[int, threading.Thread] = {}

    @property
    def history(self) -> tuple[MemorySnapshot, ...]:
        """The recorded snapshots, oldest first. A long history is thinned, and keeps its peaks."""
        return tuple(self._history.snapshots)

    @property
    def marks(self) -> tuple[Mark, ...]:
        """The ``(time, label)`` of each mark."""
        return tuple(self._history.marks)

    def snapshot(self) -> MemorySnapshot:
        """Read the tree now, page by page. Inside ``with``, the reading also joins the history."""
        return self._sampler().walk()

    def table(self) -> _table.Table:
        """Return a new snapshot as text, which a notebook shows as a table."""
        return _table.render(self.snapshot(), loader_log.places() if self._tree.pid == os.getpid() else {})

    def mark(self, label: str) -> None:
        """Label this moment in the plot and the saved files. Inside ``with``, it also takes a sample."""
        self._sampler().mark(str(label))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draw the history, and save the picture if given a path. It needs the extra ``plot``."""
        from torchdata_ext.monitor._figure import draw

        self._require_history()
        figure = draw(self.history, self.marks)
        if path is not None:
            figure.savefig(Path(path).expanduser())
        return figure

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history and the marks to a ``.csv`` or ``.json`` file."""
        file = Path(path).expanduser()
        if file.suffix.lower() not in _WRITERS:
            raise ValueError(
                f"{str(file)!r} names no known format. End it in .csv or .json, or call plot() for a picture."
            )
        self._require_history()
        _WRITERS[file.suffix.lower()](self._history, file)

    def __enter__(self) -> MemoryMonitor:
        sampler = self._sampler()
        if sampler.is_recording:
            raise RuntimeError("This MemoryMonitor is sampling already. Make another for a nested `with`.")
        sampler.start(self._interval_s)
        clock = Metronome(self._interval_s, self._interval_s)

        def sample() -> None:
            while not sampler.stopping.wait(clock.pause_s()):
                if clock.tick() and not sampler.estimate().processes:
                    return

        thread = threading.Thread(target=sample, name="torchdata_ext monitor", daemon=True)
        thread.start()
        self._threads[os.getpid()] = thread
        return self

    def __exit__(self, *exception: object) -> None:
        if (thread := self._threads.pop(os.getpid(), None)) is None:
            return
        sampler = self._sampler()
        try:
            sampler.stopping.set()
            thread.join()
            sampler.walk()
        finally:
            sampler.stop()

    def __repr__(self) -> str:
        return f"MemoryMonitor(pid={self._tree.pid})"

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    def _sampler(self) -> Sampler:
        pid = os.getpid()
        return self._samplers.get(pid) or self._samplers.setdefault(pid, Sampler(self._tree, self._history))

    def _require_history(self) -> None:
        if not self._history.snapshots:
            raise RuntimeError(
                "Nothing was recorded. Run your code inside `with MemoryMonitor() as monitor:`."
            )
