"""A page that a worker and the loader share. It outlives the worker, and says what it was doing."""

from __future__ import annotations

import ctypes
import faulthandler
import io
import os
import signal
import threading
import time
from typing import Any

import numpy as np

from torchdata_ext._system import shm

STARTING, IDLE, WORKING, RELEASING = range(4)  # a worker that is starting has run none of the user's code
# At this signal a worker writes its stack and goes on. No terminal or cluster scheduler sends it.
DUMP_SIGNAL = signal.SIGRTMAX - 3 if hasattr(signal, "SIGRTMAX") else vars(signal)["SIGINFO"]
ALL_EPOCHS = 1 << 62  # in ``cancelled``, for a worker that is to exit
NOWHERE = -1  # in ``position``; the values below it are those of ``finishing``
BYTES = 64 << 10
_TEXT_AT = 128
_SLOW_BYTES = 8 << 10  # at the page's end
_QUIET_S = 0.1


def finishing(batch: int) -> int:
    """The position of a worker that makes a batch of its samples. The function is its own inverse."""
    return -2 - batch


def fence() -> None:
    """Let other processes see what this one has written to a page, before it reads on."""
    lock = threading.Lock()
    for _ in range(2):  # a release and then an acquire order memory both ways, on Arm too
        with lock:
            pass


class StatusPage(ctypes.Structure):
    """One process's view of the page, which the worker's handle creates. Each field has one writer."""

    _fields_ = (
        ("cancelled", ctypes.c_int64),  # by the loader: the serial of the last epoch that is over
        ("recalled", ctypes.c_int64),  # by the loader: whether the worker must decline its queued tasks
        ("phase", ctypes.c_int64),
        ("position", ctypes.c_int64),  # what the worker is loading
        ("replayed", ctypes.c_int64),  # how many results it has made again
        ("is_sampled", ctypes.c_int64),  # whether a thread of the worker's samples its stack
        ("slow_position", ctypes.c_int64),  # of the last item that this thread has seen to take long
    )
    _text: np.ndarray  # the rest of the page, for stacks
    _slow: np.ndarray  # the stack of that item
    _seen = 0  # bytes of that text

    @staticmethod
    def open(file: io.FileIO) -> StatusPage:
        memory = shm.Mapping(file).view(0, BYTES)
        page = StatusPage.from_buffer(memory.data)
        page._text, page._slow = memory[_TEXT_AT:-_SLOW_BYTES], memory[-_SLOW_BYTES:]
        return page

    def note_slow(self, position: Any, stack: str) -> None:
        text = (stack.encode(errors="replace")[: _SLOW_BYTES - 2] or b"\n") + b"\0"
        self._slow.data[: len(text)] = text
        self.slow_position = position

    def slow_stack(self) -> str | None:
        """That of the item that is loading, if the worker has noted it."""
        text = self._slow.tobytes().partition(b"\0")[0] if self.slow_position == self.position else None
        return text.decode(errors="replace") if text else None

    def await_stack(self, deadline: float) -> None:
        """Wait for a requested stack. The signal handler that writes it cannot say when it is done."""
        length = self._seen
        while time.monotonic() < deadline:
            time.sleep(_QUIET_S)
            length, before = len(self._text.tobytes().rstrip(b"\0")), length
            if length == before > self._seen:
                return

    def stack(self) -> str:
        """The stack that has been written since the last call."""
        whole = self._text.tobytes().rstrip(b"\0")
        text, self._seen = whole[self._seen :].decode(errors="replace"), len(whole)
        return text.partition("Extension modules:")[0]


def record_stacks(file: io.FileIO) -> None:
    """Have this process's stack written to its page when it crashes or gets ``DUMP_SIGNAL``."""
    os.lseek(file.fileno(), _TEXT_AT, os.SEEK_SET)
    faulthandler.enable(file)
    faulthandler.register(DUMP_SIGNAL, file)
