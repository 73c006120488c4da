"""The interface between a worker's loop and the handler that does one plan's tasks."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.errors import Unsendable, unsendable
from torchdata_ext._samples.meter import Metered
from torchdata_ext._samples.ordered_map import OrderedMap
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._transport import codec
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.worker_buffers import WorkerBuffers

Answer = tuple[m.Result, Files]
_OwnTask = TypeVar("_OwnTask")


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


class TaskHandler(abc.ABC, Generic[_OwnTask]):
    """Does the tasks of one kind of plan. A worker's loop owns one for its whole life."""

    meter: Metered
    works_ahead = False  # it loads in ``look_ahead``, and a task only hands the result over

    @abc.abstractmethod
    def begin(self, epoch: Epoch, start: m.Places) -> None: ...

    @abc.abstractmethod
    def run(self, task: _OwnTask) -> Answer: ...

    @abc.abstractmethod
    def end(self, release: bool) -> None: ...

    def look_ahead(self) -> None:
        """Use the time after a reply."""

    def close(self) -> None:
        """Let an unfinished stream's ``finally`` clauses run."""


def await_samples(ordered_map: OrderedMap, page: status.StatusPage) -> None:
    """Stop an epoch's threads and tasks. While any runs, the worker counts as loading and may be killed."""
    ordered_map.stop()
    phase = page.phase
    if ordered_map.is_busy:
        page.phase = status.WORKING
    ordered_map.join(None)
    page.phase = phase


def pack(value: Any, stage: str, shown: Any, apart_from: float = COPY_BELOW_BYTES) -> codec.Packed:
    try:
        return codec.pack(value, apart_from)
    except Exception as error:
        fix = "End the graph with a map that turns it into tensors, arrays or plain data."
        raise Unsendable(unsendable(shown, stage, error, fix)) from None
