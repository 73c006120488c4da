"""``sharding_round_robin_dispatch`` under replicas: item n of the head goes to worker n mod their count."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.scheduling.budget import Budget
from torchdata_ext._engine.scheduling.feeds import RemoteFeed
from torchdata_ext._engine.scheduling.scheduler import Context, Link

_AHEAD = 8  # items for each worker


class Dispatcher:
    def __init__(self, context: Context, budget: Budget, restart_head: Callable[[], None]) -> None:
        self._context, self._budget, self._restart_head = context, budget, restart_head
        self._feed = RemoteFeed(context, budget)
        self._queues: list[deque[m.Group]] = [deque() for _ in range(context.workers)]
        self._assigned = [0] * context.workers  # items queued for, or sent to, each worker's current process
        self._waiting: set[int] = set()
        self._position = self.passed_over = 0
        self._end: m.Exhausted | Exception | None = None

    def begin_head(self) -> int | None:
        return None if self._feed.ended else self._feed.received

    def replay_head(self) -> m.Replay:
        return self._feed.replay()

    def is_waiting(self, slot: int) -> bool:
        return slot in self._waiting

    def on_message(self, link: Link, message: Any) -> None:
        if isinstance(message, m.Need):
            self._waiting.add(link.slot)
        else:
            self._feed.on_reply(link, message)

    def deal(self) -> Exception | None:
        """Serve the workers that wait. Return the head's error once its items are used up."""
        while self._end is None and (group := self._feed.take()) is not None:
            if not isinstance(group, m.Group):
                self._end = group
                break
            turn, slot = divmod(self._position, len(self._queues))
            self._position += 1
            if turn == self._assigned[slot]:  # else the head is replaying for another worker
                self._assigned[slot] += 1
                self._queues[slot].append(group)
                self._budget.charged += group.nbytes
            else:
                self.passed_over += 1
        for slot in sorted(self._waiting):
            if self._queues[slot] or isinstance(self._end, m.Exhausted):
                self._context.links[slot].send(m.Deal(self._empty(slot, _AHEAD) or None))
                self._waiting.remove(slot)
        ahead = _AHEAD * len(self._queues) - sum(map(len, self._queues))
        self._feed.request(ahead, starving=bool(self._waiting))
        return self._end if isinstance(self._end, Exception) else None

    def _empty(self, slot: int, most: int) -> list[Any]:
        queue = self._queues[slot]
        groups = [queue.popleft() for _ in range(min(most, len(queue)))]
        self._budget.charged -= sum(group.nbytes for group in groups)
        return [group.items[0] for group in groups]

    def give_up(self, error: Exception) -> None:
        self._feed.give_up(error)

    def on_lost(self, link: Link) -> None:
        if link.slot == len(self._queues):
            self._feed.on_lost(link)
            return
        # The replacement replays its shard, so the head must make those items again.
        self._waiting.discard(link.slot)
        self._empty(link.slot, len(self._queues[link.slot]))
        self._assigned[link.slot] = 0
        self._feed.on_lost(self._context.links[len(self._queues)])
        self._feed.discard()
        self._feed, self._position, self._end = RemoteFeed(self._context, self._budget), 0, None
        self._restart_head()
