"""A lock among the workers of one loader, which the kernel takes back from a worker that dies."""

import contextlib
import fcntl
import io
from collections.abc import Iterator

_file: io.FileIO | None = None


def join(file: io.FileIO) -> None:
    """Share the lock with the other processes that have this file."""
    global _file
    _file = file


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Outside a worker this does nothing."""
    if _file is None:
        yield
        return
    fcntl.lockf(_file, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(_file, fcntl.LOCK_UN)
