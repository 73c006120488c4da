"""Shared buffers in the loader's process, and who may touch them when.

Ownership is reference counting, so no order of events can reuse a buffer that somebody still uses:

    view --> lease (one for each large field) --> Claim --> Buffer
    a batch that is loading or waiting ---------> Claim

When its Claim dies, a buffer goes back to the pool. A buffer that the consumer keeps is *disowned*: the
pool closes its descriptor and forgets it, and each field's pages are freed when its lease ends.

A forked process, such as another loader's worker, inherits the views that are alive. Such a buffer is never
reused or emptied; the kernel frees it when the last process unmaps it.

Finalizers run on any thread at any moment. They take no lock and only append to ``Returns.events``.
"""

from __future__ import annotations

import io
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from torchdata_ext._system import forks, shm

COPY_BELOW_BYTES = 64 << 10  # a smaller field is copied out, so that keeping it pins nothing
_MOST_LENT = 16_000  # beyond this many kept buffers fields are copied: Linux allows 65,530 mappings

_lent: set[int] = set()


def _on_death(obj: object, callback: Callable[..., object], *args: Any) -> None:
    weakref.finalize(obj, callback, *args).atexit = False  # type: ignore[misc]


class Buffer:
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
            _lent.add(self.mapping.address)
        lease = shm.Exporter(self.mapping.address + offset, size, claim)
        self.leases[offset] = size
        self.leases_made += 1
        _on_death(lease, self._end_lease, offset, claim)
        return np.asarray(lease)

    def _end_lease(self, offset: int, claim: Claim) -> None:
        # Holding the claim makes it die later, also when the cycle collector takes both at once.
        size = self.leases.pop(offset)
        if self.disowned and self.exclusive:
            self.mapping.punch(offset, shm.whole_pages(size))

    def end_claim(self) -> None:
        _lent.discard(self.mapping.address)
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

    def close(self) -> None:
        """In a forked child: let go of all but the views that it inherited."""
        self.file.close()
        if self._forks is None:
            self.mapping.unmap()


class Returns:
    """What other threads tell the pool: ``(buffer, batch number)`` if lent, ``(buffer, 0)`` if free."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.events: deque[tuple[Buffer, int]] = deque()
        self.batches = 0
        self._wake = wake

    def opened(self, claims: Iterable[Claim]) -> None:
        """Record that a batch has been built from these claims and will take no further lease."""
        self.batches += 1
        for claim in claims:
            if claim.buffer.disowned:
                claim.buffer.free_unleased()
            elif claim.buffer.leases_made:
                self.events.append((claim.buffer, self.batches))

    def give_back(self, buffer: Buffer) -> None:
        buffer.end_claim()
        if not buffer.disowned:
            self.events.append((buffer, 0))
            self._wake()


class Claim:
    """The sole use of a buffer, for as long as this object lives."""

    def __init__(self, buffer: Buffer, returns: Returns) -> None:
        self.buffer = buffer
        _on_death(self, returns.give_back, buffer)

    def read(self, offset: int, size: int) -> np.ndarray:
        """Return bytes that stay as they are for as long as the array lives. ``offset`` starts a page."""
        if size < COPY_BELOW_BYTES or len(_lent) >= _MOST_LENT:
            return self.buffer.mapping.copy(offset, size)
        return self.buffer.lease(offset, size, self)
