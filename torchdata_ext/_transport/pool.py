"""The free list of shared buffers. One thread uses it; others reach it through ``Returns``."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable

from torchdata_ext._system import resources, shm
from torchdata_ext._transport.buffers import Buffer, Claim, Returns

_KEPT_AFTER_BATCHES = 16  # a batch that outlives this many later ones is being kept
_PARTLY_KEPT_AFTER_BATCHES = 2  # the same, once some of its fields are gone
_UNUSED_AFTER_TAKES = 256  # a free buffer that so many requests passed over is not needed
_RETURN_GRACE_S = 0.01


class Pool:
    def __init__(self, wake: Callable[[], None], forget: Callable[[int], None]) -> None:
        self.returns = Returns(wake)
        self.free_bytes = 0
        self._forget = forget
        self._numbers = itertools.count()
        self._buffers: dict[int, Buffer] = {}  # all that hold a descriptor
        self._free: dict[Buffer, int] = {}  # oldest first -> the count of takes when it came back
        self._lent: dict[Buffer, int] = {}  # oldest first -> its batch's number
        self._takes = 0
        self._lent_at = 0.0
        self._most = max(8, min(256, resources.descriptor_limit() // 8))

    @property
    def crowded(self) -> bool:
        """Whether batches in flight hold as many descriptors as they should."""
        return len(self._buffers) - len(self._free) - len(self._lent) >= self._most

    def price(self, size: int) -> int:
        """The size of the buffer that ``take`` would give."""
        found = self._fit(size)
        return found.size if found else shm.whole_pages(size)

    def take(self, size: int) -> Claim:
        self._takes += 1
        buffer = self._fit(size)
        if buffer is None:
            self.trim(self.free_bytes - size)  # those that do not fit make room
            return self.adopt(shm.create(shm.whole_pages(size)))
        self._unfree(buffer)
        return Claim(buffer, self.returns)

    def adopt(self, file: io.FileIO) -> Claim:
        buffer = Buffer(next(self._numbers), file)
        self._buffers[buffer.number] = buffer
        return Claim(buffer, self.returns)

    def expected_by(self, size: int) -> float:
        """Until when a buffer of this size is worth waiting for.

        A training loop drops one batch just after it receives the next. Waiting that moment saves a buffer.
        """
        if len(set(self._lent.values())) != 2 or self._fit(size) or not _fits(next(iter(self._lent)), size):
            return 0.0
        return self._lent_at + _RETURN_GRACE_S

    def collect(self, now: float) -> None:
        """Take in what came back, and let go of what the consumer keeps."""
        events = self.returns.events
        while events:
            buffer, batch = events.popleft()
            if buffer.disowned:
                buffer.free_unleased()
            elif batch:
                self._lent[buffer], self._lent_at = batch, now
            elif buffer.exclusive:
                self._lent.pop(buffer, None)
                self._free[buffer] = self._takes
                self.free_bytes += buffer.size
            else:
                self._disown(buffer)
        for buffer, batch in list(self._lent.items()):
            whole = len(buffer.leases) == buffer.leases_made
            patience = _KEPT_AFTER_BATCHES if whole else _PARTLY_KEPT_AFTER_BATCHES
            if self.returns.batches - batch > patience or len(self._lent) > self._most:
                self._disown(buffer)

    def trim(self, most_bytes: int) -> None:
        """Release the oldest free buffers until the rest take at most ``most_bytes``."""
        while self._free:
            buffer, since = next(iter(self._free.items()))
            unused = self._takes - since > _UNUSED_AFTER_TAKES or len(self._free) > self._most
            if self.free_bytes <= most_bytes and not unused:
                return
            self._disown(buffer)

    def release(self) -> int:
        """Let go of every buffer, and return the bytes that this frees. No worker may be writing."""
        self.collect(0.0)
        freed = self.free_bytes
        for buffer in list(self._buffers.values()):
            self._disown(buffer)
        self.collect(0.0)
        return freed

    def _fit(self, size: int) -> Buffer | None:
        return next((buffer for buffer in reversed(self._free) if _fits(buffer, size)), None)

    def _unfree(self, buffer: Buffer) -> None:
        del self._free[buffer]
        self.free_bytes -= buffer.size

    def _disown(self, buffer: Buffer) -> None:
        buffer.disowned = True
        if buffer in self._free:
            self._unfree(buffer)
            buffer.free_unleased()
        elif self._lent.pop(buffer, None):
            buffer.free_unleased()
        del self._buffers[buffer.number]
        buffer.file.close()
        self._forget(buffer.number)


def _fits(buffer: Buffer, size: int) -> bool:
    return size <= buffer.size <= shm.whole_pages(size + size // 2)
