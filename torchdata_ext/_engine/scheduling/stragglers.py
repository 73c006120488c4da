"""Finds the workers whose task takes far longer than expected while others are queued behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchdata_ext._engine.scheduling.scheduler import Link

_LEAST_PATIENCE_S = 0.02
_PATIENCE_TASKS = 4


class StragglerDetector:
    def __init__(self) -> None:
        self.look_again_at = 0.0  # if no event comes sooner; 0 for never
        self._seen: dict[int, tuple[Any, float]] = {}  # slot -> its first task, and since when

    def find(self, links: Sequence[Link], now: float, task_s: float) -> list[Link]:
        patience_s = max(_LEAST_PATIENCE_S, _PATIENCE_TASKS * task_s)
        found, due, any_idle = [], [], False
        for link in links:
            if len(link.tasks) < 2 or not link.available:
                any_idle = any_idle or (link.available and not link.tasks)
                self._seen.pop(link.slot, None)
                continue
            task, since = self._seen.get(link.slot, (None, now))
            if task is not link.tasks[0]:
                task, since = self._seen[link.slot] = link.tasks[0], now
            if now >= since + patience_s:
                found.append(link)
            else:
                due.append(since + patience_s)
        self.look_again_at = min(due) if any_idle and due else 0.0
        return found
