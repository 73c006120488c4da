"""Default collation with one copy: each sample's arrays are written straight into a batch's rows.

A Layout is a sample's containers and the type and shape of each array in them. The other leaves are
*plain* (numbers, strings, containers of those); they travel in the message, and ``default_collate`` joins
them. That function treats each leaf on its own, so the result equals its result on whole samples.
"""

from __future__ import annotations

import functools
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext import _compat
from torchdata_ext._system import shm
from torchdata_ext._transport import codec
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES
from torchdata_ext._transport.measure import size_of

Read = Callable[[int, int], np.ndarray]  # offset, size -> bytes
_Split = Callable[[Any, list[Any], list[Any]], bool]  # value, arrays, plain -> whether it matches


class _Array(NamedTuple):
    dtype: torch.dtype
    numpy_dtype: np.dtype | None  # None for a tensor
    shape: tuple[int, ...]
    nbytes: int


class _Plain(NamedTuple):
    cls: type


class _Container(NamedTuple):
    cls: type
    keys: tuple[Any, ...] | None  # None for a sequence
    children: tuple[Any, ...]


class _NoLayout(Exception):
    pass


def describe(sample: object) -> bytes | None:
    """The layout of ``sample``, for ``layout``; None if it needs the general path."""
    try:
        return codec.dumps(_node(sample))
    except _NoLayout:
        return None


@functools.lru_cache(maxsize=16)
def layout(description: bytes) -> Layout:
    return Layout(pickle.loads(description))


def _node(value: Any) -> _Array | _Plain | _Container:
    cls = type(value)
    if cls in codec.ATOMS or isinstance(value, np.generic):
        return _Plain(cls)
    if cls is torch.Tensor and codec.is_dense(value) and not value.requires_grad:
        return _Array(value.dtype, None, tuple(value.shape), value.numel() * value.element_size())
    if cls in (np.ndarray, np.memmap):
        try:
            return _Array(
                torch.from_numpy(np.empty(0, value.dtype)).dtype, value.dtype, value.shape, value.nbytes
            )
        except (TypeError, ValueError):
            raise _NoLayout from None
    if cls in (dict, OrderedDict) and all(type(key) in (str, int) for key in value):
        keys, children = tuple(value), tuple(map(_node, value.values()))
    elif cls in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        keys, children = None, tuple(map(_node, value))
    else:
        raise _NoLayout
    return _Plain(cls) if all(isinstance(c, _Plain) for c in children) else _Container(cls, keys, children)


def _splitter(node: _Array | _Plain | _Container) -> _Split:
    if isinstance(node, _Plain):
        plain_cls = node.cls

        def split_plain(value: Any, arrays: list[Any], plain: list[Any]) -> bool:
            plain.append(value)
            return type(value) is plain_cls

        return split_plain
    if isinstance(node, _Array):
        dtype, numpy_dtype, shape, _ = node

        def split_array(value: Any, arrays: list[Any], plain: list[Any]) -> bool:
            arrays.append(value)
            return (
                type(value) in (np.ndarray, np.memmap) and value.shape == shape and value.dtype == numpy_dtype
            )

        def split_tensor(value: Any, arrays: list[Any], plain: list[Any]) -> bool:
            arrays.append(value)
            usable = type(value) is torch.Tensor and codec.is_dense(value) and not value.requires_grad
            return usable and value.dtype is dtype and value.shape == shape

        return split_tensor if numpy_dtype is None else split_array
    cls: Any = node.cls
    keys, parts = node.keys, [_splitter(child) for child in node.children]

    def split_container(value: Any, arrays: list[Any], plain: list[Any]) -> bool:
        if type(value) is not cls or (len(value) != len(parts) if keys is None else tuple(value) != keys):
            return False
        for split, child in zip(parts, value if keys is None else value.values()):  # noqa: B905
            if not split(child, arrays, plain):
                return False
        return True

    return split_container


def _leaves(node: Any) -> Iterator[_Array | _Plain]:
    if isinstance(node, _Container):
        for child in node.children:
            yield from _leaves(child)
    else:
        yield node


def _build(node: Any, arrays: Iterator[Any], plain: Iterator[Any], collated: bool) -> Any:
    if not isinstance(node, _Container):
        return next(arrays if isinstance(node, _Array) else plain)
    children = [_build(child, arrays, plain, collated) for child in node.children]
    if node.keys is not None:
        return node.cls(zip(node.keys, children, strict=True))
    if node.cls is list or (node.cls is tuple and collated):  # default_collate turns tuples into lists
        return children
    return tuple(children) if node.cls is tuple else node.cls(*children)


class Layout:
    def __init__(self, root: _Array | _Plain | _Container) -> None:
        self.root = root
        self.fields = [leaf for leaf in _leaves(root) if isinstance(leaf, _Array)]
        self.row_bytes = sum(field.nbytes for field in self.fields)
        self.split = _splitter(root)
        plain = [leaf.cls for leaf in _leaves(root) if isinstance(leaf, _Plain)]
        # What a sample takes outside the rows, if that cannot vary.
        self.plain_bytes = size_of([0] * len(plain)) if set(plain) <= {int, float, bool} else None
        self._spans: dict[int, list[tuple[int, int]]] = {}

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

    def batch(self, read: Read, plain_rows: Sequence[list[Any]]) -> Any:
        """The collated batch, given each row's plain leaves."""
        rows = len(plain_rows)
        tensors = (
            codec.tensor_over(read(start, size) if size else None, field.dtype, (rows, *field.shape))
            for field, (start, size) in zip(self.fields, self.spans(rows), strict=True)
        )
        return _build(self.root, tensors, map(_compat.collate, zip(*plain_rows, strict=True)), True)


class Rows:
    """A batch's rows in a worker."""

    def __init__(self, layout: Layout, rows: int, read: Read) -> None:
        self.layout = layout
        places = zip(layout.fields, layout.spans(rows), strict=True)
        self.large_fields = [
            (start, field.nbytes) for field, (start, size) in places if size >= COPY_BELOW_BYTES
        ]
        self._fields: list[Any] = []
        for field, (start, size) in zip(layout.fields, layout.spans(rows), strict=True):
            data, shape = read(start, size) if size else np.empty(0, np.uint8), (rows, *field.shape)
            if field.numpy_dtype is None:
                self._fields.append(codec.tensor_over(data, field.dtype, shape))
            else:
                self._fields.append(data.view(field.numpy_dtype).reshape(shape))

    def write(self, row: int, sample: Any) -> list[Any] | None:
        """Write the sample's arrays and return its plain leaves; None if it has another layout."""
        arrays: list[Any] = []
        plain: list[Any] = []
        if not self.layout.split(sample, arrays, plain):
            return None
        for field, array in zip(self._fields, arrays):  # noqa: B905
            field[row] = array
        return plain

    def sample(self, row: int, plain: list[Any]) -> Any:
        """Undo ``write``, for a batch that must take the general path after all."""
        return _build(self.layout.root, (field[row, ...] for field in self._fields), iter(plain), False)
