"""The life of a shared buffer: it is created, claimed for a batch, lent to views, and reused or freed.

Ownership is reference counting, so no order of events can reuse a buffer that somebody still uses:

    view --> lease (one for each large field) --> Claim --> Buffer
    a batch that is loading or waiting ---------> Claim

When its Claim dies, a buffer goes back to the pool. A buffer that the consumer keeps is *disowned*: the
pool closes its descriptor and forgets it, and each field's pages are freed when its lease ends.

A forked process, such as another loader's worker, inherits the views that are alive. Such a buffer is never
reused or emptied; the kernel frees it when the last process unmaps it.

Finalizers run on any thread at any moment. They take no lock and only append to ``ReturnQueue.events``.
"""

from __future__ import annotations

import io
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from torchdata_ext._system import forks, resources, shm

COPY_BELOW_BYTES = 64 << 10  # a smaller field is copied out, so that keeping it pins nothing
_MOST_LENT = 16_000  # beyond this many kept buffers fields are copied: Linux allows 65,530 mappings
_MOST_MARKED = 1_000  # in a forked child, where a mark may split a mapping
_KEPT_AFTER_BATCHES = 16  # a batch that outlives this many later ones is being kept
_PARTLY_KEPT_AFTER_BATCHES = 2  # the same, once some of its fields are gone
_UNUSED_AFTER_TAKES = 256  # a free buffer that so many requests passed over is not needed
_RETURN_GRACE_S = 0.01

_lent: dict[int, dict[int, int]] = {}  # the leases of all pools' buffers that have one, by address


def lent_bytes() -> int:
    """Of the delivered batches that this process still holds."""
    return sum(sum(leases.copy().values()) for leases in _lent.copy().values())


def create_file(size: int) -> io.FileIO:
    """The memory of a new buffer. A worker whose result fits nowhere makes one, and the pool adopts it."""
    return shm.create(shm.whole_pages(size))


class Buffer:
    """One shared file, mapped into the loader's process. The pool owns it until it is disowned."""

    def __init__(self, number: int, file: io.FileIO) -> None:
        self.number = number
        self.file = file
        self.mapping = shm.Mapping(file)
        self.size = self.mapping.size
        self.leases: dict[int, int] = {}  # offset -> size
        self.leases_made = 0
        self.disowned = False
        self._pid = os.getpid()
        self._forks: int | None = None  # the count of forks when it was lent
        forks.private(self)

    @property
    def exclusive(self) -> bool:
        """Whether no other process can hold a view that was made here."""
        return self._pid == os.getpid() and self._forks in (None, forks.count())

    def lease(self, offset: int, size: int, claim: Claim) -> np.ndarray:
        if self._forks is None:
            self._forks = forks.count()
            _lent[self.mapping.address] = self.leases
        lease = shm.Exporter(self.mapping.address + offset, size, claim)
        self.leases[offset] = size
        self.leases_made += 1
        shm.on_death(lease, self._end_lease, offset, claim)
        return np.asarray(lease)

    def _end_lease(self, offset: int, claim: Claim) -> None:
        # Holding the claim makes it die later, also when the cycle collector takes both at once.
        size = self.leases.pop(offset)
        if self.disowned and self.exclusive:
            self.mapping.punch(offset, shm.whole_pages(size))

    def end_claim(self) -> None:
        _lent.pop(self.mapping.address, None)
        if self.exclusive:
            self._forks, self.leases_made = None, 0
            if self.disowned:
                self.free_unleased()

    def free_unleased(self) -> None:
        """Free every page outside a lease. No lease may be made afterwards."""
        if not self.exclusive:
            return
        start = 0
        for offset, size in [*sorted(self.leases.copy().items()), (self.size, 0)]:
            self.mapping.punch(start, offset - start)
            start = offset + shm.whole_pages(size)

    def show_leases(self) -> None:
        """Without a descriptor, pages that nobody has read would show in no figure of any process.

        No lease may be freed meanwhile, since reading a freed page would bring it back.
        """
        for offset, size in self.leases.copy().items():
            self.mapping.make_resident(offset, size)

    def close(self) -> None:
        """In a forked child: let go of all but the views that it inherited."""
        self.file.close()
        if self._forks is None:
            self.mapping.unmap()
        elif len(_lent) <= _MOST_MARKED:  # it may come to hold them alone, without ever reading them
            for offset, size in self.leases.copy().items():
                self.mapping.mark_as_inherited(offset, size)


class ReturnQueue:
    """What other threads tell a pool: ``(buffer, batch number)`` if lent, ``(buffer, 0)`` if free."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.events: deque[tuple[Buffer, int]] = deque()
        self.batches = 0
        self._wake = wake

    def opened(self, claims: Iterable[Claim]) -> None:
        """Record that a batch has been built from these claims and will take no further lease."""
        self.batches += 1
        for claim in claims:
            if claim.buffer.disowned:
                claim.buffer.show_leases()
                claim.buffer.free_unleased()
            elif claim.buffer.leases_made:
                self.events.append((claim.buffer, self.batches))

    def give_back(self, buffer: Buffer) -> None:
        buffer.end_claim()
        if not buffer.disowned:
            self.events.append((buffer, 0))
            self._wake()


class Claim:
    """The sole use of a buffer, held by a batch in flight and then by the views of that batch."""

    def __init__(self, buffer: Buffer, returns: ReturnQueue) -> None:
        self.buffer = buffer
        shm.on_death(self, returns.give_back, buffer)

    def read(self, offset: int, size: int) -> np.ndarray:
        """Return bytes that stay as they are for as long as the array lives. ``offset`` starts a page."""
        if size < COPY_BELOW_BYTES or len(_lent) >= _MOST_LENT:
            return self.buffer.mapping.copy(offset, size)
        return self.buffer.lease(offset, size, self)


class BufferPool:
    """The buffers of one loader. Only the scheduler's thread uses it; others write to ``returns``."""

    def __init__(self, wake: Callable[[], None], forget: Callable[[int], None]) -> None:
        self.returns = ReturnQueue(wake)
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
            return self.adopt(create_file(size))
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
        buffer.show_leases()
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
