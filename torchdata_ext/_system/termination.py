"""Lets a thread hear of SIGTERM, in a way that the program cannot see.

A handler in Python would show in ``signal.getsignal``, where trainers look for one to call after their own.
And it would run only once the main thread returns to Python, which a hung collective never does. So
``faulthandler`` hears the signal, in C: it writes to a socket of ours, and passes the signal on to the
program's handler. Where there is none, the thread has to end the process, by ``take_usual_course``.

``faulthandler`` has one place for each signal. A program that asks for that of SIGTERM gets it.
"""

import ctypes
import os
import signal
import socket
import threading
from collections.abc import Callable
from faulthandler import register, unregister  # as they are before the patch
from typing import Any

from torchdata_ext._compat import patches
from torchdata_ext._system import forks

_libc = ctypes.CDLL(None)
_Action = ctypes.c_void_p * 32  # a ``struct sigaction``, which begins with the handler, and is smaller
_DEFAULT = _Action()
_forking = threading.local()
_watch: "TerminationWatch | None" = None  # a forked child keeps its parent's, which no longer works there


def is_watched() -> bool:
    """Whether this process, or one that it is a fork of, does something before SIGTERM ends it."""
    return _watch is not None


def _action(number: int = signal.SIGTERM) -> "ctypes.Array[ctypes.c_void_p]":
    _libc.sigaction(number, None, action := _Action())
    return action


class TerminationWatch:
    """Is readable after each SIGTERM, perhaps more than once. A process has at most one."""

    def __init__(self) -> None:
        global _watch
        self._reader, self._writer = map(forks.private, socket.socketpair())
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        register(signal.SIGURG, self._writer)  # only to learn the handler's address
        self._handler = _action(signal.SIGURG)[0]
        unregister(signal.SIGURG)
        self._is_on = False
        self.is_fatal = False  # the program has no handler
        if _watch is None:
            os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_stop_in_child)
            patches.FAULTHANDLER.apply(_give_way)
        _watch = self

    def fileno(self) -> int:
        return self._reader.fileno()

    def renew(self) -> None:
        """Watch from now on, also if the program has set a handler since the last call."""
        action = _action()
        is_pythons = callable(signal.getsignal(signal.SIGTERM))
        if action[0] == self._handler or (action[0] and not is_pythons):
            return
        unregister(signal.SIGTERM)
        self._is_on, self.is_fatal = True, not action[0]
        if self.is_fatal:
            # A handler is called with the signal's number, so this is alarm(15). It ends a process in which
            # the thread never gets the GIL.
            action[0] = ctypes.cast(_libc.alarm, ctypes.c_void_p).value
        _libc.sigaction(signal.SIGTERM, action, None)
        register(signal.SIGTERM, self._writer, all_threads=True, chain=True)
        self._let_handler_interrupt()

    def _let_handler_interrupt(self) -> None:
        if not self.is_fatal:  # or the program's handler would run only after a blocking call has returned
            signal.siginterrupt(signal.SIGTERM, True)

    def has_fired(self) -> bool:
        try:
            return bool(self._reader.recv(1 << 20))
        except BlockingIOError:
            return False

    def take_usual_course(self) -> None:
        if self.is_fatal:
            _libc.sigaction(signal.SIGTERM, _DEFAULT, None)
            os.kill(os.getpid(), signal.SIGTERM)
        else:
            self._let_handler_interrupt()

    def stop(self) -> None:
        """Leave SIGTERM and ``faulthandler`` as the program has set them."""
        if not self._is_on:
            return
        self._is_on, action = False, _action()
        unregister(signal.SIGTERM)
        if action[0] != self._handler:  # the program has replaced it
            _libc.sigaction(signal.SIGTERM, action, None)
        elif self.is_fatal:
            _libc.sigaction(signal.SIGTERM, _DEFAULT, None)


def _give_way(original: Callable[..., Any], signum: int, *args: Any, **kwargs: Any) -> Any:
    if signum == signal.SIGTERM and _watch is not None:
        _watch.stop()
    return original(signum, *args, **kwargs)


def _block() -> None:
    """A child that is terminated before it has dropped the handler would tell its parent to end."""
    _forking.was_blocked = signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock() -> None:
    if not getattr(_forking, "was_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _stop_in_child() -> None:
    if _watch is not None:
        _watch.stop()
    _unblock()
