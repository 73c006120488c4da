"""A page that a worker and the loader share. It outlives the worker, and says what it was doing."""

from __future__ import annotations

import faulthandler
import io
import os
import re
import signal
import threading
import time

from torchdata_ext._system import shm

STARTING, IDLE, WORKING, RELEASING = range(
    4
)  # while it is starting, a worker has run none of the user's code
# The worker writes its stack and goes on. No terminal or scheduler sends this signal.
DUMP_SIGNAL = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else vars(signal)["SIGINFO"]

CANCELLED, RECALLED, PHASE, POSITION, REPLAYED = range(5)  # the loader writes two, the worker the rest
DISMISSED = 1 << 62  # in the place of the last cancelled epoch
NOWHERE = -1  # as a position; below it, ``finishing(batch)``
_TEXT_AT = 64
_QUIET_S = 0.1
BYTES = 64 << 10
_INHERITED = re.compile(r'(?m)^  File ".*_engine/worker/loop\.py".*\n(?:  .*\n?)*')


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
        self._seen = 0  # bytes of text

    def record_stacks(self, file: io.FileIO) -> None:
        """Have this process's stack written here when it crashes or gets ``DUMP_SIGNAL``."""
        os.lseek(file.fileno(), _TEXT_AT, os.SEEK_SET)
        faulthandler.enable(file)
        faulthandler.register(DUMP_SIGNAL, file)

    def _text(self) -> bytes:
        return self._mapping.view(_TEXT_AT, BYTES - _TEXT_AT).tobytes().rstrip(b"\0")

    def await_stack(self, deadline: float) -> None:
        """Wait for a requested stack. The signal handler that writes it cannot say when it is done."""
        length = self._seen
        while time.monotonic() < deadline:
            time.sleep(_QUIET_S)
            length, before = len(self._text()), length
            if length == before > self._seen:
                return

    def stack(self) -> str:
        """The stack that has been written since the last call."""
        whole = self._text()
        text, self._seen = whole[self._seen :].decode(errors="replace"), len(whole)
        # Below the worker's loop, a forked process still has the frames that its parent had.
        return _INHERITED.sub("", text.partition("Extension modules:")[0]).strip()
