"""System calls that ``os`` has only if Python was built on a recent system."""

import contextlib
import ctypes
import errno
import io
import os
import sys

_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # on x86, Arm, POWER and RISC-V alike; glibc has a function only from 2.36

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> io.FileIO:
    return _call("memfd_create", "r+", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> io.FileIO:
    return _call("syscall", "r", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def _call(function: str, mode: str, *arguments: object) -> io.FileIO:
    """Return the descriptor as a file, which is closed if an interrupt drops it, or raise OSError."""
    code = errno.ENOSYS
    if sys.platform == "linux" and hasattr(_libc, function):
        with contextlib.suppress(ValueError):  # for a negative descriptor
            return io.FileIO(getattr(_libc, function)(*arguments), mode)
        code = ctypes.get_errno()
    raise OSError(code, os.strerror(code))
