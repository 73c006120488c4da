"""What an epoch leaves for the report beside its sums: single waits, digests, deaths and stuck items."""

import dataclasses
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from torchdata_ext._report.code_lines import Line
from torchdata_ext._report.growth_looks import GrowthLooks

_RECENT_WAITS = 256
COMPARED_ITEMS = 12  # two shuffles hardly ever begin with so many alike


class Death(NamedTuple):
    how: str  # such as "was killed by SIGABRT"
    when: str
    stack: tuple[Line, ...]
    memory: int  # bytes, at its last reply
    is_fatal: bool  # to the epoch


class Stuck(NamedTuple):
    """An item that the step has been waiting for."""

    who: str
    doing: str
    seconds: float
    stack: tuple[Line, ...]
    batches: int  # that had been handed over


class Level(NamedTuple):
    """The training process's memory after a batch."""

    batches: int
    own: int  # bytes of its heap
    lent: int  # bytes of the batches that it still holds

    @property
    def total(self) -> int:
        return self.own + self.lent


@dataclasses.dataclass
class Clues:
    """Part of an epoch's ``Counters``. Each field has one writer, and any thread may read it."""

    ordinal: int = 0  # how many epochs its loader has run before
    waits: deque[float] = dataclasses.field(default_factory=lambda: deque(maxlen=_RECENT_WAITS))
    paused_s: float = 0.0  # in steps far longer than the rest, as for validation
    open_wait_s: float = 0.0  # the last wait, if no batch has ended it
    deaths: tuple[Death, ...] = ()
    stuck: Stuck | None = None  # the longest
    stuck_now: Callable[[], Stuck | None] | None = None  # without workers, this reads the thread that waits
    is_resumed: bool = False
    stated_length: int | None = None  # what ``len(loader)`` has told the program
    first_items: list[int] = dataclasses.field(default_factory=list)  # digests of the sampler's first keys
    first_batches: tuple[int, ...] = ()  # digests
    levels: tuple[Level, ...] = ()
    looks: GrowthLooks | None = None  # at the training process, which go on from epoch to epoch
    note_at: int = 1  # the count of batches at which more of these are taken
    read_at: float = 0.0  # when a level was last read

    @property
    def is_looked_at(self) -> bool:
        """Looks that the next epoch would only repeat are made in the first, second, fourth and so on."""
        return not self.ordinal & (self.ordinal + 1)

    def note_loss(self) -> None:
        """The latest worker that has died cannot be replaced after all."""
        self.deaths = (*self.deaths[:-1], *(last._replace(is_fatal=True) for last in self.deaths[-1:]))

    def note_stuck(self, stuck: Stuck | None) -> None:
        old = self.stuck
        if stuck and (old is None or stuck.seconds > old.seconds or stuck.batches > old.batches):
            self.stuck = stuck
