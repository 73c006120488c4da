"""Packed objects placed in shared buffers: the general path, for anything that pickles."""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext._system import shm
from torchdata_ext._transport.codec import Packed

NO_BUFFER = -1  # all is in the message
NEW_BUFFER = -2  # the range was too small, so the worker made a buffer and sent it with the message

Read = Callable[[int, int, int], np.ndarray]  # buffer, offset, size -> bytes


class BufferRange(NamedTuple):
    """A range of a buffer that one task may write. The task owns it until its reply."""

    buffer: int
    offset: int
    size: int


class Payload(NamedTuple):
    """A pickled object in a reply: its stream, and where its large arrays lie in a shared buffer."""

    stream: bytes  # empty when the pickle is the last span
    buffer: int
    spans: list[tuple[int, int]]

    @property
    def nbytes(self) -> int:
        return len(self.stream) + sum(size for _, size in self.spans)

    @property
    def extent(self) -> int:
        """The bytes that it takes, with each span in whole pages."""
        return len(self.stream) + sum(shm.whole_pages(size) for _, size in self.spans)

    def open(self, read: Read) -> Any:
        arrays = [read(self.buffer, offset, size) for offset, size in self.spans]
        return pickle.loads(self.stream or arrays.pop().data, buffers=arrays)


def extent(packed: Packed) -> int:
    return len(packed.stream) + sum(shm.whole_pages(len(array)) for array in packed.arrays)
