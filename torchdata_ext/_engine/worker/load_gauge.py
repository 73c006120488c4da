"""What a worker measures of its tasks under ``num_workers="auto"``. A fixed count measures none of it."""

import os
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._system import resources, smaps, usage

_CPU_SHARE = 0.01  # the most that each of the two expensive readings may take
_MEMORY_EVERY_S = 0.25
_MEMORY_TIME_SHARE = 0.05  # beside threads that compute in Python, each file takes long


class LoadGauge:
    """Splits the time of some tasks into computing and waiting.

    Time in line for a CPU is neither, or a busy machine would make computing look like waiting. The kernel
    counts that time on Linux. Elsewhere, a task that never gave up its CPU is still known not to have waited.
    """

    def __init__(self, reads_memory: bool) -> None:
        self._before: usage.CpuTimes | None = None
        self._times_due = self._walk_due = 0.0
        self._memory_due = 0.0 if reads_memory else float("inf")
        self._own_bytes = 0
        self._started = self._busy_s = self._cpu_s = self._blocked_s = 0.0

    def __enter__(self) -> None:
        self._before = usage.cpu_times() if time.monotonic() >= self._times_due else None
        self._started = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        busy_s = time.perf_counter() - self._started
        cpu_s, blocked_s = self._times(busy_s)
        self._busy_s += busy_s
        self._cpu_s += cpu_s
        self._blocked_s += blocked_s

    def take(self, anonymous_bytes: int) -> m.TaskCost:
        cost = m.TaskCost(self._busy_s, self._cpu_s, self._blocked_s, self._memory(anonymous_bytes))
        self._busy_s = self._cpu_s = self._blocked_s = 0.0
        return cost

    def _times(self, busy_s: float) -> tuple[float, float]:
        if (before := self._before) is None:
            return 0.0, 0.0
        started, after = time.thread_time(), usage.cpu_times()
        self._times_due = time.monotonic() + 2 * (time.thread_time() - started) / _CPU_SHARE
        cpu_s, queued_s = after.cpu_s - before.cpu_s, max(0.0, after.queued_s - before.queued_s)
        never_waited = 0 < after.waits == before.waits  # gVisor counts none
        return cpu_s, 0.0 if never_waited else max(0.0, busy_s - cpu_s - queued_s)

    def _memory(self, anonymous_bytes: int) -> tuple[resources.Memory, int] | None:
        """The scheduler's thread does not read this itself, since each file would cost it the GIL."""
        if (now := time.monotonic()) < self._memory_due:
            return None
        if now >= self._walk_due:
            started, pages = time.thread_time(), smaps.pages(os.getpid(), ())
            self._own_bytes = min(pages.uss, pages.anonymous) if pages else anonymous_bytes
            self._walk_due = now + (time.thread_time() - started) / _CPU_SHARE
        started, memory = time.monotonic(), resources.memory()
        self._memory_due = now + max(_MEMORY_EVERY_S, (time.monotonic() - started) / _MEMORY_TIME_SHARE)
        return memory, self._own_bytes
