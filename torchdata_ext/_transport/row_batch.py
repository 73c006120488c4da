"""Default collation of a whole batch in one worker, with the very result that torch's has.

Torch stacks samples once it has them all, and so sees what later loading has done to earlier ones. A sample
that nothing else refers to cannot change, so it goes into its row at once and is freed. Any other is kept,
and written at the end.
"""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat import torch_compat
from torchdata_ext._system import shm
from torchdata_ext._transport import codec, payloads, rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES, create_file
from torchdata_ext._transport.channel import Files, close_all
from torchdata_ext._transport.delivery import BatchSlice, RowBuffer
from torchdata_ext._transport.measure import size_of
from torchdata_ext._transport.worker_buffers import WorkerBuffers

_LEAST_ROW_BYTES = 8 << 10  # smaller samples are quicker to stack all at once
_KEPT_BYTES = 2 << 20  # a batch up to this keeps all its samples, which is quicker than checking each
_PREPARED_BYTES = 2 << 20


class RowBatch:
    def __init__(
        self, buffers: WorkerBuffers, layout: bytes, count: int, space: payloads.BufferRange | None
    ) -> None:
        """Without a ``space`` that fits, it makes a buffer, which travels with the reply."""
        self.layout, self._count = layout, count
        self.nbytes = rows.layout(layout).size(count)
        self.files: Files = []
        self._buffers, self._prepared = buffers, count  # the rows that need no preparing
        if space is not None and self.nbytes <= space.size:
            self._prepared = 0
            self._buffer, self._rows = space.buffer, buffers.rows_of(RowBuffer(layout, space.buffer), count)
        else:
            self._buffer, self.files = payloads.NEW_BUFFER, [create_file(self.nbytes)]
            self._rows = rows.Rows(rows.layout(layout), count, shm.Mapping(self.files[0]).view)
        self._plain: list[Any] = []  # for each row, the leaves that are no arrays
        self._kept: dict[int, Any] = {}
        self.part: BatchSlice | None = None  # once it is finished. Its payload names the buffer

    def fill(self, first: list[Any], rest: Iterator[Any]) -> bool:
        """Take all samples, and finish. False if they are too few, or differ in structure."""
        try:
            if self.nbytes <= _KEPT_BYTES:
                first += rest
            self._take(first)
            while taken := list(itertools.islice(rest, 1)):
                self._take(taken)
            return len(self._plain) == self._count and self._finish()
        except BaseException:
            self.close()
            raise

    def _take(self, samples: list[Any]) -> None:
        """Move the next samples out of this list."""
        unshared = self.nbytes > _KEPT_BYTES and _is_unshared(samples)
        for row, sample in enumerate(samples, len(self._plain)):
            if row >= self._prepared:
                self._prepare_from(row)
            self._plain.append(self._rows.write(row, sample) if unshared else None)
            if self._plain[row] is None:
                self._kept[row] = sample
        samples.clear()

    def _prepare_from(self, row: int) -> None:
        """A new buffer gets its pages a few rows at a time, so that a batch half loaded takes half."""
        count = min(self._count - row, 1 + _PREPARED_BYTES // self._rows.layout.row_bytes)
        for offset, each in self._rows.large_fields:
            self._buffers.prepare(self._buffer, offset + row * each, count * each)
        self._prepared = row + count

    def _finish(self) -> bool:
        for row, sample in self._kept.items():
            self._plain[row] = self._rows.write(row, sample)
            if self._plain[row] is None:
                return False
        payload = payloads.Payload(codec.dumps(self._plain), self._buffer, [])
        self.part, self._kept = BatchSlice(0, len(self._plain), payload, frozenset()), {}
        return True

    def values(self) -> list[Any]:
        """All that a finished batch holds."""
        return [self._rows.fields, self._plain]

    def samples(self) -> list[Any]:
        """Undo it all, for a batch that must take the general path."""
        self.close()
        kept = self._kept
        return [kept[n] if n in kept else self._rows.sample(n, plain) for n, plain in enumerate(self._plain)]

    def close(self) -> None:
        close_all(self.files)


def large_layout(sample: Any, count: int) -> tuple[bytes | None, int]:
    """The layout and the size of a batch of such samples, if its rows are worth a shared buffer."""
    if size_of(sample) < _LEAST_ROW_BYTES:  # far quicker than describing it
        return None, 0
    layout = rows.describe(sample)
    size = rows.layout(layout).size(count) if layout else 0
    return (layout, size) if size >= max(COPY_BELOW_BYTES, count * _LEAST_ROW_BYTES) else (None, 0)


def in_rows(
    buffers: WorkerBuffers, samples: list[Any], space: payloads.BufferRange | None
) -> RowBatch | None:
    """A finished batch of samples that are all there, if they are large and alike."""
    if (layout := large_layout(samples[0], len(samples))[0]) is None:
        return None
    batch = RowBatch(buffers, layout, len(samples), space)
    if batch.fill(samples.copy(), iter(())):
        return batch
    batch.close()
    return None


def _most_references(values: Iterable[Any]) -> int:
    return max((sys.getrefcount(value) for value in values if type(value) not in codec.ATOMS), default=0)


_ONE_OWNER = _most_references([object()])  # with the references that counting itself takes


def _is_unshared(values: Any, owners: int = 1) -> bool:
    """Whether only this container refers to its values, and only they to the memory of their arrays."""
    if _most_references(values) >= _ONE_OWNER + owners:
        return False
    return all(map(_owns_its_parts, values))


def _owns_its_parts(value: Any) -> bool:
    if type(value) in codec.ATOMS or isinstance(value, np.generic):
        return True
    if type(value) is np.ndarray:
        return value.flags.owndata if value.base is None else _is_unshared([value.base], owners=2)
    if type(value) is torch.Tensor:
        return torch_compat.owns_its_storage(value)
    if isinstance(value, (dict, list, tuple)):
        return _is_unshared(value.values() if isinstance(value, dict) else value)
    return False
