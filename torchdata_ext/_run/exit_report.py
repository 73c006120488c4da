"""Installs the engine in a process of ``torchdata-ext run``, and reports when that process ends."""

import contextlib
import os
import sys
from multiprocessing import util
from pathlib import Path
from typing import Any

from torchdata_ext import installation
from torchdata_ext._integrations import torch_patch
from torchdata_ext._integrations.loader_log import LoaderLog
from torchdata_ext.monitor import _report


class ExitReport:
    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._log = request, LoaderLog(installation.checked(request["options"]))
        self._reported_in: int | None = None
        torch_patch.add(self._log)
        util.register_after_fork(self, ExitReport._watch_child)

    def _watch_child(self) -> None:
        """A forked child of multiprocessing's, such as a rank, exits without calling ``atexit``."""
        util.Finalize(None, self, exitpriority=-1)

    def __call__(self) -> None:
        is_first = os.getpid() == self._request["pid"]
        if self._reported_in == os.getpid() or not (is_first or self._log.records):
            return
        self._reported_in = os.getpid()
        text = f"\n{_report.as_text(self._log)}\n"
        if self._request["json"] is not None:
            path = self._own_file(Path(self._request["json"]), is_first)
            try:
                path.write_text(_report.as_json(self._log))
            except OSError as error:
                text += f"torchdata-ext: could not write {str(path)!r}: {error.strerror}\n"
        with contextlib.suppress(OSError, ValueError, AttributeError):  # the program may have closed it
            sys.stdout.flush()
        with contextlib.suppress(OSError):  # one write, so that the ranks' reports do not mix
            os.write(2, text.encode(errors="backslashreplace"))

    def _own_file(self, path: Path, is_first: bool) -> Path:
        rank = os.environ.get("RANK") if self._log.rank is None else str(self._log.rank)
        if is_first and rank in (None, "0"):
            return path
        return path.with_stem(f"{path.stem}.rank{rank}" if rank else f"{path.stem}.pid{os.getpid()}")
