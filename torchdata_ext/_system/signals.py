"""Turns signals into events to wait for, and tells whether the terminal sent each one."""

import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from multiprocessing import connection
from typing import NamedTuple

_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_SI_KERNEL = 0x80  # Linux's si_code for a signal that no process sent
_ALL = frozenset(map(int, signal.valid_signals()))


class ReceivedSignal(NamedTuple):
    number: int
    from_terminal: bool  # if so, the whole foreground process group got it too


def leave_to_other_threads() -> None:
    """For a thread of ours. A signal that it took would not interrupt the program's wait."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)


def in_foreground() -> bool | None:
    """Whether this process's group has the controlling terminal; None if there is no such terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return None


class SignalQueue(ExitStack):
    """Catches signals in the main thread until the ``with`` block ends.

    Python writes each number to a pipe, from any thread. Signals that are ignored, as under `nohup`, stay
    ignored for children too.
    """

    def __init__(self, numbers: Collection[int]) -> None:
        super().__init__()
        self._numbers: list[int] = []
        self._pipe, writer = os.pipe()
        for end in (self._pipe, writer):
            self.callback(os.close, end)
            os.set_blocking(end, False)
        self.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer, warn_on_full_buffer=False))
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                self.catch(number)

    def catch(self, number: int) -> None:
        self.set_handler(number, lambda *_: None)
        self._numbers.append(number)

    def set_handler(self, number: int, handler: Callable[..., object] | int) -> None:
        previous = signal.signal(number, handler)
        self.callback(signal.signal, number, previous or signal.SIG_DFL)

    def wait(self, timeout_s: float, descriptor: int | None = None) -> list[ReceivedSignal]:
        """Wait for signals, until the time is up or ``descriptor`` is readable."""
        if descriptor is not None or sys.platform != "linux":
            connection.wait([self._pipe] if descriptor is None else [self._pipe, descriptor], timeout_s)
            return self._drain()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._numbers)
        try:
            if received := self._drain():
                return received
            deadline = time.monotonic() + timeout_s
            info = signal.sigtimedwait(self._numbers, timeout_s)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        received = self._drain()
        # If this process was stopped until after the deadline, CPython may return a record it never filled.
        overslept = time.monotonic() > deadline and any(each.number == signal.SIGCONT for each in received)
        if info is None or overslept or info.si_signo not in self._numbers:
            return received
        from_terminal = info.si_signo in _KEYBOARD and info.si_code == _SI_KERNEL
        return [ReceivedSignal(info.si_signo, from_terminal), *received]

    def _drain(self) -> list[ReceivedSignal]:
        """Read the signals in the pipe. It does not record the sender, so ``from_terminal`` is a guess."""
        try:
            numbers = os.read(self._pipe, 256)
        except BlockingIOError:
            return []
        return [ReceivedSignal(number, number in _KEYBOARD and bool(in_foreground())) for number in numbers]


def suspend() -> None:
    """Do what a caught Ctrl-Z would have done, and return when this process is continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    try:
        signal.raise_signal(signal.SIGTSTP)
    finally:
        signal.signal(signal.SIGTSTP, handler)
