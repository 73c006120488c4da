"""Spaces the monitor's samples so that they use at most 1% of a core."""

import time

MIN_PAUSE_S = 0.1
_SHARE_OF_A_CORE = 0.009  # 1% is promised; the rest is room for a sample that costs more than the last


class Pacer:
    """Owned by the sampling thread; turns all the CPU time that the thread uses into pauses."""

    def __init__(self, owed_cpu_s: float = 0.0) -> None:
        self._counted_cpu_s = time.thread_time() - owed_cpu_s

    def pause_s(self) -> float:
        """Return how long to pause to make up for the CPU time used since the last call."""
        previous, self._counted_cpu_s = self._counted_cpu_s, time.thread_time()
        return max(MIN_PAUSE_S, (self._counted_cpu_s - previous) / _SHARE_OF_A_CORE)
