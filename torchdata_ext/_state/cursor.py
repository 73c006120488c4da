"""The one way to resume a run or to replace a worker.

A *cursor* gives results one after another, by ``next``. Where it stands is saved as a snapshot if that can
be had, and as a count with a digest in any case. ``seek`` brings a new one to such a ``Place``: it starts
from the snapshot, makes the later results again, and must come to the same digest.

There are three: a lane, a sampler's entries, and the batches that the caller has got.
"""

import abc
from collections.abc import Callable
from typing import Any

from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Place

END: Any = object()  # in the place of a result, once there are no more

Warn = Callable[[str, str], None]  # gets a topic and a text, and warns once for each topic
OnReplay = Callable[[int], None]  # hears the number of each result before it is made again

_WAYS_OUT = (
    "To go on exactly, give it a state_dict() and load_state_dict() that hold all that it keeps, or make it "
    "depend only on a seed and on the epoch. To go on although items may be lost or repeated, pass "
    "exact_resume=False."
)


_HOOKS_WERE_CALLED = (
    " The run that saved the state called set_epoch() on your objects without being asked. If it relied on "
    "that, pass hooks=True."
)


def replay_differs(what: str, epoch: Epoch | None = None) -> str:
    from_old_release = epoch is not None and epoch.digests == "sampled"
    return f"{what} gave other items when it was replayed. {_WAYS_OUT}{_HOOKS_WERE_CALLED * from_old_release}"


class CannotResume(ValueError):
    """Going on from a checkpoint would lose or repeat items."""


def refuse_inexact(problem: str, exact_resume: bool, warn_once: Warn) -> None:
    """``problem`` names its cause and its ways out."""
    if exact_resume:
        raise CannotResume(problem)
    cause = problem.partition(". ")[0]
    warn_once(
        "replay",
        f"{cause}. Because of exact_resume=False loading goes on, and items may be lost or repeated.",
    )


class Cursor(abc.ABC):
    """The base of each kind, with the replay that they share."""

    noun: str  # for errors

    def __init__(self, exact_resume: bool, warn: Warn) -> None:
        self._exact_resume, self._warn = exact_resume, warn

    @property
    @abc.abstractmethod
    def digest(self) -> int | None:
        """Of this epoch's results so far."""

    @abc.abstractmethod
    def _make_again(self, place: Place, number: int) -> bool:
        """Make this result and drop it. Return False if there are no more."""

    def _replay(self, place: Place, on_replay: OnReplay = lambda _: None) -> bool:
        """Go from the place's snapshot to the place, and say whether the results were the same."""
        for number in place.replayed:
            on_replay(number)
            if not self._make_again(place, number):
                return place.digest is None
            if number == 0 and self._exact_resume and place.first not in (None, self.digest):
                return False
        return place.digest in (None, self.digest) or not place.replayed

    def _refuse(self, epoch: Epoch | None = None) -> None:
        """For a replay that has differed. Under ``exact_resume=False`` this only warns."""
        refuse_inexact(replay_differs(self.noun, epoch), self._exact_resume, self._warn)
