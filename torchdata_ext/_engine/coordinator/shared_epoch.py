"""One epoch, as the consumer's thread and the scheduler's thread share it.

They share no lock, so an interrupt at any line of the consumer leaves the scheduler sound. Each write is
one atomic step, after which the consumer wakes the scheduler.
"""

import contextlib
import dataclasses
import enum
import queue
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine.plan_interface import EpochStart
from torchdata_ext._engine.scheduling.interfaces import Outcome
from torchdata_ext._state.ledger import Delivered, Receipt


class Latch:
    """A flag that one thread sets for others. It has no lock that an interrupt could leave held."""

    def __init__(self) -> None:
        self.is_set = False
        self._token: queue.SimpleQueue[None] = queue.SimpleQueue()

    def set(self) -> None:
        self.is_set = True
        self._token.put(None)

    def wait(self, seconds: float | None = None) -> bool:
        try:
            if not self.is_set:
                self._token.get(timeout=seconds)
        except queue.Empty:
            pass
        finally:
            if self.is_set:  # for any other thread that waits
                self._token.put(None)
        return self.is_set


class Errand:
    """A call that the scheduler's thread, which owns it, wants the consumer's thread to make."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._calls, self.done = [call], Latch()
        self.raised: Raised | None = None

    def take(self) -> Callable[[], None] | None:
        """The call, for the one thread that asks first."""
        with contextlib.suppress(IndexError):
            return self._calls.pop()
        return None

    def run(self) -> None:
        if (call := self.take()) is None:
            return
        try:
            call()
        except Exception as error:
            self.raised = Raised(error)
        finally:
            self.done.set()


class Signal(enum.Enum):
    """What the consumer may find among its batches."""

    STOPPED = enum.auto()  # nothing more will come


class PinnedBatch(NamedTuple):
    """What the pinning thread makes of a ``Delivery`` for the consumer."""

    batch: Any
    nbytes: int
    number: int
    receipt: Receipt
    blocks: list[Any]  # of pinned memory


ReadyQueue: TypeAlias = "queue.SimpleQueue[Outcome | PinnedBatch | Signal | Errand]"


@dataclasses.dataclass
class SharedEpoch:
    """The consumer's request for an epoch, and the scheduler's answers."""

    start: EpochStart
    budget_bytes: int
    growth_limit_bytes: int | None

    # From the consumer. The scheduler sets the last two only to drain an epoch that has been left.
    taken: deque[float] = dataclasses.field(default_factory=deque)  # how long it waited for each batch
    is_guess: bool = False  # it was started early, and the caller has not asked for it yet
    is_followed: bool = False  # such a guess comes next, while the consumer still takes batches from this one
    has_raised: bool = False  # it has got the error that ends the epoch
    is_aborted: bool = False  # by an error or an interrupt, so that no sample is worth waiting for
    is_last: bool = False  # the loader is closed right after it
    waiting_since: float | None = None
    stopped: bool = False

    # From the scheduler. ``starting`` gets None once the workers are there, and any errands before that.
    ready: ReadyQueue = dataclasses.field(default_factory=queue.SimpleQueue)
    starting: queue.SimpleQueue[Errand | None] = dataclasses.field(default_factory=queue.SimpleQueue)
    carried: Delivered | None = None  # what lanes that have stayed begin this epoch with
    is_loaded: bool = False  # its last batch has been published
    released: Latch = dataclasses.field(default_factory=Latch)
    release_error: Exception | None = None
    has_failed: bool = False  # an error has been published

    def publish(self, outcome: Outcome) -> None:
        self.has_failed = self.has_failed or isinstance(outcome, (Exception, Raised))
        self.ready.put(outcome)


def abandon(ready: ReadyQueue) -> None:
    """Drop what nobody will take, and wake whoever waits."""
    try:
        while True:
            ready.get_nowait()
    except queue.Empty:
        ready.put(Signal.STOPPED)
