"""Under ``concurrency``, a worker answers its tasks in order, but starts the samples of each when it comes.

Only the worker's main thread writes to buffers and to the channel. While it waits for a sample it reads the
channel too, so the samples of later tasks and batches are in flight meanwhile.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchdata_ext._calls.event_loop import LoopLease
from torchdata_ext._calls.pool import NAP_S, Call
from torchdata_ext._engine.worker.handler import Host, await_calls
from torchdata_ext._stages.concurrent.tail_runner import ConcurrentTailRunner


class Wanted(NamedTuple):
    """The samples of one task, as ``TailRunner.samples`` takes them."""

    key: Hashable
    items: list[Any]
    position: int
    batch: Sequence[Any]


class SampleStarter:
    """Holds the samples of the tasks in a worker's queue, which the scheduler has charged to the budget."""

    def __init__(self, host: Host, runner: ConcurrentTailRunner) -> None:
        self._host, self._runner, self._lease = host, runner, LoopLease.take()
        self._woken, waker = os.pipe()
        os.set_blocking(self._woken, False)
        self._wake = functools.partial(os.write, waker, b"!")
        self._started: dict[Hashable, deque[Call]] = {}
        self._has_warned = False

    def samples(self, wanted: Wanted, wanted_by: Callable[[object], Wanted | None]) -> Iterator[Any]:
        """``wanted_by`` says what to start for a later message. Call ``finish`` afterwards."""

        def start_coming(seconds: float) -> None:
            coming = self._host.coming(self._woken, seconds)
            with contextlib.suppress(BlockingIOError):
                os.read(self._woken, 4096)
            self._start(filter(None, map(wanted_by, coming)))

        def sleep() -> None:
            self._host.check(self._host.page.position)
            start_coming(NAP_S)

        self._start([wanted])
        start_coming(0.0)
        return self._runner.take(self._started[wanted.key], sleep, self._wake)

    def _start(self, tasks: Iterable[Wanted]) -> None:
        for key, *arguments in tasks:
            if key not in self._started:
                self._started[key] = self._runner.start(*arguments)  # type: ignore[arg-type]

    def finish(self, key: Hashable) -> None:
        for call in self._started.pop(key, ()):
            call.drop()
        draws = self._runner.draws
        draws.look()
        draws.start()
        if draws.warning and not self._has_warned:
            self._has_warned = True
            self._host.warn("draws", draws.warning)

    def close(self) -> None:
        """End the epoch's calls."""
        self._started.clear()
        self._has_warned = False
        if self._runner.pool is not None:
            await_calls(self._runner.pool, self._host.page)
