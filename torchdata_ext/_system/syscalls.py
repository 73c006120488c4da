"""System calls that ``os`` has only if Python was built on a recent system."""

import ctypes
import errno
import os
import sys

_MFD_CLOEXEC = 1
_SYS_PIDFD_OPEN = 434  # on x86, Arm, POWER and RISC-V alike; glibc has a function only from 2.36

_libc = ctypes.CDLL(None, use_errno=True)


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def _call(function: str, *arguments: object) -> int:
    """Return the descriptor, or raise OSError."""
    code = errno.ENOSYS
    if sys.platform == "linux" and hasattr(_libc, function):
        if (descriptor := getattr(_libc, function)(*arguments)) >= 0:
            return descriptor
        code = ctypes.get_errno()
    raise OSError(code, os.strerror(code))
