"""What the loader and a worker say to each other, over that worker's own channel.

    loader                                   worker
    Setup (status, lifeline, lock, job) -->
                                        <--  Ready | StartFailed
    Begin                               -->                     once an epoch
    Attach, Forget                      -->                     before and after a buffer's use
    Load, LoadSeveral, Finish           -->                     the tasks of a pooled plan
    Emit                                -->                     that of a lane, or of a head
                                        <--  Reply              exactly one for each task, in order
                                        <--  NeedItems          a replica wants dispatched items
    DispatchedItems                     -->
                                        <--  Diverged           a replay differs, so the worker is of no use
                                        <--  Caution            at any time
    End                                 -->                     tasks before it may go unanswered
                                        <--  Ended

A task owns the buffer ranges that it names until its Reply, the worker's Ended, or the worker's death. It
carries the ``serial`` of its epoch's Begin, and a worker drops the tasks of any epoch but its running one.

``allowance`` is the most bytes that a task may produce beyond its rows; None is no limit. A worker that goes
over it is *halted*: it declines every task that the loader sized before it heard of that, which it tells by
``revision``. It also declines every task while its status page says that they are recalled.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._report.stats import Usage
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import Failures
from torchdata_ext._state.ledger import NO_RECEIPT, Place, Receipt
from torchdata_ext._system.resources import Memory
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer
from torchdata_ext._transport.items import Sealed
from torchdata_ext._transport.payloads import BufferRange, Payload

# ---- from the loader


class Setup(NamedTuple):
    """The loader's first message, which tells a process who it is."""

    slot: int
    workers: int
    name: str
    reports_costs: bool = False  # each Reply has a ``TaskCost``


class Attach(NamedTuple):
    """Tells a worker to map the buffer whose file comes with the message."""

    buffer: int


class Forget(NamedTuple):
    """Tells a worker to unmap a buffer."""

    buffer: int


Places = dict[int, Place]  # where a process begins, by lane


class Begin(NamedTuple):
    """Brings a worker into an epoch."""

    serial: int
    epoch: Epoch
    start: Places
    looks: bool = False  # at the user's objects, for the report


class End(NamedTuple):
    """Ends a worker's epoch."""

    release: bool
    exits: bool = False  # it is not needed any more, and exits after its Ended


class DispatchedItems(NamedTuple):
    """The answer to NeedItems, which is empty once the head has no more."""

    items: list[Any]


class Load(NamedTuple):
    """A task: load consecutive samples of a batch. With ``finish``, that is all of them, and the batch."""

    serial: int
    batch: int
    size: int
    start: int
    items: list[Any]
    rows: RowBuffer | None
    space: BufferRange | None
    finish: bool
    allowance: int | None
    revision: int
    whole: bool  # its samples cannot be sent, so it ends its batch even past the allowance
    others: Sequence[Any] = ()  # all of its batch's items, if one of them may have to replace another


class LoadSeveral(NamedTuple):
    """A task: load consecutive batches of one size, each into the rows of its own buffer."""

    serial: int
    batch: int  # the first
    items: list[Any]
    layout: bytes
    buffers: list[int]
    allowance: int | None  # for each
    revision: int


class Finish(NamedTuple):
    """A task: make a batch of its slices."""

    serial: int
    batch: int
    slices: list[BatchSlice]
    rows: RowBuffer | None
    space: BufferRange | None
    allowance: int | None
    revision: int


class Emit(NamedTuple):
    """A task: send result ``number`` of a lane. A worker that is at another result declines it."""

    serial: int
    number: int
    space: BufferRange | None
    allowance: int | None
    shard: int = 0
    entry: Sealed | None = None  # if a head feeds the lane
    is_trial: bool = False  # decline it after the first samples, which are kept, and say how long they took
    trims: bool = False  # give the freed heap back after the reply


Task = Load | LoadSeveral | Finish | Emit

# ---- the results of tasks


