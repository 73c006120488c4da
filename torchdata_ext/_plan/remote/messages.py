"""What a loader and the processes of an executor tell each other.

Each call is ``serve(task, *parcels)`` for one whole batch, and may land in any process. Its arguments are
bytes, so that no executor looks into them. The parcels are the pickles of the ``Epoch`` and of the job, in
this order. A large one is left out until a process answers that it ``Lacks`` it.

Whatever goes wrong in a call comes back in its ``Response``. So a future that fails means a lost process.
"""

from typing import Any, NamedTuple

from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._report.stats import Usage
from torchdata_ext._state.failures import Failures

EPOCH, EPOCH_AND_JOB = 1, 2  # how many parcels a call has


class Header(NamedTuple):
    """What all the calls of one epoch have in common."""

    origin: str  # the training process
    # A process makes one copy of the job for each session, which stands for a set of local workers.
    session: int
    open_sessions: frozenset[int]  # all of the origin's, so that the copies for the others can go
    serial: int  # of the epoch. It is above those of all earlier epochs and sessions
    digest: bytes  # of the job's pickle
    base_seed: int  # the one part of a DataLoader's job that differs between sessions
    between_epochs: str


class Task(NamedTuple):
    header: Header
    number: int  # of the batch
    items: list[Any]  # boxed
    allowance: int | None  # the most bytes that may come back
    attempt: bytes  # unique, since Dask gives equal calls one result


class Made(NamedTuple):
    batch: bytes | ExceptionWrapper | None  # None if ``on_error`` has skipped all its samples
    failures: Failures | None
    usage: Usage


class Lacks(NamedTuple):
    parcels: int  # that the call must have


class TooLarge(NamedTuple):
    """The batch was dropped, and is to be loaded again when the budget has room for it."""

    nbytes: int


class CannotStart(NamedTuple):
    error: ExceptionWrapper


class InCaller(NamedTuple):
    """The executor has run the call in the training process. Nothing was loaded."""


Result = Made | Lacks | TooLarge | CannotStart | InCaller | None  # None is for an epoch that is over


class Response(NamedTuple):
    process: str
    result: Result
    warnings: tuple[tuple[str, str], ...] = ()  # each with its topic
