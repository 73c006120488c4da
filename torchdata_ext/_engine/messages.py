"""What the loader and a worker say to each other, over that worker's own channel.

    loader                               worker
    Setup (status, lifeline, job)   -->
                                    <--  Ready | Broken
    Begin                           -->                        once an epoch
    Attach, Forget                  -->                        before and after a buffer's use
    Load(Several) | Finish | Emit   -->
                                    <--  Reply                 exactly one for each task, in order
                                    <--  Need                  a replica wants dispatched items
    Deal                            -->
    End                             -->                        tasks before it may go unanswered
                                    <--  Ended

A task owns the ranges that it names until its Reply, the worker's Ended, or the worker's death.

``allowance`` is the most bytes that a task may produce beyond its rows; None is no limit. A worker that
goes over stops, and hands back every task that the loader sized before it heard (``revision``). It also
hands back every task while its status page says that they are recalled.
"""

from __future__ import annotations

import zlib
from typing import Any, NamedTuple

from torchdata_ext._engine.errors import Failure
from torchdata_ext._engine.stats import Usage
from torchdata_ext._plan.seeding import Epoch
from torchdata_ext._transport.delivery import Piece, RowBuffer
from torchdata_ext._transport.parcels import Parcel, Room


class Setup(NamedTuple):
    slot: int


class Attach(NamedTuple):
    buffer: int


class Forget(NamedTuple):
    buffer: int


class Begin(NamedTuple):
    serial: int
    epoch: Epoch
    skip: int  # results of a stream to make and drop, when replaying
    first: int | None = None  # for a head that replays: the fingerprint of its first group


class End(NamedTuple):
    release: bool


class Load(NamedTuple):
    """Load consecutive samples of a batch; with ``finish``, all of them, and make the batch."""

    batch: int
    size: int
    start: int
    items: list[Any]
    rows: RowBuffer | None
    room: Room | None
    finish: bool
    allowance: int | None
    revision: int
    whole: bool  # its samples cannot be sent, so it ends its batch even past the allowance


class LoadSeveral(NamedTuple):
    """Load consecutive batches of one size, each into the rows of its own buffer."""

    batch: int  # the first
    items: list[Any]
    layout: bytes
    buffers: list[int]
    allowance: int | None  # for each
    revision: int


class Finish(NamedTuple):
    """Make a batch of its pieces."""

    batch: int
    pieces: list[Piece]
    rows: RowBuffer | None
    room: Room | None
    allowance: int | None
    revision: int


class Emit(NamedTuple):
    """Send result ``number`` of a stream. A worker that is at another number hands the task back."""

    number: int
    room: Room | None
    allowance: int | None


class Deal(NamedTuple):
    items: list[Any] | None  # None at the end


class Exhausted(NamedTuple):
    """A stream has no more results."""


class Indivisible(NamedTuple):
    """The samples do not pickle, so one worker must make each batch alone."""


class Group(NamedTuple):
    """The boxed items of one batch, from a head."""

    items: list[Any]
    nbytes: int

    def fingerprint(self) -> int:
        return zlib.crc32(repr(self.items).encode())


class Several(NamedTuple):
    """For each batch its pickled plain leaves; from the first that has more to say, a Reply instead."""

    results: list[Any]


class Reply(NamedTuple):
    result: Piece | Several | Parcel | Group | Exhausted | Indivisible | Failure | None  # None: not done
    sample_bytes: int = 0  # held for each sample outside the rows, or the size of a result handed back
    halted: bool = False
    layout: bytes | None = None  # of a loose sample
    busy_s: float = 0.0
    idle_s: float = 0.0
    memory: int = 0
    usage: Usage | None = None  # now and then


class Ready(NamedTuple):
    memory: int


class Need(NamedTuple):
    pass


class Broken(NamedTuple):
    """Start-up, or the start of an epoch, failed."""

    failure: Failure


class Ended(NamedTuple):
    memory: int
    failure: Failure | None
    usage: Usage


Task = Load | LoadSeveral | Finish | Emit
