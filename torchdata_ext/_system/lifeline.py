"""End this process when another one is gone, whatever this one is doing."""

import contextlib
import fcntl
import os
import signal
import socket
import threading


def die_with(line: socket.socket) -> None:
    """Exit as soon as the other end of ``line`` closes. Nothing is ever sent on it; keep it open."""
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends SIGKILL on the close, so native code that holds the GIL cannot delay the exit.
        fcntl.fcntl(line, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(line, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(line, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        line.setblocking(False)
        with contextlib.suppress(BlockingIOError):  # the other end may have closed already
            _exit_on_close(line)
    else:
        line.setblocking(True)
        threading.Thread(target=_exit_on_close, args=(line,), name="lifeline", daemon=True).start()


def _exit_on_close(line: socket.socket) -> None:
    line.recv(1)
    os._exit(1)
