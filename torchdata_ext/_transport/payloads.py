"""Packed objects placed in shared buffers: the general path, for anything that pickles."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext._system import heap, shm
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.codec import Packed

NO_BUFFER = -1  # all is in the message
NEW_BUFFER = -2  # the room was too small, so the worker made a buffer and sent it with the message
_LONGEST_BACK_OFF = 12  # doublings

Read = Callable[[int, int, int], np.ndarray]  # buffer, offset, size -> bytes


class BufferRange(NamedTuple):
    """A range of a buffer that one task may write."""

    buffer: int
    offset: int
    size: int


class Payload(NamedTuple):
    stream: bytes  # empty when the pickle is the last span
    buffer: int
    spans: list[tuple[int, int]]

    @property
    def nbytes(self) -> int:
        return len(self.stream) + sum(size for _, size in self.spans)

    @property
    def extent(self) -> int:
        """The room that it takes."""
        return len(self.stream) + sum(shm.whole_pages(size) for _, size in self.spans)

    def open(self, read: Read) -> Any:
        arrays = [read(self.buffer, offset, size) for offset, size in self.spans]
        return pickle.loads(self.stream or arrays.pop().data, buffers=arrays)


def extent(packed: Packed) -> int:
    return len(packed.stream) + sum(shm.whole_pages(len(array)) for array in packed.arrays)


@dataclasses.dataclass(slots=True)
class _Mapped:
    mapping: shm.Mapping
    warm: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    huge: set[int] = dataclasses.field(default_factory=set)  # the huge pages that have been asked for


class WorkerBuffers:
    """The buffers that a worker has mapped."""

    def __init__(self) -> None:
        self._mapped: dict[int, _Mapped] = {}
        self._views: dict[int, dict[Any, Any]] = {NO_BUFFER: {}}
        self._refusals = self._pause = 0  # in a row; huge pages not to ask for
        self._sweeper = heap.Sweeper()  # each buffer's views are small objects that stay

    def attach(self, number: int, file: io.FileIO) -> None:
        with file:
            self._mapped[number], self._views[number] = _Mapped(shm.Mapping(file)), {}
        self._sweeper.note(len(self._mapped))

    def forget(self, number: int) -> None:
        del self._mapped[number], self._views[number]
        self._sweeper.note(len(self._mapped))

    def views(self, buffer: int) -> dict[Any, Any]:
        """A place for views of a buffer that are worth keeping. They go when it is forgotten."""
        return self._views[buffer]

    def read(self, buffer: int, offset: int, size: int) -> np.ndarray:
        return self._mapped[buffer].mapping.view(offset, size)

    def prepare(self, buffer: int, offset: int, size: int) -> None:
        """Get a range ready to be written."""
        mapped = self._mapped[buffer]
        if size >= COPY_BELOW_BYTES and (offset, size) not in mapped.warm:
            if len(mapped.warm) > 1024:
                mapped.warm.clear()
            mapped.warm.add((offset, size))
            self._ask_for_huge_pages(mapped, offset, size)
            mapped.mapping.populate(offset, size)

    def _ask_for_huge_pages(self, mapped: _Mapped, offset: int, size: int) -> None:
        """They are several times quicker to make, map and free. A refusal can be slow, so back off."""
        mapping, asked, huge = mapped.mapping, mapped.huge, shm.HUGE_PAGE
        if not huge:
            return
        for number in range(offset // huge, min(-(-(offset + size) // huge), mapping.size // huge)):
            if number in asked:
                continue
            asked.add(number)
            if self._pause:
                self._pause -= 1
            else:
                self._refusals = 0 if mapping.make_huge(number) else self._refusals + 1
                self._pause = 2 ** min(self._refusals, _LONGEST_BACK_OFF) - 1

    def place(self, packed: Packed, room: BufferRange | None) -> tuple[Payload, list[io.FileIO]]:
        """Copy ``packed`` into ``room``, or into a new buffer that is returned with the payload."""
        stream, parts = packed.stream, packed.arrays
        if len(stream) >= COPY_BELOW_BYTES:
            stream, parts = b"", [*parts, memoryview(stream)]
        if not parts:
            return Payload(stream, NO_BUFFER, []), []
        size = sum(shm.whole_pages(len(part)) for part in parts)
        if room is not None and size <= room.size:
            spans = _spans(parts, room.offset)
            self.prepare(room.buffer, room.offset, size)
            for part, span in zip(parts, spans, strict=True):
                self.read(room.buffer, *span).data[:] = part
            return Payload(stream, room.buffer, spans), []
        file, spans = shm.create(size), _spans(parts, 0)
        for part, (offset, _) in zip(parts, spans, strict=True):
            shm.write(file, part, offset)
        return Payload(stream, NEW_BUFFER, spans), [file]


def _spans(parts: list[memoryview], offset: int) -> list[tuple[int, int]]:
    spans = []
    for part in parts:
        spans.append((offset, len(part)))
        offset += shm.whole_pages(len(part))
    return spans
