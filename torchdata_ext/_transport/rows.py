"""Default collation with one copy: each sample's arrays are written straight into a batch's rows.

A Layout is a sample's containers and the type and shape of each array in them. The other leaves are
*plain* (numbers, strings, containers of those); they travel in the message, and ``default_collate`` joins
them. That function treats each leaf on its own, so the result equals its result on whole samples.
"""

from __future__ import annotations

import functools
import math
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat import torch_compat
from torchdata_ext._system import shm
from torchdata_ext._transport import codec, structure
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.measure import size_of

ReadRange = Callable[[int, int], np.ndarray]  # offset, size -> bytes


def describe(sample: object) -> bytes | None:
    """The layout of ``sample``, for ``layout``; None if it needs the general path."""
    try:
        return codec.dumps(structure.of(sample))
    except structure.Unstructured:
        return None


@functools.lru_cache(maxsize=16)
def layout(description: bytes) -> Layout:
    return Layout(pickle.loads(description))


class Layout:
    """Where the fields of samples of one structure lie in a batch."""

    def __init__(self, root: structure.Node) -> None:
        self.root = root
        leaves = list(structure.leaves(root))
        self.fields = [leaf for leaf, _ in leaves if isinstance(leaf, structure.Array)]
        self.row_bytes = sum(field.nbytes for field in self.fields)
        plain = [(leaf.cls, into) for leaf, into in leaves if isinstance(leaf, structure.Plain)]
        only_numbers = all(cls in (int, float, bool) for cls, _ in plain)
        # What a sample takes outside the rows, if that cannot vary.
        self.plain_bytes = size_of([0] * len(plain)) if only_numbers else None
        self._collators = [(_collate_ints if c is int else torch_compat.collate, into) for c, into in plain]
        self._spans: dict[int, list[tuple[int, int]]] = {}

    @functools.cached_property
    def write(self) -> structure.Write:
        return structure.writer(self.root)

    def spans(self, rows: int) -> list[tuple[int, int]]:
        """Where each field of a batch lies. A field that will be leased has its pages to itself."""
        if rows in self._spans:
            return self._spans[rows]
        spans, end = [], 0
        for field in self.fields:
            size = rows * field.nbytes
            start = shm.whole_pages(end) if size >= COPY_BELOW_BYTES else math.ceil(end / 64) * 64
            end = start + (shm.whole_pages(size) if size >= COPY_BELOW_BYTES else size)
            spans.append((start, size))
        self._spans[rows] = spans
        return spans

    def size(self, rows: int) -> int:
        return max((start + size for start, size in self.spans(rows) if size), default=0)

    def batch(self, read: ReadRange, plain_rows: Sequence[list[Any]]) -> Any:
        """The collated batch, given each row's plain leaves."""
        rows = len(plain_rows)
        tensors = (
            codec.tensor_over(read(start, size) if size else None, field.dtype, (rows, *field.shape))
            for field, (start, size) in zip(self.fields, self.spans(rows), strict=True)
        )
        plain = zip(self._collators, zip(*plain_rows, strict=True), strict=True)
        columns = [collate(gather(column)) for (collate, gather), column in plain]
        return structure.build(self.root, tensors, iter(columns), True)


def _collate_ints(column: Sequence[int]) -> Any:
    """Labels and indices. ``torch.tensor`` takes several times as long."""
    try:
        return torch.from_numpy(np.array(column, np.int64))
    except OverflowError:
        return torch_compat.collate(column)


class Rows:
    """Writable views of one batch's rows."""

    def __init__(self, layout: Layout, rows: int, read: ReadRange) -> None:
        self.layout = layout
        self.large_fields: list[tuple[int, int]] = []  # where each starts, and the bytes of one row
        self.fields: list[Any] = []
        for field, (start, size) in zip(layout.fields, layout.spans(rows), strict=True):
            if size >= COPY_BELOW_BYTES:
                self.large_fields.append((start, field.nbytes))
            data = read(start, size) if size else np.empty(0, np.uint8)
            shape = rows, *field.shape
            if field.numpy_dtype is None:
                self.fields.append(codec.tensor_over(data, field.dtype, shape))
            else:
                self.fields.append(data.view(field.numpy_dtype.str).reshape(shape))
        # write(row, sample) returns the sample's plain leaves, or None if it has another layout.
        self.write = functools.partial(layout.write, self.fields)

    def sample(self, row: int, plain: list[Any]) -> Any:
        """Undo ``write``, for a batch that must take the general path after all."""
        return structure.build(self.layout.root, (f[row, ...] for f in self.fields), iter(plain), False)
