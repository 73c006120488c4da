"""A tail in a worker, which gives each task its samples.

Under ``concurrency`` the worker still answers its tasks in order, but starts the samples of each when it
comes. Only its main thread writes to buffers and to the channel. While it waits for a sample it reads the
channel too, so the samples of later tasks and batches are in flight meanwhile.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torchdata_ext._calls.pool import NAP_S
from torchdata_ext._engine.worker.handler import Host, await_samples
from torchdata_ext._samples.ordered_map import Samples, Waiter, Work
from torchdata_ext._samples.tail import Tail
from torchdata_ext._samples.tail_runner import TailRunner

# Gives a message's key and work, if it is a task to start.
WorkOf = Callable[[object], tuple[Hashable, Work] | None]


class WorkerTail:
    """Holds the samples of the tasks in a worker's queue, which the scheduler has charged to the budget."""

    def __init__(self, host: Host, tail: Tail, slot: int) -> None:
        self._host, self.runner = host, TailRunner(tail, host.warn, slot)
        self._started: dict[Hashable, Samples] = {}
        self._reads_ahead = tail.concurrency is not None
        if self._reads_ahead:
            self._woken, waker = os.pipe()
            os.set_blocking(self._woken, False)
            self._wake = functools.partial(os.write, waker, b"!")

    def samples(self, key: Hashable, work: Work, work_of: WorkOf) -> Iterator[Any]:
        """Call ``finish`` with the same key afterwards."""
        if not self._reads_ahead:
            return self.runner.samples(work)
        self._start(key, work, work_of)
        self._start_coming(work_of, 0.0)
        return self._started[key]

    def _start(self, key: Hashable, work: Work, work_of: WorkOf) -> None:
        def sleep(item: Any) -> None:
            self._host.check(self._host.page.position)
            self._start_coming(work_of, NAP_S)

        if key not in self._started:
            self._started[key] = self.runner.samples(work, Waiter(sleep, self._wake))

    def _start_coming(self, work_of: WorkOf, seconds: float) -> None:
        coming = self._host.coming(self._woken, seconds)
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 4096)
        for key, work in filter(None, map(work_of, coming)):
            self._start(key, work, work_of)

    def finish(self, key: Hashable) -> None:
        if self._reads_ahead:
            if (samples := self._started.pop(key, None)) is not None:
                samples.close()
            self.runner.check_draws()
            self.runner.watch_draws()

    def close(self) -> None:
        """End the epoch's samples."""
        self._started.clear()
        await_samples(self.runner.ordered_map, self._host.page)
