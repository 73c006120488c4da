"""The limit on the bytes in flight, and the estimates by which batches are charged to it."""

from collections import deque

DEEPEST_QUEUE = 16  # tasks for one worker
_RECENT = 32


class SizeEstimate:
    """A size that few of the recent ones exceed, or None before the first. A scheduler's parts own it."""

    def __init__(self) -> None:
        self.value: int | None = None
        self._recent: deque[int] = deque(maxlen=_RECENT)

    def observe(self, size: int) -> None:
        if size == self.value and len(self._recent) == _RECENT:
            return  # all are alike
        self._recent.append(size)
        high = max(self._recent)
        self.value = high + min(high - min(self._recent), high // 4)


class Budget:
    """The bytes of one epoch's batches in flight. Its scheduler lets only the next batch exceed it."""

    def __init__(self, limit: int, copies: int = 1) -> None:
        self.limit = limit
        self.copies = copies  # 2 when each batch is also pinned
        self.charged = 0

    @property
    def free(self) -> int:
        return self.limit // self.copies - self.charged
