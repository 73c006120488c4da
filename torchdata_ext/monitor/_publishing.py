"""How ``torchdata-ext report PID`` gets the report of a running job.

The job listens on a socket in Linux's abstract namespace, which leaves nothing behind after a kill. Such a
socket has no permissions, so each end asks the kernel who the other is. The job reads nothing from it.
"""

import contextlib
import os
import socket
import struct
import sys
import threading
from collections.abc import Callable

import psutil

from torchdata_ext._system import forks, signals
from torchdata_ext._system.process_tree import UNREADABLE, ProcessTree
from torchdata_ext.monitor._outputs import CommandError

_PREFIX = "torchdata-ext-report-"
_PATIENCE_S = 10.0
_CREDENTIALS = struct.Struct("iII")  # a ``struct ucred``: pid, user and group


def _peer(connection: socket.socket) -> tuple[int, int]:
    pid, user, _ = _CREDENTIALS.unpack(
        connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return pid, user


class Publisher:
    """Answers with ``text()``, on a thread that sleeps until somebody asks."""

    def __init__(self, text: Callable[[], str]) -> None:
        self._text = text
        self._serving: dict[int, tuple[socket.socket, threading.Thread]] = {}  # by pid: a fork has no thread

    def start(self) -> None:
        """A job that the system refuses a socket or a thread runs without."""
        if os.getpid() in self._serving or sys.platform != "linux":
            return
        with contextlib.suppress(OSError, RuntimeError), contextlib.ExitStack() as undo:
            listener = undo.enter_context(forks.private(socket.socket(socket.AF_UNIX)))
            listener.settimeout(None)  # whatever the program's default is
            listener.bind(f"\0{_PREFIX}{os.urandom(8).hex()}")
            listener.listen()
            name = "torchdata_ext report on request"
            thread = threading.Thread(target=self._serve, args=(listener,), name=name, daemon=True)
            thread.start()
            self._serving = {os.getpid(): (listener, thread)}
            undo.pop_all()

    def stop(self) -> None:
        if (serving := self._serving.pop(os.getpid(), None)) is not None:
            listener, thread = serving
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            listener.close()

    def _serve(self, listener: socket.socket) -> None:
        signals.leave_to_other_threads()
        with contextlib.suppress(OSError):  # it has been shut down
            while True:
                with forks.private(listener.accept()[0]) as connection, contextlib.suppress(OSError):
                    if _peer(connection)[1] == os.geteuid():
                        connection.settimeout(_PATIENCE_S)
                        text = self._text().encode(errors="backslashreplace")
                        connection.sendall(text, socket.MSG_NOSIGNAL)


def reports_of(pid: int) -> list[tuple[int, str]]:
    """The pid and the report of this process and of each descendant that has one, such as a rank."""
    if sys.platform != "linux":
        raise CommandError("`report` needs Linux; start the job with --json or --every instead")
    members = ProcessTree(pid).members()
    if not members or members[0].is_zombie:
        raise CommandError(f"no running process has pid {pid}; look the number up with `ps`")
    with contextlib.suppress(*UNREADABLE):
        if psutil.Process(pid).uids().effective != os.geteuid():
            raise CommandError(f"process {pid} is another user's; only that user can read its report")
    found = [(one.pid, _ask(one.pid, name)) for one in members for name in _sockets_of(one.pid)]
    if not any(text for _, text in found):
        raise CommandError(
            f"process {pid} has no report; it gets one once a loader has started under `torchdata-ext run` "
            "or install(), and only in its own container can it be read"
        )
    return [(asked, text) for asked, text in found if text]


def _sockets_of(pid: int) -> set[str]:
    with contextlib.suppress(*UNREADABLE):
        process = psutil.Process(pid)
        listing = getattr(process, "net_connections", None) or process.connections  # before psutil 6
        return {str(one.laddr)[1:] for one in listing("unix") if str(one.laddr).startswith(f"@{_PREFIX}")}
    return set()


def _ask(pid: int, name: str) -> str:
    """Empty if the process has ended meanwhile."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_PATIENCE_S)
        try:
            connection.connect(f"\0{name}")
            if _peer(connection) != (pid, os.geteuid()):
                return ""
            return b"".join(iter(lambda: connection.recv(1 << 16), b"")).decode(errors="replace")
        except TimeoutError:
            return (
                f"No answer within {_PATIENCE_S:.0f} s. It is stopped, or in a call that holds Python's GIL."
            )
        except OSError:
            return ""
