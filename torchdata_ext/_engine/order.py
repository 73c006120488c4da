"""An epoch's *order*: its entries, each with the items of one batch, from a sampler or a graph's head.

A scheduler reads it, or without workers the consumer's thread. Both do so through ``take`` alone.
"""

import abc
import math
from collections import deque
from collections.abc import Callable

from torchdata_ext._engine import messages as m
from torchdata_ext._samples.meter import Meter, Reading
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger, Receipt

Taken = m.Entry | m.Exhausted | Exception  # an exception takes an entry's place


class Order(abc.ABC):
    """The base of each kind. It numbers the entries."""

    number = turn = -1  # of the latest entry. The turn decides which lane gets it
    length: int | None = None  # entries in the epoch, if that is known without running the user's code
    _most = math.inf  # entries to give

    def begin(self, epoch: Epoch, ledger: Ledger) -> None:
        """Start an epoch, after the entries that the ledger says an earlier run has delivered."""
        self.number = self.turn = ledger.skipped - 1
        self._most = math.inf

    def take(self) -> Taken | None:
        """The next entry, or None if it is not there yet."""
        if self.number + 1 >= self._most:
            return m.Exhausted()
        while type(entry := self._read()) is m.Gap:
            self.number += 1
            self.turn += entry.takes_turn
        if entry is not None:
            self.number += 1
            self.turn += 1
        return entry  # type: ignore[return-value]

    @abc.abstractmethod
    def _read(self) -> Taken | m.Gap | None: ...

    def request(self, ahead: int, starving: bool) -> None:  # noqa: B027
        """Have up to ``ahead`` entries made in advance, and one in any case if nothing else can move."""

    def end_after(self, count: int) -> None:
        """The consumer has left, and the workers are to load this many of the epoch's entries."""
        self._most = count

    def receipt_of(self, entry: m.Entry) -> Receipt:
        """For the latest entry, once its items have been read."""
        return entry.receipt

    def reading(self) -> Reading:
        """Where its pipes have spent this epoch's time in this process."""
        return Meter().read()

    def end(self, release: bool) -> None:  # noqa: B027
        """End the epoch."""


class QueuedOrder(Order):
    """One epoch of a sampler. The consumer's thread reads that, and appends its entries here."""

    def __init__(self) -> None:
        self.entries: deque[Taken | m.Gap] = deque()
        self.wake: Callable[[], None] = lambda: None  # whoever takes them
        self._end: m.Exhausted | None = None

    def put(self, entry: Taken | m.Gap) -> None:
        self.entries.append(entry)
        self.wake()

    def end_after(self, count: int) -> None:
        """The consumer has read just so far ahead."""
        self._end = m.Exhausted()

    def _read(self) -> Taken | m.Gap | None:
        return self.entries.popleft() if self.entries else self._end
