"""The samples that ``on_error`` has let fail, noted in the process and thread that loads them."""

from __future__ import annotations

import reprlib
import threading
import traceback
from typing import Any, NamedTuple

from torchdata_ext._objects.object_scan import NotUserData

LISTED = 10  # failures of an epoch that its row lists
_LONGEST_MESSAGE = 500

_thread = threading.local()

FAILED: Any = object()  # in the place of a sample that is skipped


class SampleFailure(NamedTuple):
    """A sample that ``on_error`` has skipped or replaced, as an epoch's row lists it."""

    item: str  # its index, or a short form of what the map was given
    stage: str
    error: str  # the exception's class and message


class Failures(NamedTuple):
    """The failures of a task, a batch or an epoch. They travel with their batch, and count when it does."""

    total: int = 0
    first: tuple[SampleFailure, ...] = ()
    last: str = ""  # with its traceback

    def plus(self, later: Failures | None) -> Failures:
        if later is None:
            return self
        return Failures(self.total + later.total, (self.first + later.first)[:LISTED], later.last)


def joined(*parts: Failures | None) -> Failures | None:
    found = None
    for part in parts:
        found = part if found is None else found.plus(part)
    return found


def describe_item(item: Any) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 200
    return short.repr(item)


def failure_of(item: str, stage: str, error: BaseException) -> Failures:
    """As text, so that it holds no frames. ``item`` is what ``describe_item`` has given."""
    summary = traceback.format_exception_only(error)
    message = next((line for line in summary if not line.startswith(" ")), summary[-1]).strip()
    failure = SampleFailure(item, stage, message[:_LONGEST_MESSAGE])
    report = "".join(traceback.format_exception(error)).rstrip()
    return Failures(1, (failure,), f"Raised in {stage}, on item {failure.item}:\n{report}")


class LimitReached(BaseException):
    """Unwinds a stream in which more than ``max_errors`` samples have failed for one batch.

    Its argument has those that have not reached their log.
    """


class FailureLog(NotUserData):
    """The failures since the last batch."""

    def __init__(self, most: int | None = None) -> None:
        self._most = most
        self._found: Failures | None = None

    def add(self, failures: Failures) -> None:
        if (held := getattr(_thread, "held", None)) is not None:
            held.append((self, failures))
            if self._most is not None and len(held) > self._most:
                raise LimitReached(joined(*(one for _, one in held)))
            return
        self._found = found = failures if self._found is None else self._found.plus(failures)
        if self._most is not None and found.total > self._most:
            raise LimitReached

    def take(self) -> Failures | None:
        found, self._found = self._found, None
        return found


HeldFailures = list[tuple[FailureLog, Failures]]


def hold_in_this_thread() -> HeldFailures:
    """From now on this thread's failures go into the list, for whoever uses its items to ``release``."""
    _thread.held = []
    return _thread.held


def taken(held: HeldFailures) -> HeldFailures:
    found, held[:] = held.copy(), []
    return found


def release(held: HeldFailures) -> None:
    for log, failures in held:
        log.add(failures)
