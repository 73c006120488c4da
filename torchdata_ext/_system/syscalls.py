"""System calls that ``os`` makes in another way, or only if Python was built on a recent system."""

import ctypes
import errno
import os
import sys

_MFD_CLOEXEC = 1
_LINE_BYTES = 128
_SYS_PIDFD_OPEN = 434  # on x86, Arm, POWER and RISC-V alike; glibc has a function only from 2.36

_libc = ctypes.CDLL(None, use_errno=True)
_libc_with_gil = ctypes.PyDLL(None)


def memfd_create(name: str) -> int:
    return _call("memfd_create", name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return _call("syscall", *map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0)))


def read_line(path: str) -> bytes:
    """A short file of ``/proc``, or nothing. It keeps the GIL, which a busy thread would keep for 5 ms."""
    if (descriptor := _libc_with_gil.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return b""
    line = ctypes.create_string_buffer(_LINE_BYTES)
    _libc_with_gil.read(descriptor, line, ctypes.c_size_t(_LINE_BYTES - 1))
    _libc_with_gil.close(descriptor)
    return line.value


def _call(function: str, *arguments: object) -> int:
    """Return the descriptor, or raise OSError."""
    code = errno.ENOSYS
    if sys.platform == "linux" and hasattr(_libc, function):
        if (descriptor := getattr(_libc, function)(*arguments)) >= 0:
            return descriptor
        code = ctypes.get_errno()
    raise OSError(code, os.strerror(code))
