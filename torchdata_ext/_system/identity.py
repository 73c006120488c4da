"""Tells this process, or this run, from every other, also from those of other machines."""

import os
from typing import Any

from torchdata_ext._system import segments

_DRAWN = os.urandom(8).hex()  # a forked child inherits it, but has another pid


def of_this_process() -> str:
    return f"{_DRAWN}-{os.getpid()}"


class RunMark:
    """A random number that a run's processes share. An ordinary pickle may outlive the run, so draws anew."""

    def __init__(self, number: int | None = None) -> None:
        self.number = int.from_bytes(os.urandom(8), "little") if number is None else number

    def __reduce__(self) -> Any:
        return keep_mark(self) if segments.can_send() else (RunMark, ())


def keep_mark(obj: Any) -> Any:
    """A reducer for a pickle that goes to another process of this run."""
    return (RunMark, (obj.number,)) if type(obj) is RunMark else NotImplemented
