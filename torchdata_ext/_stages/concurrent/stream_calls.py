"""What the streams of one process share under ``concurrency``: one pool of calls, and its limit."""

from collections.abc import Callable
from typing import Any

from torchdata_ext._calls.event_loop import LoopLease
from torchdata_ext._calls.pool import Call, CallPool, Sleeper
from torchdata_ext._plan.object_scan import NotUserData
from torchdata_ext._plan.parts import Concurrency
from torchdata_ext._stages.stream_state import Warn

Check = Callable[[Any], None]  # gets the item that is waited for, and raises if the wait must end


class StreamCalls(NotUserData):
    """Has a new pool for each epoch. A worker's handler or the caller's runner owns it."""

    def __init__(self, concurrency: Concurrency, warn: Warn, check: Check, keeps_loop: bool) -> None:
        self.concurrency, self._warn, self._check = concurrency, warn, check
        self._lease = LoopLease.take() if keeps_loop else None
        self._topics: set[str] = set()
        self.pool: CallPool | None = None  # the latest epoch's
        self.source_draws: bool | None = None  # from a global generator, before the sharding point

    def begin(self) -> None:
        self.stop()
        self._topics.clear()
        self.source_draws = None
        self.pool = CallPool(self.concurrency.limit, self.concurrency.on_loop)

    def result(self, pool: CallPool, call: Call, item: Any) -> Any:
        sleeper = Sleeper()

        def sleep() -> None:
            self._check(item)
            sleeper.nap()

        return pool.result(call, sleep, sleeper.wake)

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._warn(topic, text)

    def stop(self) -> None:
        if self.pool is not None:
            self.pool.stop()
