"""A worker's side of the shared buffers: it maps them, and writes only to the ranges that its task names."""

import dataclasses
import functools
import io
import math

import numpy as np

from torchdata_ext._system import shm
from torchdata_ext._transport import rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES, create_file
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.codec import Packed
from torchdata_ext._transport.delivery import RowBuffer
from torchdata_ext._transport.payloads import NEW_BUFFER, NO_BUFFER, BufferRange, Payload

_LONGEST_BACK_OFF = 12  # doublings


@dataclasses.dataclass(slots=True)
class _Attached:
    """One buffer, with what has been done to make writing to it quick."""

    mapping: shm.Mapping
    warm: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    huge: set[int] = dataclasses.field(default_factory=set)  # the huge pages that have been asked for


class WorkerBuffers:
    def __init__(self) -> None:
        self._mapped: dict[int, _Attached] = {}
        self._refusals = self._pause = 0  # huge pages refused in a row, and how many not to ask for
        self._rows: dict[int, tuple[tuple[bytes, int], rows.Rows]] = {}  # the latest views of each buffer

    def attach(self, number: int, file: io.FileIO) -> None:
        with file:
            self._mapped[number] = _Attached(shm.Mapping(file))

    def forget(self, number: int) -> None:
        del self._mapped[number]
        self._rows.pop(number, None)

    def rows_of(self, target: RowBuffer, size: int) -> rows.Rows:
        """A batch's rows in a buffer. They are kept for the buffer's next use."""
        kept = self._rows.get(target.buffer)
        if kept is None or kept[0] != (target.layout, size):
            made = rows.Rows(rows.layout(target.layout), size, functools.partial(self.read, target.buffer))
            kept = self._rows[target.buffer] = (target.layout, size), made
        return kept[1]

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

    def _ask_for_huge_pages(self, mapped: _Attached, offset: int, size: int) -> None:
        """They are several times quicker to make, map and free. A refusal can be slow, so back off."""
        mapping, asked, huge = mapped.mapping, mapped.huge, shm.HUGE_PAGE
        if not huge:
            return
        end = min(math.ceil((offset + size) / huge), mapping.size // huge)
        for number in range(offset // huge, end):
            if number in asked:
                continue
            asked.add(number)
            if self._pause:
                self._pause -= 1
            else:
                self._refusals = 0 if mapping.make_huge(number) else self._refusals + 1
                self._pause = 2 ** min(self._refusals, _LONGEST_BACK_OFF) - 1

    def place(self, packed: Packed, space: BufferRange | None) -> tuple[Payload, Files]:
        """Copy ``packed`` into ``space``, or into a new buffer that is returned with the payload."""
        stream, parts = packed.stream, packed.arrays
        if len(stream) >= COPY_BELOW_BYTES:
            stream, parts = b"", [*parts, memoryview(stream)]
        if not parts:
            return Payload(stream, NO_BUFFER, []), []
        size = sum(shm.whole_pages(len(part)) for part in parts)
        if space is not None and size <= space.size:
            spans = _spans(parts, space.offset)
            self.prepare(space.buffer, space.offset, size)
            for part, span in zip(parts, spans, strict=True):
                self.read(space.buffer, *span).data[:] = part
            return Payload(stream, space.buffer, spans), []
        file, spans = create_file(size), _spans(parts, 0)
        for part, (offset, _) in zip(parts, spans, strict=True):
            shm.write(file, part, offset)
        return Payload(stream, NEW_BUFFER, spans), [file]


def _spans(parts: list[memoryview], offset: int) -> list[tuple[int, int]]:
    spans = []
    for part in parts:
        spans.append((offset, len(part)))
        offset += shm.whole_pages(len(part))
    return spans
