"""The large items of one entry. A channel passes them on as an open file, without reading them."""

from __future__ import annotations

import io
import os
import weakref
from typing import Any

import numpy as np

from torchdata_ext._system import forks, resources, shm

_alive: weakref.WeakSet[ItemFile] = weakref.WeakSet()


class ItemFile:
    """Only the process that creates one writes to it, and only before it is sent."""

    def __init__(self, file: io.FileIO) -> None:
        self.file = forks.private(file)
        shm.on_death(self, file.close)
        _alive.add(self)

    @staticmethod
    def create(data: bytes = b"") -> ItemFile:
        new = ItemFile(shm.create(0))
        new.append(data)
        return new

    def append(self, data: bytes | memoryview) -> tuple[int, int]:
        """Return the offset and the size."""
        offset = shm.size_of(self.file)
        shm.write(self.file, data, offset)
        return offset, len(data)

    def read(self, offset: int, size: int) -> np.ndarray:
        """A copy, so that a sample which is kept holds only its own bytes."""
        data, done = np.empty(size, np.uint8), 0
        while done < size:
            if not (count := os.preadv(self.file.fileno(), [data[done:].data], offset + done)):
                raise EOFError("A batch's items were cut short. Please report this.")
            done += count
        return data

    def __reduce__(self) -> tuple[Any, ...]:
        """Anywhere but on a channel, the bytes themselves travel."""
        return ItemFile.create, (self.read(0, shm.size_of(self.file)).tobytes(),)


def are_crowded(kept: int) -> bool:
    """Whether this process holds as many descriptors for such files as it should, beside so many."""
    count = len(_alive) - kept
    return count > 8 and count >= resources.descriptor_limit() // 16
