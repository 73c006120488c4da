"""Closes resources in forked children, and counts forks, since a child may still read shared memory."""

import os
import weakref
from typing import Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> object: ...


_C = TypeVar("_C", bound=Closable)
_private: weakref.WeakSet[Closable] = weakref.WeakSet()
_count = 0


def private(resource: _C) -> _C:
    """Close ``resource`` in every forked child, so that its other end sees this process alone."""
    _private.add(resource)
    return resource


def count() -> int:
    """How often this process has forked."""
    return _count


def _before_fork() -> None:
    global _count
    _count += 1


def _after_fork_in_child() -> None:
    for resource in list(_private):
        resource.close()
    _private.clear()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
