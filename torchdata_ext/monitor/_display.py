"""What the command shows while it watches: a live table on a terminal, and plain lines elsewhere."""

import math
import os
from contextlib import suppress
from typing import TextIO

from torchdata_ext._system import signals
from torchdata_ext.monitor import _table
from torchdata_ext.monitor._records import MemorySnapshot, footprint

_LINE_INTERVAL_S = 1.0
_MIN_ROWS = 12

_SAVE, _RESTORE = "\x1b7", "\x1b8"  # save and restore the cursor and its colours
_DOWN_OR_SCROLL = "\x1bD"
_RELEASE = f"{_SAVE}\x1b[r{_RESTORE}\x1b[J"  # let the whole screen scroll, and erase below the cursor


class LineDisplay:
    """For a pipe or a log: at most one line a second."""

    def __init__(self, stream: TextIO) -> None:
        self.broken = False
        self._stream = stream
        self._shown_at = -math.inf

    def show(self, snapshot: MemorySnapshot) -> None:
        if snapshot.time >= self._shown_at + _LINE_INTERVAL_S:
            self._shown_at = snapshot.time
            self._write(f"memory at {_table.line(snapshot)}\n")

    def clear(self) -> None:
        """Restore the terminal. Plain lines leave nothing to restore."""

    def summarise(self, snapshots: list[MemorySnapshot]) -> None:
        if not snapshots:
            self._write("The process ended before its memory could be read.\n")
            return
        peak = max(snapshots, key=footprint)
        self._write("\n".join([f"Highest sample, at {peak.time:.1f} s:", *_table.lines(peak), ""]))

    def _write(self, text: str) -> None:
        if self.broken:
            return
        encoding = self._stream.encoding or "utf-8"
        try:
            self._stream.write(text.encode(encoding, "replace").decode(encoding))
            self._stream.flush()
        except BlockingIOError:
            pass
        except OSError:  # the reader or the terminal is gone; the command and the files are still wanted
            self.broken = True
            with suppress(OSError), open(os.devnull, "w") as nowhere:  # else the flush at exit fails too
                os.dup2(nowhere.fileno(), self._stream.fileno())


class LiveTable(LineDisplay):
    """For a terminal: a table at the bottom, with output scrolling above it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._size = (0, 0)
        self._height = 0

    def show(self, snapshot: MemorySnapshot) -> None:
        if signals.in_foreground() is False:
            return
        columns = rows = 0
        with suppress(OSError):
            columns, rows = os.get_terminal_size(self._stream.fileno())
        if rows < _MIN_ROWS:
            self.clear()
            super().show(snapshot)
            return
        title = f"-- memory at {snapshot.time:.1f} s ".ljust(columns, "-")
        lines = [title, *_table.lines(snapshot, rows * 2 // 3 - 1)]
        text = ""
        if (columns, rows) != self._size or len(lines) > self._height:
            self._size, self._height = (columns, rows), len(lines)
            text = f"{_RELEASE}{_DOWN_OR_SCROLL * self._height}\x1b[{self._height}A"
        top = rows - self._height
        text += f"{_SAVE}\x1b[1;{top}r\x1b[m\x1b[?7l"  # long lines are cut, not wrapped
        for row, line in enumerate(lines + [""] * (self._height - len(lines)), start=top + 1):
            text += f"\x1b[{row};1H\x1b[2K{line[:columns]}"
        self._write(f"{text}\x1b[?7h{_RESTORE}")

    def clear(self) -> None:
        if self._height:
            self._height = 0
            self._write(_RELEASE)

    def summarise(self, snapshots: list[MemorySnapshot]) -> None:
        self._write("\n")  # the cursor may follow a ^C or a progress bar
        super().summarise(snapshots)


def display_for(stream: TextIO) -> LineDisplay:
    live = stream.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    return LiveTable(stream) if live else LineDisplay(stream)
