"""Signals as events to wait for, each with whether the terminal sent it."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

_KEYBOARD = (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP)
_SI_KERNEL = 0x80  # Linux's si_code for a signal that no process sent


class Received(NamedTuple):
    number: int
    typed: bool  # the terminal sent it, and so to the whole foreground process group


def in_foreground() -> bool | None:
    """Whether this process's group has the controlling terminal; None if there is no such terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return None


class Inbox:
    """Made by `catching`. Whichever thread takes a signal, Python writes its number to ``pipe``."""

    def __init__(self, pipe: int, undo: ExitStack) -> None:
        self._numbers: list[int] = []
        self._pipe, self._undo = pipe, undo

    def catch(self, number: int) -> None:
        self.set_handler(number, lambda *_: None)
        self._numbers.append(number)

    def set_handler(self, number: int, handler: Callable[..., object] | int) -> None:
        """Until the catching ends."""
        self._undo.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)

    def wait(self, timeout_s: float, descriptor: int | None = None) -> list[Received]:
        """Wait for signals, until the time is up or ``descriptor`` is readable."""
        if descriptor is not None or sys.platform != "linux":
            select.select([self._pipe] if descriptor is None else [self._pipe, descriptor], [], [], timeout_s)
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
        return [Received(info.si_signo, info.si_signo in _KEYBOARD and info.si_code == _SI_KERNEL), *received]

    def _drain(self) -> list[Received]:
        """A handler is not told the sender, so for these signals it is a guess."""
        try:
            numbers = os.read(self._pipe, 256)
        except BlockingIOError:
            return []
        return [Received(number, number in _KEYBOARD and bool(in_foreground())) for number in numbers]


@contextmanager
def catching(numbers: Collection[int]) -> Iterator[Inbox]:
    """Catch signals in the main thread. Ignored ones, as under `nohup`, stay ignored for children too."""
    with ExitStack() as stack:
        reader, writer = os.pipe()
        for end in (reader, writer):
            stack.callback(os.close, end)
            os.set_blocking(end, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer, warn_on_full_buffer=False))
        inbox = Inbox(reader, stack)
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                inbox.catch(number)
        yield inbox


def suspend() -> None:
    """Do what a caught Ctrl-Z would have done, and return when this process is continued."""
    handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
    try:
        signal.raise_signal(signal.SIGTSTP)
    finally:
        signal.signal(signal.SIGTSTP, handler)
