"""A pooled worker under ``concurrency``. It answers its tasks in order, but starts each when it comes.

Only the worker's main thread writes to buffers and to the channel. While it waits for a sample it reads the
channel too, so the samples of later tasks and batches are in flight meanwhile.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Iterable, Iterator

from torchdata_ext._calls.event_loop import LoopLease
from torchdata_ext._calls.pool import NAP_S, Call
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.worker.handler import Answer, Host, await_calls
from torchdata_ext._engine.worker.pooled_handler import PooledHandler
from torchdata_ext._plan.tail import Tail
from torchdata_ext._stages.concurrent.tail_runner import ConcurrentTailRunner
from torchdata_ext._stages.epoch import Epoch


class ConcurrentHandler(PooledHandler):
    """Holds the samples of the tasks in its queue, which the scheduler has charged to the budget."""

    _runner: ConcurrentTailRunner

    def __init__(self, host: Host, tail: Tail, setup: m.Setup) -> None:
        self._woken, waker = os.pipe()
        os.set_blocking(self._woken, False)
        self._wake = functools.partial(os.write, waker, b"!")
        super().__init__(host, tail, setup, ConcurrentTailRunner(tail, setup.slot))
        self._lease, self._serial = LoopLease.take(), 0
        self._started: dict[int, deque[Call]] = {}  # by the id of a task that is in the queue, or being done

    def begin(self, epoch: Epoch, start: bytes) -> None:
        self._started.clear()
        self._has_warned = False
        super().begin(epoch, start)

    def run(self, task: m.Load | m.LoadSeveral | m.Finish) -> Answer:
        self._serial = task.serial
        try:
            self._start([task, *self._host.coming(self._woken, 0.0)])
            return super().run(task)
        finally:
            for call in self._started.pop(id(task), ()):
                call.drop()
            self._look_for_draws()

    def _start(self, messages: Iterable[object]) -> None:
        for task in messages:
            if not isinstance(task, m.Load) or id(task) in self._started or task.serial != self._serial:
                continue
            if not self._declines(task):
                position = self._tail.start_of(task.batch, task.size) + task.start
                self._started[id(task)] = self._runner.start(task.items, position, task.others or task.items)

    def _load(self, task: m.Load, samples: Iterator[object] | None) -> Answer:
        return super()._load(task, self._runner.take(self._started[id(task)], self._sleep, self._wake))

    def _sleep(self) -> None:
        self._host.check(self._host.page.position)
        coming = self._host.coming(self._woken, NAP_S)
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 4096)
        self._start(coming)

    def _look_for_draws(self) -> None:
        draws = self._runner.draws
        draws.look()
        draws.start()
        if draws.warning and not self._has_warned:
            self._has_warned = True
            self._host.warn("draws", draws.warning)

    def end(self, release: bool) -> None:
        self.close()
        super().end(release)

    def close(self) -> None:
        self._started.clear()
        if self._runner.pool is not None:
            await_calls(self._runner.pool, self._host.page)
