"""What the loader and a worker say to each other, over that worker's own channel.

    loader                               worker
    Setup (status, lifeline, job)   -->
                                    <--  Ready | Broken
    Begin                           -->                        once an epoch
    Attach, Forget                  -->                        before and after a buffer's use
    Load(Several), Finish, Emit     -->
                                    <--  Reply                 exactly one for each task, in order
                                    <--  Need                  a replica wants dispatched items
    Deal                            -->
                                    <--  Notice                a warning for the caller, at any time
    End                             -->                        tasks before it may go unanswered
                                    <--  Ended

A task owns the ranges that it names until its Reply, the worker's Ended, or the worker's death.

``allowance`` is the most bytes that a task may produce beyond its rows; None is no limit. A worker that
goes over stops, and hands back every task that the loader sized before it heard (``revision``). It also
hands back every task while its status page says that they are recalled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.stats import Usage
from torchdata_ext._rng.seeding import Epoch
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer
from torchdata_ext._transport.payloads import BufferRange, Payload


class Setup(NamedTuple):
    slot: int


class Attach(NamedTuple):
    buffer: int


class Forget(NamedTuple):
    buffer: int


class Replay(NamedTuple):
    """What the results that a worker makes again must agree with."""

    digest: int | None = None  # of them all
    first: int | None = None  # for a head: the digest of its first item
    entries: Sequence[Any] = ()  # under mode="torch": the sampler's pickled entry for each


class Begin(NamedTuple):
    serial: int
    epoch: Epoch
    skip: int  # results of a stream to make and drop, when replaying
    replay: Replay = Replay()


class End(NamedTuple):
    release: bool


class Load(NamedTuple):
    """Load consecutive samples of a batch; with ``finish``, all of them, and make the batch."""

    batch: int
    size: int
    start: int
    items: list[Any]
    rows: RowBuffer | None
    room: BufferRange | None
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
    pieces: list[BatchSlice]
    rows: RowBuffer | None
    room: BufferRange | None
    allowance: int | None
    revision: int


class Emit(NamedTuple):
    """Send result ``number`` of a stream. A worker that is at another number hands the task back."""

    number: int
    room: BufferRange | None
    allowance: int | None
    entry: Any = None  # under mode="torch": the sampler's pickled entry to make it of


class Deal(NamedTuple):
    items: list[Any] | None  # None at the end


class Exhausted(NamedTuple):
    """A stream has no more results."""


class Indivisible(NamedTuple):
    """The samples cannot leave their worker unnoticed, so one worker must make each batch alone."""

    reason: str


class Skipped(NamedTuple):
    """A stream raised in the place of this result, and can go on."""

    failure: ExceptionWrapper


class Group(NamedTuple):
    """The boxed items of one batch, from a head."""

    items: list[Any]
    nbytes: int
    digest: int = 0  # of a head's items up to here
    first: int | None = None  # the digest of that head's first item


class Several(NamedTuple):
    """For each batch its pickled plain leaves; from the first that has more to say, a Reply instead."""

    results: list[Any]


class Reply(NamedTuple):
    result: (
        BatchSlice | Several | Payload | Group | Exhausted | Indivisible | Skipped | ExceptionWrapper | None
    )  # None: not done
    sample_bytes: int = 0  # held for each sample outside the rows, or the size of a result handed back
    halted: bool = False
    layout: bytes | None = None  # of a loose sample
    busy_s: float = 0.0
    idle_s: float = 0.0
    memory: int = 0
    usage: Usage | None = None  # now and then
    digest: int = 0  # of a stream's results up to here
    stateful: bool = False  # at a stream's end: as in ``Ended``, which a worker may not live to send


class Ready(NamedTuple):
    memory: int


class Need(NamedTuple):
    pass


class Notice(NamedTuple):
    """A warning. The caller gets one for each topic."""

    topic: str
    text: str


class Broken(NamedTuple):
    """Start-up, or the start of an epoch, failed."""

    failure: ExceptionWrapper


class Ended(NamedTuple):
    memory: int
    failure: ExceptionWrapper | None
    usage: Usage
    stateful: bool  # the user's objects now hold state that a new worker would lack


Task = Load | LoadSeveral | Finish | Emit
