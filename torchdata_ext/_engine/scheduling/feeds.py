"""Where a scheduler gets the head's items, a group at a time. There is one feed for each kind of head."""

import abc
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper, WorkerError, replay_differs
from torchdata_ext._engine.ledger import Place, Receipt
from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE, SizeEstimate
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext, TaskSource, Worker
from torchdata_ext._engine.scheduling.worker_log import WorkerLog
from torchdata_ext._transport.channel import Files

Fed = m.Group | m.Gap | m.Exhausted | Exception


class Feed(abc.ABC):
    """The groups of one epoch, for the scheduler that owns it."""

    @abc.abstractmethod
    def take(self) -> Fed | None:
        """The next group, or None if it is not there yet."""

    def request(self, ahead: int, starving: bool) -> None:  # noqa: B027
        """Have up to ``ahead`` groups made in advance, and one in any case if nothing else can move."""


class LocalFeed(Feed):
    """Runs a cheap head on demand, on the scheduler's thread."""

    def __init__(self, groups: Iterator[m.Group]) -> None:
        self._groups = groups

    def take(self) -> Fed:
        try:
            return next(self._groups, m.Exhausted())
        except Exception as error:
            return error


class SamplerFeed(Feed):
    """A sampler's entries. The consumer's thread appends them, and the scheduler takes them."""

    def __init__(self) -> None:
        self.groups: deque[Fed] = deque()
        self.wake: Callable[[], None] = lambda: None

    def put(self, group: Fed) -> None:
        self.groups.append(group)
        self.wake()

    def take(self) -> Fed | None:
        return self.groups.popleft() if self.groups else None


class _Request(NamedTuple):
    """A group that a ``RemoteFeed`` has asked for, and the bytes that it has charged for it."""

    number: int
    reserved: int


class RemoteFeed(Feed, TaskSource):
    """Asks the head's process for groups, which count against the budget from then on."""

    def __init__(self, context: SchedulerContext, log: WorkerLog, task_text: str) -> None:
        self._log, self._is_checked = log, context.plan.policy.exact_resume
        self._to_repeat: Place | None = None  # how far the head had come before a ``restart``
        self.passed_over = 0  # groups that were made again only to be dropped, and that no worker counts
        self._serial, self._budget, self._task_text = context.serial, context.budget, task_text
        self._head: Worker | None = None
        self._size = SizeEstimate()
        self._requests: deque[_Request] = deque()
        self._waiting: deque[m.Group] = deque()
        self._end: m.Exhausted | Exception | None = None

    def take(self) -> Fed | None:
        if not self._waiting:
            return self._end
        self._budget.charged -= self._waiting[0].nbytes
        return self._waiting.popleft()

    def request(self, ahead: int, starving: bool) -> None:
        head, budget, requests = self._head, self._budget, self._requests
        while head is not None and head.available and self._end is None and len(requests) < DEEPEST_QUEUE:
            coming, size = len(requests) + len(self._waiting), self._size.value
            urgent, number = starving and not coming, self._log.place(0).results + len(requests)
            if not urgent and (coming >= ahead or size is None or size > budget.free):
                return
            if requests and requests[-1].number != number - 1:
                return  # the head has declined one, and so will decline the rest
            budget.charged += size or 0
            allowance = None if urgent else (size or 0) + budget.free // (2 * DEEPEST_QUEUE)
            head.submit(m.Emit(self._serial, number, None, allowance))
            requests.append(_Request(number, size or 0))

    def restart(self) -> None:
        """Give the budget back all that this has charged, and have the next head start from the beginning."""
        self.on_lost(self._head)
        while self._waiting:
            self.take()
        if self._is_checked and self._to_repeat is None and self._log.place(0).results:
            self._to_repeat = self._log.place(0)
        self._log.rewind()
        self._head = self._end = None

    def join(self, worker: Worker) -> m.Start | None:
        self._head = worker
        return self._log.start_for(worker) if self._end is None else None

    def log_of(self, worker: Worker) -> WorkerLog:
        return self._log

    def on_reply(self, worker: Worker, reply: m.Reply, files: Files) -> None:
        result = reply.result
        self._budget.charged -= self._requests.popleft().reserved
        if isinstance(result, ExceptionWrapper):
            self._end = self._end or result.rebuild()
        elif isinstance(result, m.Exhausted):
            self._end = self._end or result  # only the first has the head's last receipt
            if result.receipt is not None:
                self._note(worker, result.receipt)
        elif isinstance(result, m.Declined):
            self._size.observe(result.nbytes)
        elif isinstance(result, m.Group):
            self._size.observe(result.nbytes)
            self._note(worker, result.receipt)
            self._waiting.append(result)
            self._budget.charged += result.nbytes

    def _note(self, worker: Worker, receipt: Receipt) -> None:
        self._log.note(worker, receipt)
        now, earlier = self._log.place(0), self._to_repeat
        if earlier is not None and (now.ended or now.results == earlier.results):
            self._to_repeat = None
            if (now.results, now.digest) != (earlier.results, earlier.digest):
                self._end = WorkerError(
                    f"A worker has died. {replay_differs('The stream that is dispatched')}"
                )

    def on_lost(self, worker: Worker | None) -> None:
        while self._requests:
            self._budget.charged -= self._requests.pop().reserved

    def is_awaited(self, worker: Worker) -> bool:
        return bool(self._requests)

    def doing(self, position: int) -> str:
        return self._task_text.format(position)

    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        self._end = error
