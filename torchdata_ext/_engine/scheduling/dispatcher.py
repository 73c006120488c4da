"""``sharding_round_robin_dispatch`` under replicas: item n of the head goes to worker n mod their count."""

from collections import deque
from collections.abc import Callable
from typing import Any, cast

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.scheduling.feeds import RemoteFeed
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.worker_log import WorkerLog

_AHEAD = 8  # items for each worker


class Dispatcher:
    """Hands the head's items to the replicas that ask for them. A ``LaneScheduler`` owns it."""

    def __init__(self, context: SchedulerContext, log: WorkerLog, restart_head: Callable[[], None]) -> None:
        self._context, self._budget, self._restart_head = context, context.budget, restart_head
        self._queues: list[deque[m.Group]] = [deque() for _ in range(context.plan.workers)]
        self._assigned = [0] * len(self._queues)  # the items given to each slot's current process
        self.waiting: set[int] = set()  # the slots of the workers that have asked
        self.feed, self._position = RemoteFeed(context, log, "making item {} for dispatch"), 0
        self._end: m.Exhausted | Exception | None = None

    def dispatch(self) -> Exception | None:
        """Serve the workers that wait. Return the head's error once its items are used up."""
        while self._end is None and (group := self.feed.take()) is not None:
            if not isinstance(group, m.Group):
                self._end = cast(m.Exhausted | Exception, group)
                break
            turn, slot = divmod(self._position, len(self._queues))
            self._position += 1
            if turn == self._assigned[slot]:
                self._assigned[slot] += 1
                self._queues[slot].append(group)
                self._budget.charged += group.nbytes
            else:  # the head is replaying for another worker
                self.feed.passed_over += 1
        for slot in sorted(self.waiting):
            if self._queues[slot] or isinstance(self._end, m.Exhausted):
                self._context.workers[slot].send(m.DispatchedItems(self._pop(slot, _AHEAD)))
                self.waiting.remove(slot)
        self.feed.request(_AHEAD * len(self._queues) - sum(map(len, self._queues)), bool(self.waiting))
        return self._end if isinstance(self._end, Exception) else None

    def _pop(self, slot: int, most: int) -> list[Any]:
        queue = self._queues[slot]
        groups = [queue.popleft() for _ in range(min(most, len(queue)))]
        self._budget.charged -= sum(group.nbytes for group in groups)
        return [group.items[0] for group in groups]

    def on_lost(self, slot: int) -> None:
        """The worker's replacement replays its shard, so the head must make those items again."""
        self.waiting.discard(slot)
        self._pop(slot, len(self._queues[slot]))
        self._assigned[slot], self._position, self._end = 0, 0, None
        self.feed.restart()
        self._restart_head()
