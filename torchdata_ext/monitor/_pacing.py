"""Space samples by what they cost."""

from __future__ import annotations

import time

MIN_PAUSE_S = 0.1
_SHARE_OF_A_CORE = 0.009  # 1% is promised; the rest is room for a sample that costs more than the last


class Pacer:
    """Belongs to the thread that samples, and charges it for all the CPU time that it uses."""

    def __init__(self, owed_cpu_s: float = 0.0) -> None:
        self._paid_until = time.thread_time() - owed_cpu_s

    def pause_s(self) -> float:
        """Return the pause that pays for the work since the last call."""
        previous, self._paid_until = self._paid_until, time.thread_time()
        return max(MIN_PAUSE_S, (self._paid_until - previous) / _SHARE_OF_A_CORE)