class Loaded(NamedTuple):
    """The result of a Load: a slice or, if the task has finished it, the whole batch."""

    content: BatchSlice | Payload | None  # None for a whole batch whose samples have all failed
    sample_bytes: int  # what each sample holds outside the rows
    halted: bool
    layout: bytes | None  # of the first sample that is not in the rows, if it could be
    failures: Failures | None = None


class LoadedSeveral(NamedTuple):
    """The result of a LoadSeveral: the plain leaves of its ordinary batches, then a result for each other."""

    leaves: list[bytes]
    sample_bytes: int
    others: list[Result]


class Finished(NamedTuple):
    """The result of a Finish: the batch, or one slice of all its samples if they only had to go into rows."""

    content: BatchSlice | Payload
    halted: bool = False


class Indivisible(NamedTuple):
    """The result of a Load whose samples cannot leave their worker."""

    reason: str


class Emitted(NamedTuple):
    """The result of an Emit: a batch."""

    payload: Payload
    receipt: Receipt


class EmittedRows(NamedTuple):
    """The result of an Emit: a batch in rows, which lie in the buffer that the slice's payload names."""

    content: BatchSlice
    layout: bytes
    nbytes: int
    receipt: Receipt


class Skipped(NamedTuple):
    """The result of an Emit whose lane has no batch in this place, and can go on."""

    error: ExceptionWrapper | None  # None if ``on_error`` has left out all its samples
    receipt: Receipt


class Entry(NamedTuple):
    """The boxed items of one batch, from a head of any kind."""

    items: list[Any]
    nbytes: int
    receipt: Receipt = NO_RECEIPT


class Gap(NamedTuple):
    """In the place of a ``Entry``: the batch of this number needs no worker."""

    takes_turn: bool = True  # the lane whose batch it would be is passed over


class Exhausted(NamedTuple):
    """Says that a stream, a head or an epoch has no more."""

    receipt: Receipt | None = None  # if the end itself must be counted


class Declined(NamedTuple):
    """The result of a task that the worker has not done, so that it must be sent again."""

    nbytes: int = 0  # the size of the result that is waiting, if there is one
    load_s: float = 0.0  # after a trial, the time that the whole batch would take at that rate


PooledResult = Loaded | LoadedSeveral | Finished | Indivisible
StreamResult = Emitted | EmittedRows | Skipped | Entry | Exhausted
Result = PooledResult | StreamResult | Declined | ExceptionWrapper

# ---- from a worker


class Ready(NamedTuple):
    """Says that a worker has started up."""

    memory: int


class StartFailed(NamedTuple):
    """Says that a worker could not start up, or could not begin an epoch."""

    error: ExceptionWrapper


class TaskCost(NamedTuple):
    """What a worker's loading took since its last reply, by which ``num_workers="auto"`` chooses."""

    busy_s: float
    cpu_s: float  # this and the next are 0 for a task that was not measured
    blocked_s: float  # neither on a CPU nor in line for one
    memory: tuple[Memory, int] | None  # now and then: what the machine has, and this worker's own bytes


class Reply(NamedTuple):
    """A task's result, with the worker's report on itself."""

    result: Result
    busy_s: float = 0.0
    idle_s: float = 0.0
    memory: int = 0
    usage: Usage | None = None  # twice a second at most
    cost: TaskCost | None = None
    at: float = 0.0  # by ``perf_counter``: when the task was done


class Diverged(NamedTuple):
    """Says that a lane has made other results than those that it was to make again."""

    problem: str


class NeedItems(NamedTuple):
    """Asks for a replica's next dispatched items."""


class Caution(NamedTuple):
    """A warning for the caller, who gets one for each topic."""

    topic: str
    text: str


class Ended(NamedTuple):
    """Says that a worker has left its epoch, and writes to no buffer any more."""

    memory: int
    error: ExceptionWrapper | None
    usage: Usage
