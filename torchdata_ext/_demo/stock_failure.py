"""Notice from outside that the stock service has failed, and say why.

The service does not notice by itself: when a worker dies or cannot send a batch, it waits for ever.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil

from torchdata_ext._system import shared_files
from torchdata_ext._system.process_tree import UNREADABLE
from torchdata_ext._system.sizes import format_size

_LAST_LINE_OF_TRACEBACK = re.compile(r"^([\w.]*(?:Error|Exception)(?::.*)?)\n", re.MULTILINE)
_ABOUT_SHARED_MEMORY = re.compile(r"shared memory|No space left", re.IGNORECASE)


class FailureDetector:
    def __init__(self, pid: int, log: Path) -> None:
        self._pid, self._log = pid, log
        self._dead: set[int] = set()

    def reason(self, status: int | None) -> str | None:
        """Given the process's exit status so far, return why the run cannot finish, or None if it can."""
        if error := _LAST_LINE_OF_TRACEBACK.search(self._log.read_text(errors="replace")):
            if _ABOUT_SHARED_MEMORY.search(error[1]):
                return f"It ran out of shared memory. {_shared_memory_advice()}"
            return f"It raised {error[1].rstrip('.')}."
        if status is None and not self._worker_has_died():
            return None
        what = "One of its workers died" if status is None else f"It ended with status {status}"
        return f"{what}, as happens when memory or shared memory runs out. {_shared_memory_advice()}"

    def _worker_has_died(self) -> bool:
        """Whether a child was a zombie twice in a row. Helper programs are reaped; dead workers are not."""
        before, self._dead = self._dead, set()
        with suppress(*UNREADABLE):
            children = psutil.Process(self._pid).children()
            self._dead = {child.pid for child in children if child.status() == psutil.STATUS_ZOMBIE}
        return bool(before & self._dead)


def _shared_memory_advice() -> str:
    usage = shared_files.shm_usage(os.getpid())
    if usage is None:
        return "Try fewer --workers."
    return (
        f"Stock sends every batch through /dev/shm, which holds {format_size(usage[1])} here. Try fewer "
        "--workers, or a larger /dev/shm (in Docker, --shm-size=4g)."
    )
