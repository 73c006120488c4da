"""The order that a head's own process makes, as the scheduler's thread reads it."""

from collections import deque
from typing import NamedTuple

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import ExceptionWrapper, WorkerError
from torchdata_ext._engine.order import Order, Taken
from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE, SizeEstimate
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext, TaskSource, Worker
from torchdata_ext._engine.scheduling.worker_log import WorkerLog
from torchdata_ext._state.cursor import replay_differs
from torchdata_ext._state.ledger import Place, Receipt
from torchdata_ext._transport import item_file
from torchdata_ext._transport.channel import Files


class _Asked(NamedTuple):
    number: int
    reserved: int


class RemoteOrder(Order, TaskSource):
    """Asks the head's process for entries, which count against the budget from then on."""

    def __init__(self, context: SchedulerContext, log: WorkerLog) -> None:
        self._log, self._is_checked = log, context.plan.policy.exact_resume
        self._to_repeat: Place | None = None  # how far the head had come before a ``restart``
        self.passed_over = 0  # entries that were made again only to be dropped, and that no worker counts
        self._serial, self._budget, self._is_fed = context.serial, context.budget, context.plan.is_fed
        self._kept = 0 if context.plan.interchangeable else context.plan.workers  # each lane's latest entry
        self._head: Worker | None = None
        self._size = SizeEstimate()
        self._requests: deque[_Asked] = deque()
        self._waiting: deque[m.Entry] = deque()
        self._end: m.Exhausted | Exception | None = None

    def _read(self) -> Taken | None:
        if not self._waiting:
            return self._end
        self._budget.charged -= self._waiting[0].nbytes
        return self._waiting.popleft()

    def request(self, ahead: int, starving: bool) -> None:
        head, budget, requests = self._head, self._budget, self._requests
        while head is not None and head.available and self._end is None and len(requests) < DEEPEST_QUEUE:
            coming, size = len(requests) + len(self._waiting), self._size.value
            urgent, number = starving and not coming, self._log.place(0).results + len(requests)
            if not urgent and (
                coming >= ahead or size is None or size > budget.free or item_file.are_crowded(self._kept)
            ):
                return
            # A head that has declined one will decline the rest.
            if number >= self._most or (requests and requests[-1].number != number - 1):
                return
            budget.charged += size or 0
            allowance = None if urgent else (size or 0) + budget.free // (2 * DEEPEST_QUEUE)
            head.submit(m.Emit(self._serial, number, None, allowance))
            requests.append(_Asked(number, size or 0))

    def restart(self) -> None:
        """Give the budget back all that this has charged, and have the next head start from the beginning."""
        self.on_lost(self._head)
        while self._waiting:
            self._read()
        if self._is_checked and self._to_repeat is None and self._log.place(0).results:
            self._to_repeat = self._log.place(0)
        self._log.rewind()
        self._head = self._end = None

    def join(self, worker: Worker) -> m.Places | None:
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
        elif isinstance(result, m.Entry):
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
        return (
            f"making the items of batch {position}"
            if self._is_fed
            else f"making item {position} for dispatch"
        )

    def give_up(self, worker: Worker, position: int, error: Exception) -> None:
        self._end = error
