"""The one place that looks at stacks: for the report, and for libraries that do not say who is calling."""

import gc
import inspect
import sys
import traceback
from collections.abc import Iterator
from itertools import accumulate, chain, compress, repeat, takewhile
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any

RawFrame = tuple[CodeType, int | None, dict[str, Any]]  # with its line and its globals

_CALL, _RAW = methodcaller("__call__"), attrgetter("f_code", "f_lineno", "f_globals")
_OWN_REFERENCES = 3  # the frame's, a variable's and an argument's


def callers() -> Iterator[tuple[str, str, FrameType]]:
    """The module, function and frame of each caller of the function that iterates this, innermost first."""
    # Not that function's own frame: a variable that held it would keep every caller's objects in a cycle.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame
        frame = frame.f_back


def stack_of(thread: int) -> list[RawFrame]:
    """Another thread's stack at one moment, innermost first. It is empty without the GIL or the thread.

    The thread cannot move meanwhile, and none of its frames is held when it does.
    """
    return _at_once(map(_RAW, _from_the_top(thread)))


def running(thread: int) -> list[FrameType]:
    """The frames of a thread that is not moving, innermost first."""
    return _at_once(_from_the_top(thread))


def _at_once(found: Iterator[Any]) -> list[Any]:
    """One call of ``list`` runs all the steps in C, so no other thread runs or switches the collector.

    Before Python 3.12 a collection could start in there, and deadlock or crash.
    """
    was_on: list[bool] = []
    pause = chain(map(was_on.append, map(_CALL, [gc.isenabled])), map(_CALL, [gc.disable]))
    return list(filter(None, chain(pause, found, map(_CALL, compress([gc.enable], was_on)))))


def _from_the_top(thread: int) -> Iterator[Any]:
    """This does nothing until it is iterated, and then runs no Python code."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():  # reading a running frame could then crash
        return iter(())
    top = map(methodcaller("get", thread), map(_CALL, [sys._current_frames]))
    return takewhile(bool, accumulate(chain(top, repeat("f_back")), getattr))


def raised_in(error: BaseException) -> list[tuple[FrameType, int]]:
    """The frames that an error has passed so far, with their lines, innermost first."""
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def variables(frame: FrameType) -> dict[str, Any]:
    """A function's variables, without the copy by which a look would keep them alive up to Python 3.12."""
    found, code = frame.f_locals, frame.f_code
    copy = dict(found)
    is_copy = type(found) is dict and code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(found) <= _OWN_REFERENCES:  # or the function holds its ``locals()``
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            found.pop(name, None)
    return copy
