"""A page that a worker and the loader share. It outlives the worker, and says what it was doing."""

from __future__ import annotations

import faulthandler
import io
import os
import re
import signal
import threading

from torchdata_ext._system import shm

IDLE, WORKING, RELEASING = range(3)
DUMP_SIGNAL = signal.SIGUSR2  # the worker writes its stack and dies

CANCELLED, RECALLED, PHASE, POSITION, REPLAYED = range(5)  # the loader writes two, the worker the rest
NOWHERE = -1  # as a position; below it, ``finishing(batch)``
_TEXT_AT = 64
BYTES = 64 << 10
_INHERITED = re.compile(r'(?m)^  File ".*_engine/worker\.py".*\n(?:  .*\n?)*')


def finishing(batch: int) -> int:
    """The position of a worker that makes a batch of its samples. It is its own inverse."""
    return -2 - batch


def fence() -> None:
    """Let other processes see what this one has written to a page, before it reads on."""
    lock = threading.Lock()
    for _ in range(2):  # a release and then an acquire order both ways, on Arm too
        with lock:
            pass


class Status:
    def __init__(self, file: io.FileIO) -> None:
        self._mapping = shm.Mapping(file)
        self.cells = self._mapping.view(0, _TEXT_AT).data.cast("q")

    def record_stacks(self, file: io.FileIO) -> None:
        """Have this process's stack written here when it crashes or gets ``DUMP_SIGNAL``."""
        os.lseek(file.fileno(), _TEXT_AT, os.SEEK_SET)
        faulthandler.enable(file)
        faulthandler.unregister(DUMP_SIGNAL)
        signal.signal(DUMP_SIGNAL, signal.SIG_DFL)
        faulthandler.register(DUMP_SIGNAL, file, chain=True)

    def stack(self) -> str:
        text = self._mapping.view(_TEXT_AT, BYTES - _TEXT_AT).tobytes().rstrip(b"\0").decode(errors="replace")
        # Below the worker's loop, a forked process still has the frames that its parent had.
        return _INHERITED.sub("", text.partition("Extension modules:")[0]).strip()
