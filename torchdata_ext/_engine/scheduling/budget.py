"""The limit on the bytes in flight, and the estimates by which batches are charged to it."""

import dataclasses
from collections import deque

from torchdata_ext._system.sizes import format_size

DEEPEST_QUEUE = 16  # tasks for one worker
_RECENT = 32


def oversize_warning(nbytes: int, limit: int) -> str:
    return (
        f"One batch takes {format_size(nbytes)}, more than the whole memory_budget of {format_size(limit)}, "
        "so batches load one at a time. Raise memory_budget or lower the batch size."
    )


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


@dataclasses.dataclass
class PinnedUse:
    """What pinning adds to the batches in flight. The pinning thread writes it, and a budget reads it."""

    rounding: float = 2.0  # a pinned copy's size over its batch's; the worst case until one is known
    held: int = 0  # bytes of copies that wait, and of blocks that the allocator keeps

    def share_of(self, limit: int) -> float:
        return limit * self.rounding / (1 + self.rounding)


_NOTHING_PINNED = PinnedUse(0.0)


class Budget:
    """The bytes of one epoch's batches in flight. Its scheduler lets only the next batch exceed it."""

    def __init__(self, limit: int, pinned: PinnedUse | None = None) -> None:
        self.limit, self._pinned = limit, pinned or _NOTHING_PINNED
        self.charged = 0

    def cost(self, nbytes: int) -> int:
        """What a batch of this size takes, with its pinned copy."""
        return nbytes + int(nbytes * self._pinned.rounding)

    @property
    def used(self) -> int:
        return max(self.cost(self.charged), self.charged + self._pinned.held)

    @property
    def free(self) -> int:
        pinned = self._pinned
        return self.limit - max(int(pinned.share_of(self.limit)), pinned.held) - self.charged
