"""Gives a forked process a position of its own in each file that was open for reading before the fork.

A child shares its parent's open file descriptions, and so their offsets. Workers that seek in one archive or
video would read each other's bytes.
"""

import contextlib
import fcntl
import os
import stat

Offsets = dict[int, int]  # by descriptor

_DESCRIPTORS = "/proc/self/fd"

shared: Offsets = {}  # in a child that has left them shared, where the files stood at the fork


def offsets() -> Offsets:
    """Where the files stand now. One that can be written is left out, since writers rely on one offset."""
    found = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with contextlib.suppress(OSError):  # it has been closed since, or cannot seek
            only_reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if descriptor > 2 and only_reads and stat.S_ISREG(os.fstat(descriptor).st_mode):
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def reopen(at_fork: Offsets) -> None:
    """In the child, open each file anew in its descriptor's place."""
    for descriptor in at_fork.keys() & offsets().keys():
        with contextlib.suppress(OSError):  # its permissions have changed, so it stays shared
            own = os.open(
                f"{_DESCRIPTORS}/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW
            )
            try:
                os.lseek(own, at_fork[descriptor], os.SEEK_SET)
                os.dup2(own, descriptor, os.get_inheritable(descriptor))
            finally:
                os.close(own)
