"""A finding with what it costs the user, by which findings are sorted."""

import enum
from typing import NamedTuple

from torchdata_ext._report.notebook import printable
from torchdata_ext.monitor._findings import Finding


class Harm(enum.IntEnum):
    """From the least to the worst."""

    SOME_MEMORY = enum.auto()
    TIME = enum.auto()
    MUCH_MEMORY = enum.auto()  # it keeps growing, or is a large part of the job's
    LOST_WORK = enum.auto()
    WRONG_DATA = enum.auto()
    NO_PROGRESS = enum.auto()


class Answer(NamedTuple):
    harm: Harm
    amount: float  # bytes, a count or a share of an epoch, as the harm has it
    finding: Finding


def answer(
    cause: str, cost: tuple[Harm, float], summary: str, evidence: str, change: str, *code: str
) -> Answer:
    """``code`` has lines to paste. Names and source lines are the user's text, and stay text."""
    change = "\n    ".join(map(printable, (change, *code)))
    return Answer(*cost, Finding(cause, printable(summary), printable(evidence), change))
