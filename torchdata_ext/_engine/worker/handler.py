"""The interface between a worker's loop and the handler that does one plan's tasks."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from torchdata_ext._calls.pool import CallPool
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import Unsendable, unsendable
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.meter import Metered
from torchdata_ext._transport import codec
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.worker_buffers import WorkerBuffers

Answer = tuple[m.Result, Files]
_Task = TypeVar("_Task")


class Cancelled(BaseException):
    """Unwinds a task whose epoch has been abandoned. The worker's loop catches it."""


class Host(Protocol):
    """What a handler needs of the loop that owns it."""

    name: str
    buffers: WorkerBuffers
    page: status.StatusPage

    def check(self, position: int, cancellable: bool = True) -> None: ...

    def warn(self, topic: str, text: str) -> None: ...

    def dispatched(self) -> Iterator[Any]: ...

    def coming(self, wake: int, seconds: float) -> Iterable[object]: ...


class TaskHandler(abc.ABC, Generic[_Task]):
    """Does the tasks of one kind of plan. A worker's loop owns one for its whole life."""

    meter: Metered

    @abc.abstractmethod
    def begin(self, epoch: Epoch, start: m.Start) -> None: ...

    @abc.abstractmethod
    def run(self, task: _Task) -> Answer: ...

    @abc.abstractmethod
    def end(self, release: bool) -> None: ...

    def look_ahead(self) -> None:
        """Use the time after a reply."""

    def close(self) -> None:
        """Let an unfinished stream's ``finally`` clauses run."""


def await_calls(pool: CallPool, page: status.StatusPage) -> None:
    """Stop an epoch's threads and tasks. Meanwhile the worker counts as loading, so it may be killed."""
    pool.stop()
    phase, page.phase = page.phase, status.WORKING
    pool.join(None)
    page.phase = phase


def pack(value: Any, stage: str, shown: Any) -> codec.Packed:
    try:
        return codec.pack(value)
    except Exception as error:
        fix = "End the graph with a map that turns it into tensors, arrays or plain data."
        raise Unsendable(unsendable(shown, stage, error, fix)) from None
