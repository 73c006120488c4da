"""The files that the command writes: checked before a run, so that none is lost to a typing mistake."""

import os
from collections.abc import Callable
from pathlib import Path

from torchdata_ext.monitor import _formats
from torchdata_ext.monitor._history import History


class CommandError(Exception):
    """A problem that the user can fix: one line that says how, and the status to exit with."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class Outputs:
    def __init__(self, plot: str | None, csv: str | None, json: str | None) -> None:
        self._files: dict[Path, Callable[[History, Path], None]] = {}
        for flag, name, write in (
            ("--csv", csv, _formats.write_csv),
            ("--json", json, _formats.write_json),
            ("--plot", plot, _write_plot),
        ):
            if name is None:
                continue
            path = writable_path(flag, name)
            error = _plot_error(path) if flag == "--plot" else None
            if path in self._files:
                error = "another flag names it too; give each its own"
            if error:
                raise CommandError(f"cannot write {flag} {name!r}: {error}")
            self._files[path] = write

    def write(self, history: History) -> list[str]:
        """Write every file that can be written, and return a message for each of the others."""
        failures = []
        for path, write in self._files.items():
            try:
                write(history, path)
            except (OSError, RuntimeError) as error:  # RuntimeError means that the format needs LaTeX
                failures.append(f"could not write {str(path)!r}: {getattr(error, 'strerror', None) or error}")
        return failures


def writable_path(flag: str, name: str, status: int = 1) -> Path:
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if os.path.isdir(path):
        error = "it is a folder; give the name of a file"
    elif not os.path.isdir(path.parent):
        error = f"there is no folder {str(path.parent)!r}; create it, or choose another"
    elif not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        error = "it is not writable; choose another place"
    else:
        return path
    raise CommandError(f"cannot write {flag} {name!r}: {error}", status)


def _plot_error(path: Path) -> str | None:
    try:
        from torchdata_ext.monitor._figure import file_types
    except ImportError as error:
        return str(error)
    if path.suffix[1:].lower() not in file_types():
        return "its ending names no picture format; use .png, .svg or .pdf"
    return None


def _write_plot(history: History, path: Path) -> None:
    from torchdata_ext.monitor._figure import draw

    draw(history.snapshots, ()).savefig(path)
