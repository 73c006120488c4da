"""What the schedulers need of a worker, and what the event loop needs of them."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import FailedBatch
from torchdata_ext._engine.plan_interface import PlanInterface
from torchdata_ext._engine.scheduling.budget import Budget, SizeEstimate
from torchdata_ext._engine.scheduling.prefetch_depth import PrefetchDepth
from torchdata_ext._engine.scheduling.worker_log import WorkerLog
from torchdata_ext._state.ledger import LeftOut
from torchdata_ext._transport.buffers import Buffer, BufferPool
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import Delivery

Handed = Delivery | FailedBatch | LeftOut  # each has a receipt, and takes one place among those in flight
Outcome = Handed | Exception | m.Exhausted  # what the consumer gets; an Exception is its last


class Worker(Protocol):
    """Whatever takes tasks and answers each in order: a ``WorkerHandle``, or a simulated one in the tests."""

    slot: int

    @property
    def available(self) -> bool: ...

    def submit(self, task: m.Task) -> None: ...

    def send(self, message: m.DispatchedItems) -> None: ...

    def attach(self, buffer: Buffer) -> None: ...

    def recall(self, positions: range) -> bool: ...


class TaskSource(abc.ABC):
    """What sends a process its tasks, and is told what becomes of them: a scheduler, or a head's order."""

    @abc.abstractmethod
    def join(self, worker: Worker) -> m.Places | None:
        """A process joins the epoch. Return where it must begin, or None if it is not needed."""

    @abc.abstractmethod
    def on_reply(self, worker: Worker, reply: m.Reply, files: Files) -> None: ...

    @abc.abstractmethod
    def on_lost(self, worker: Worker) -> None:
        """The process is dead, so its tasks must be done again."""

    def log_of(self, worker: Worker) -> WorkerLog | None:
        """What has been made in the process's slot, unless any worker can do any other's work."""
        return None

    @abc.abstractmethod
    def is_awaited(self, worker: Worker) -> bool:
        """Whether the consumer's next batch depends on this process."""

    @abc.abstractmethod
    def doing(self, position: int) -> str:
        """Words for what a process is on, given the position in its status page."""

    @abc.abstractmethod
    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        """Fail where the batch that a lost process was on would come."""


class SchedulerContext(NamedTuple):
    """What one epoch's scheduler works with. The scheduler's thread makes it, and keeps its parts."""

    plan: PlanInterface
    workers: Sequence[Worker]  # by slot
    buffers: BufferPool
    prefetch: PrefetchDepth
    output: SizeEstimate  # of a finished batch's payload
    warn_once: Callable[[str, str], None]
    serial: int  # of the epoch, from 1
    budget: Budget
    publish: Callable[[Outcome], None]
    restart_head: Callable[[], None]
