"""What a worker measures of each task under ``num_workers="auto"``. A fixed count measures none of it."""

import os
import resource
import time

from torchdata_ext._engine import messages as m
from torchdata_ext._system import resources, smaps, usage

_MEMORY_EVERY_S = 0.25
_WALK_TIME_SHARE = 0.01  # for walking the page tables, which takes long in a large process


class LoadGauge:
    """Splits a task's time into computing and waiting. A worker's loop owns it.

    Time in line for a CPU is neither, or a busy machine would make computing look like waiting. The kernel
    counts that time on Linux. Elsewhere, a task that never gave up its CPU is still known not to have waited.
    """

    def __init__(self, reads_memory: bool) -> None:
        self._queue = usage.QueueGauge()
        self._memory_due = 0.0 if reads_memory else float("inf")
        self._walk_due, self._own_bytes = 0.0, 0
        self.start()

    def start(self) -> None:
        self._before, self._queued_s = resource.getrusage(resource.RUSAGE_SELF), self._queue.read()

    def stop(self, busy_s: float, anonymous_bytes: int) -> m.TaskCost:
        before, after = self._before, resource.getrusage(resource.RUSAGE_SELF)
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        blocked_s = 0.0
        if after.ru_nvcsw != before.ru_nvcsw or not after.ru_nvcsw:  # gVisor counts no switches
            blocked_s = max(0.0, busy_s - cpu_s - max(0.0, self._queue.read() - self._queued_s))
        return m.TaskCost(cpu_s, blocked_s, self._memory(anonymous_bytes))

    def _memory(self, anonymous_bytes: int) -> tuple[resources.Memory, int] | None:
        """The scheduler's thread does not read this itself, since each file would cost it the GIL."""
        if (now := time.monotonic()) < self._memory_due:
            return None
        self._memory_due = now + _MEMORY_EVERY_S
        if now >= self._walk_due:
            started, pages = time.thread_time(), smaps.pages(os.getpid(), ())
            self._own_bytes = min(pages.uss, pages.anonymous) if pages else anonymous_bytes
            self._walk_due = now + (time.thread_time() - started) / _WALK_TIME_SHARE
        return resources.memory(), self._own_bytes
