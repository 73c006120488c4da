"""All that a loader may ask of a pipe of ours, beyond its items.

The names are private because the classes that have them are public.
"""

from typing import Any, ClassVar

from torchdata_ext._state.sources import Keeper, SavableItems


class PipeTraits:
    """The base of all our pipes. Its own answers are those for any other object."""

    _is_cheap: ClassVar[bool] = False  # it only orders what it holds: it runs no user code and never waits
    _passes_on: ClassVar[bool] = False  # it gives its source's items, in their order
    _prefetches: ClassVar[bool] = False  # it only reads ahead, which a loader does in its place
    _makes_samples: ClassVar[bool] = True  # if it is a map, ``on_error`` and ``concurrency`` apply to it
    _is_savable: ClassVar[bool] = False  # it has an ``_open``
    _count: Any = None  # a probe's ``Count``

    def _describe(self) -> str | None:
        """What a user would call the pipe, if not by its class."""
        return None

    def _looked_up(self) -> Any:
        """The user's map-style dataset that it indexes, if any."""
        return None

    def _iterated(self) -> Any:
        """The user's object that it reads from start to end, if any."""
        return None

    def _open(self, saved: Any, keeper: Keeper) -> SavableItems:
        """Begin a pass, at the place that an earlier one has saved if there is one."""
        raise NotImplementedError

    def _share(self, copies: int | None) -> None:
        """Hear how many workers each run a copy of the pipe. None says that no loader runs it."""

    def _takes_turns_with(self, shared: list[Any]) -> None:
        """Hear which generators are swapped between the shards of this process."""


_DEFAULTS = PipeTraits()


def traits(pipe: object) -> PipeTraits:
    return pipe if isinstance(pipe, PipeTraits) else _DEFAULTS
