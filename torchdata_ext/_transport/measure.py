"""A quick estimate of the bytes that an item holds.

It depends on the item's value alone, because ``bounded_shuffle`` must judge an item alike in every process
and on a replay. ``sys.getsizeof`` does not: it sees how a list or a dict grew, and what a string has cached.
"""

import array
import functools
import io
import pathlib
import sys
import types
import weakref
from collections import ChainMap, deque
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torchdata_ext._compat import torch_compat

_DEEPEST = 16
_SMALL = frozenset({int, float, bool, type(None)})
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType, Dataset)  # no part of any one item

# What CPython takes beside the data, roughly.
_SMALL_BYTES = 32
_OBJECT_BYTES = 56
_POINTER_BYTES = 8
_ENTRY_BYTES = 48
_ARRAY_BYTES = 128
_TENSOR_BYTES = 384

_layouts: weakref.WeakKeyDictionary[type, tuple[list[str], set[str]]] = weakref.WeakKeyDictionary()


def size_of(item: Any) -> int:
    """Count the visible bytes of arrays, tensors, pictures and strings, through containers and attributes."""
    return _size(item, 0, {}, None)


def added_size(item: Any, held: Container[int] = ()) -> int:
    """As ``size_of``, without the repeats of an expanded tensor, or the objects whose ids are in ``held``."""
    return _size(item, 0, {}, held)


def _size(item: Any, depth: int, seen: dict[int, object], held: Container[int] | None) -> int:
    cls = type(item)
    if cls in _SMALL or (held and id(item) in held):
        return _SMALL_BYTES
    if held is not None and cls is torch.Tensor and item.layout is torch.strided and not item.is_nested:
        size = item.numel() * item.element_size()
        return _TENSOR_BYTES + (size if item.is_contiguous() else min(size, item.untyped_storage().nbytes()))
    if cls is np.ndarray and not item.dtype.hasobject:
        return _ARRAY_BYTES + item.nbytes
    children: Any
    if isinstance(item, (dict, types.MappingProxyType)):
        children, each = item.values(), _ENTRY_BYTES
    elif isinstance(item, (list, tuple, set, frozenset, deque)):
        children, each = item, _POINTER_BYTES
    elif isinstance(item, np.ndarray) and item.dtype == object:
        children, each = item.ravel(), _POINTER_BYTES
    elif (size := _leaf_size(item)) is not None:
        return size
    else:
        children, each = _attributes(item), _ENTRY_BYTES
    if depth >= _DEEPEST or id(item) in seen:
        return _OBJECT_BYTES
    seen[id(item)] = item
    total = _OBJECT_BYTES + each * len(children)
    for child in children:
        total += _SMALL_BYTES if type(child) in _SMALL else _size(child, depth + 1, seen, held)
    return total


def _leaf_size(item: Any) -> int | None:
    cls = type(item)
    if isinstance(item, str):
        return _OBJECT_BYTES + len(item) * (1 if item.isascii() else 4)
    if isinstance(item, torch.Tensor):
        return _TENSOR_BYTES + _tensor_size(item)
    if isinstance(item, (bytes, bytearray)):
        return _OBJECT_BYTES + len(item)
    if isinstance(item, np.generic):
        return _SMALL_BYTES + item.nbytes
    if isinstance(item, array.array):
        return _OBJECT_BYTES + len(item) * item.itemsize
    if isinstance(item, pathlib.PurePath):
        return _ARRAY_BYTES + 2 * len(str(item))
    if isinstance(item, _SHARED):
        return _POINTER_BYTES
    if isinstance(item, (io.BytesIO, io.StringIO)) and not item.closed:
        return _ARRAY_BYTES + len(item.getvalue())
    if isinstance(item, io.IOBase):
        return io.DEFAULT_BUFFER_SIZE
    if hasattr(cls, "getbands") and hasattr(cls, "width"):  # a Pillow image
        return _TENSOR_BYTES + item.width * item.height * (1 if item.mode in ("1", "L", "P") else 4)
    if hasattr(cls, "planes") and cls.__module__.startswith("av."):  # a PyAV frame
        return _TENSOR_BYTES + sum(plane.buffer_size for plane in item.planes)
    if hasattr(cls, "nbytes") and isinstance(size := getattr(item, "nbytes", None), int):
        return _ARRAY_BYTES + size
    if cls.__sizeof__ is not object.__sizeof__:  # it knows best, as a data frame does
        return sys.getsizeof(item)
    return None


def _tensor_size(tensor: torch.Tensor) -> int:
    if tensor.layout is not torch.strided and (parts := torch_compat.sparse_parts(tensor)):
        return sum(map(_tensor_size, parts))
    return tensor.numel() * tensor.element_size()


def _attributes(item: Any) -> list[Any]:
    """Without cached properties, which one process may have filled in and another not."""
    cls = type(item)
    if cls not in _layouts:
        members = ChainMap(*(dict(vars(base)) for base in cls.__mro__)).items()
        slotted = any("__slots__" in vars(base) for base in cls.__mro__)
        _layouts[cls] = (
            [name for name, value in members if slotted and type(value) is types.MemberDescriptorType],
            {name for name, value in members if isinstance(value, functools.cached_property)},
        )
    slots, cached = _layouts[cls]
    values = [value for name, value in getattr(item, "__dict__", {}).items() if name not in cached]
    return values + [getattr(item, name, None) for name in slots]
