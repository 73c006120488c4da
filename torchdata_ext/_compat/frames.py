"""The one place that looks at the call stack, for libraries that pass no argument to say who is calling."""

import sys
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[tuple[str, str, FrameType]]:
    """The module, function and frame of each caller of the function that iterates this, innermost first."""
    # Not that function's own frame: a variable that held it would keep every caller's objects in a cycle.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame
        frame = frame.f_back
