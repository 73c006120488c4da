"""Finds what grows in a process, by measuring its objects each time that its memory has risen further."""

import time
from collections.abc import Iterable

from torchdata_ext._objects import holders
from torchdata_ext._objects.holders import Holder
from torchdata_ext._objects.places import Named

_STEP_BYTES = 16 << 20
_LAST_STEP_BYTES = 4 << 20  # at an epoch's end
_STEP_SHARE = 0.25  # of the growth so far, so that the looks are few however far it goes
_FREE_S, _TIME_SHARE = 0.1, 0.01  # what all the looks may take


class GrowthLooks:
    """It holds none of the user's objects."""

    def __init__(self, level: int) -> None:
        """``level`` is the process's memory once it has made or used a batch."""
        self._began, self._spent_s = time.monotonic(), 0.0
        self.start_from(level)

    def start_from(self, level: int) -> None:
        self.grown: tuple[Holder, ...] = ()  # the largest first
        self._start = self._level = level
        self._first: dict[str, int] | None = None

    @property
    def next_level(self) -> int:
        return self._level + max(_STEP_BYTES, int(_STEP_SHARE * (self._level - self._start)))

    def is_due(self, level: int, at_end: bool) -> bool:
        if self._spent_s > _FREE_S + _TIME_SHARE * (time.monotonic() - self._began):
            return False
        is_last = at_end and self._first is not None and level >= self._level + _LAST_STEP_BYTES
        return level >= self.next_level or (is_last and self._level - self._start < 16 * _STEP_BYTES)

    def has_fallen(self, level: int) -> bool:
        """Whether most of what was seen to grow has been freed."""
        return self._first is not None and level < (self._start + self._level) / 2

    def look(self, level: int, roots: Iterable[Named]) -> None:
        before = time.thread_time()
        now, self._level = holders.measure(roots), level
        self._spent_s += time.thread_time() - before
        first = self._first = {name: one.bytes for name, one in now.items()} | (self._first or {})
        # An estimate from a sample is no evidence beyond what the process has gained.
        gains = (
            one._replace(grown=min(one.bytes - first[one.name], level - self._start))
            for one in now.values()
            if not one.of_pipe
        )
        self.grown = holders.worth_naming(gains, lambda one: one.grown)
