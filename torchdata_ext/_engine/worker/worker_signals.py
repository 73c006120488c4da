"""Which signals a worker survives.

A terminal or a cluster's scheduler signals the whole process group, and means the training process. If that
process dies of it, the workers go with it anyway.
"""

import ctypes
import functools
import signal
from collections.abc import Collection
from typing import Any

from torchdata_ext._borrowing import Borrowing, PutBack
from torchdata_ext._system import termination

Handlers = dict[int, Any]  # by signal

_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2}  # a handler for these may come after the workers have started
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGCHLD}
_TIMERS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}


def _handled() -> set[int]:
    return {number for number in signal.valid_signals() if callable(signal.getsignal(number))}


def meant_for_the_caller() -> set[int]:
    watched = {signal.SIGTERM} if termination.is_watched() else set()
    return (_handled() - _FAULTS - _TIMERS) | _WARNINGS | {signal.SIGINT} | watched


class Blocked(Borrowing):
    """A child inherits the block, so none of those signals can hit it before it has set its own handlers."""

    def _how_to_put_back(self) -> PutBack:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        return functools.partial(signal.pthread_sigmask, signal.SIG_SETMASK, before)

    def _take(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, meant_for_the_caller())


def outlive(numbers: Collection[int]) -> None:
    """In a new process, drop the inherited handlers, and take no notice of these signals."""
    signal.set_wakeup_fd(-1)
    for number in {*_handled(), *numbers}:
        signal.signal(number, signal.SIG_IGN if number in numbers else signal.SIG_DFL)
    if signal.SIGTERM in numbers:
        # A program that a dataset starts would inherit SIG_IGN, and could not be terminated. A handler is
        # not inherited, so a C function that does nothing of note takes its place.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGTERM, libc.getpid)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def timer_handlers() -> Handlers:
    """The handlers that forked workers keep, as under torch. A fork inherits no running timer."""
    return {number: signal.getsignal(number) for number in _handled() & _TIMERS}
