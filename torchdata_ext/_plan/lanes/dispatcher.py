"""``sharding_round_robin_dispatch`` under replicas: item n of the head goes to worker n mod their count."""

from collections import deque
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.remote_order import RemoteOrder

_AHEAD = 8  # items for each worker


class Dispatcher:
    """Hands the head's items to the replicas that ask for them."""

    def __init__(self, context: SchedulerContext, order: RemoteOrder) -> None:
        self._context, self._budget = context, context.budget
        self._queues: list[deque[m.Entry]] = [deque() for _ in range(context.plan.workers)]
        self._assigned = [0] * len(self._queues)  # the items given to each slot's current process
        self.waiting: set[int] = set()  # the slots of the workers that have asked
        self._order, self._position = order, 0
        self._end: m.Exhausted | Exception | None = None

    def dispatch(self) -> Exception | None:
        """Serve the workers that wait. Return the head's error once its items are used up."""
        while self._end is None and (entry := self._order.take()) is not None:
            if not isinstance(entry, m.Entry):
                self._end = entry
                break
            turn, slot = divmod(self._position, len(self._queues))
            self._position += 1
            if turn == self._assigned[slot]:
                self._assigned[slot] += 1
                self._queues[slot].append(entry)
                self._budget.charged += entry.nbytes
            else:  # the head is replaying for another worker
                self._order.passed_over += 1
        for slot in sorted(self.waiting):
            if self._queues[slot] or isinstance(self._end, m.Exhausted):
                self._context.workers[slot].send(m.DispatchedItems(self._pop(slot, _AHEAD)))
                self.waiting.remove(slot)
        self._order.request(_AHEAD * len(self._queues) - sum(map(len, self._queues)), bool(self.waiting))
        return self._end if isinstance(self._end, Exception) else None

    def _pop(self, slot: int, most: int) -> list[Any]:
        queue = self._queues[slot]
        entries = [queue.popleft() for _ in range(min(most, len(queue)))]
        self._budget.charged -= sum(entry.nbytes for entry in entries)
        return [entry.items[0] for entry in entries]

    def on_lost(self, slot: int) -> None:
        """The worker's replacement replays its shard, so the head must make those items again."""
        self.waiting.discard(slot)
        self._pop(slot, len(self._queues[slot]))
        self._assigned[slot], self._position, self._end = 0, 0, None
        self._order.restart()
        self._context.restart_head()
