"""What pacing has cost: by how much each lane, and the loop, is behind an epoch in which nothing is held.

In that epoch a batch would start once its lane is free and the prefetch depth has room for it, and the loop
would take it once it is finished and asked for.
"""

from collections import deque
from typing import NamedTuple

_DEEPEST = 32  # batches in flight for each worker


class FinishTime(NamedTuple):
    """When a batch was, and how much later that is than without pacing."""

    at: float = 0.0
    delay_s: float = 0.0


class Delays:
    """Follows one epoch for its ``LanePacer``."""

    def __init__(self, workers: int) -> None:
        self.of_loop_s = 0.0
        self._of_lanes_s = [0.0] * workers
        self._takes: deque[float] = deque(maxlen=_DEEPEST * workers)  # as they would have been

    def room_at(self, spare: int) -> float:
        """When there would have been room for a batch, after which there is now room for so many more."""
        return self._takes[-1 - spare] if 0 <= spare < len(self._takes) else 0.0

    def unpaced_start(self, slot: int, free_at: float, room_at: float) -> float:
        return max(free_at - self._of_lanes_s[slot], room_at)

    def of_task_s(self, slot: int, free_at: float, room_at: float, sent_at: float) -> float:
        return max(0.0, max(free_at, sent_at) - self.unpaced_start(slot, free_at, room_at))

    def note_finished(
        self, slot: int, free_at: float, room_at: float, sent_at: float, now: float
    ) -> FinishTime:
        delay_s = self._of_lanes_s[slot] = self.of_task_s(slot, free_at, room_at, sent_at)
        return FinishTime(now, delay_s)

    def note_taken(self, batch: FinishTime, asked_at: float, now: float) -> None:
        self.of_loop_s = max(asked_at, batch.at) - max(asked_at - self.of_loop_s, batch.at - batch.delay_s)
        self._takes.append(now - self.of_loop_s)
