"""Finds the workers whose task takes far longer than expected while others are queued behind it."""

from collections.abc import Sequence

from torchdata_ext._engine.scheduling.interfaces import Worker

_LEAST_PATIENCE_S = 0.02
_PATIENCE_TASKS = 4


class StragglerDetector:
    """Remembers since when each worker has been on its first task."""

    def __init__(self) -> None:
        self.look_again_at = 0.0  # if no event comes sooner; 0 for never
        self._seen: dict[int, tuple[object, float]] = {}  # by slot

    def find(
        self, workers: Sequence[Worker], queues: Sequence[Sequence[object]], now: float, task_s: float
    ) -> list[Worker]:
        patience_s = max(_LEAST_PATIENCE_S, _PATIENCE_TASKS * task_s)
        found, due, any_idle = [], [], False
        for worker in workers:
            queue = queues[worker.slot]
            if len(queue) < 2 or not worker.available:
                any_idle = any_idle or (worker.available and not queue)
                self._seen.pop(worker.slot, None)
                continue
            task, since = self._seen.get(worker.slot, (None, now))
            if task is not queue[0]:
                task, since = self._seen[worker.slot] = queue[0], now
            if now >= since + patience_s:
                found.append(worker)
            else:
                due.append(since + patience_s)
        self.look_again_at = min(due) if any_idle and due else 0.0
        return found
