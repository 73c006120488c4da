"""What a forked child must let go of, and whether one may still be looking at shared memory."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> object: ...


_C = TypeVar("_C", bound=Closable)
_private: weakref.WeakSet[Closable] = weakref.WeakSet()
_thread = threading.local()
_count = 0


def private(resource: _C) -> _C:
    """Close ``resource`` in every forked child, so that its other end sees this process alone."""
    _private.add(resource)
    return resource


def count() -> int:
    """How often code outside this package has forked this process."""
    return _count


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Mark a fork whose child reads no shared memory but what this process keeps alive for it."""
    _thread.uncounted = True
    try:
        yield
    finally:
        _thread.uncounted = False


def _before() -> None:
    global _count
    if not getattr(_thread, "uncounted", False):
        _count += 1


def _in_child() -> None:
    _thread.uncounted = False
    for resource in list(_private):
        resource.close()
    _private.clear()


os.register_at_fork(before=_before, after_in_child=_in_child)
