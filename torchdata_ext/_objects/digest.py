"""Digests of what a stream gives, by which a replay is compared with what was delivered.

Checkpoints store them, so a digest depends on values alone, and how it is made must never change.
"""

import contextlib
import itertools
import marshal
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from torchdata_ext._compat import torch_compat
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS, is_dense

_WHOLE_BYTES = 32 << 10
_SAMPLED = 1024  # elements of a larger array or container
_GLANCED = 64
_MOST_CONTAINERS = 4096
_DEEPEST = 8
_MARSHAL_VERSION = 2  # later ones depend on reference counts and on interning
_NUMBERS = frozenset({int, float, bool, type(None)})


def digest(value: Any, objects: bool = True, most: int = _SAMPLED) -> int:
    """Of a sample of each large value. ``most`` elements count. Without ``objects``, only data does."""
    return _Digester(objects, most).add(value, 0, 0)


def glance(batch: Any) -> int:
    """Of a few elements of a batch that the user is about to get, which stays as it is."""
    return _Digester(False, _GLANCED, _as_array_untouched).add(batch, 0, 0)


def whole_digest(value: Any) -> int:
    """Of every byte, but for objects in sets, which may all refer to each other."""
    hasher, pending, seen = xxhash.xxh3_64(), [value], {}
    while pending:
        cls = type(value := pending.pop())
        if cls in ATOMS:
            hasher.update(value if cls is bytes else marshal.dumps(value, _MARSHAL_VERSION))
        elif issubclass(cls, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            hasher.update(repr(value.shape).encode())
            hasher.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        elif issubclass(cls, torch.Tensor):
            pending += [_as_array(value)] if is_dense(value) else torch_compat.sparse_parts(value)
        elif issubclass(cls, (set, frozenset)):  # their order differs between processes
            pending.append(sum(map(_of_member, value)))
        elif id(value) not in seen:
            seen[id(value)] = value
            children = _children(value, sys.maxsize, True) or _reduced(value)
            if set(map(type, children)) <= ATOMS:
                hasher.update(marshal.dumps(children, _MARSHAL_VERSION))
            else:
                pending += children
    return hasher.intdigest()


def _of_member(value: Any) -> int:
    return whole_digest(value) if type(value) in ATOMS else digest(value)


def _reduced(value: Any) -> list[Any]:
    """What an object without attributes, such as an Arrow table, would be pickled as."""
    if callable(value) or isinstance(value, (Dataset, BaseException, Iterator)):
        return []
    try:
        return list(value.__reduce_ex__(4)[1:3])
    except Exception:
        return []


def _sampled_but_for_ints(value: Any) -> int:
    return value if type(value) is int else digest(value)


def _whole_but_for_ints(value: Any) -> int:
    return value if type(value) is int else whole_digest(value)


# By the name that a checkpoint stores. The first two are those of format versions 1 and 2.
OF_RESULTS: dict[str, Callable[[Any], int]] = {
    "sampled": _sampled_but_for_ints,
    "torch": digest,
    "whole": _whole_but_for_ints,
}


class _Digester:
    def __init__(self, objects: bool, most: int, as_array: Callable[[Any], np.ndarray] | None = None) -> None:
        self._objects, self._most, self._containers = objects, most, 0
        self._as_array = as_array or _as_array

    def add(self, value: Any, crc: int, depth: int) -> int:
        cls = type(value)
        if cls is str or cls is bytes:
            part = value[:: 1 + len(value) // _WHOLE_BYTES]
            return zlib.crc32(part if cls is bytes else part.encode(errors="replace"), crc + len(value))
        if cls in ATOMS:
            return zlib.crc32(hex(value).encode() if cls is int else repr(value).encode(), crc)
        if issubclass(cls, torch.Tensor):
            value = self._as_array(value)
        if isinstance(value, (np.ndarray, np.generic)) and not value.dtype.hasobject:
            return _add_array(np.asarray(value), crc, self._most)
        self._containers += 1
        if depth >= _DEEPEST or self._containers > _MOST_CONTAINERS:
            return crc
        if issubclass(cls, (set, frozenset)):  # their order differs between processes
            return crc ^ sum(self.add(one, 0, depth + 1) for one in value if len(value) <= self._most) % 2**32
        children = _children(value, self._most, self._objects)
        if set(map(type, children)) <= _NUMBERS:
            with contextlib.suppress(ValueError):  # for an int of very many digits
                return zlib.crc32(repr(children).encode(), crc)
        for child in children:
            crc = self.add(child, crc, depth + 1)
        return crc


def _children(value: Any, most: int, objects: bool) -> list[Any]:
    cls = type(value)
    if issubclass(cls, np.ndarray):
        return [value.size, *value.flat[:: 1 + value.size // most]]
    if issubclass(cls, (list, tuple)):
        base: Any = list if issubclass(cls, list) else tuple  # a subclass may index in its own way
        length = base.__len__(value)
        return [length, *base.__getitem__(value, slice(None, None, 1 + length // most))]
    if issubclass(cls, deque):
        return [len(value), *itertools.islice(value, most)]
    if issubclass(cls, dict):
        entries = itertools.islice(dict.items(value), most)
        return [dict.__len__(value), *itertools.chain.from_iterable(entries)]
    if not objects or callable(value) or issubclass(cls, (Dataset, BaseException)):
        return []
    if issubclass(cls, (bytearray, memoryview)):
        return [bytes(value)]
    if issubclass(cls, os.PathLike):
        return [os.fspath(value)]
    if hasattr(cls, "getbands") and hasattr(cls, "tobytes"):  # a Pillow image
        with contextlib.suppress(OSError, ValueError):
            return [value.tobytes()]
    return list(attributes(value).values())


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    if not is_dense(tensor):
        return np.empty(0)
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):  # a type that NumPy lacks
        return tensor.float().numpy(force=True) if tensor.dtype is torch.bfloat16 else np.empty(0)


def _as_array_untouched(tensor: torch.Tensor) -> np.ndarray:
    """After ``numpy()``, a tensor could never be resized. One on a device is not waited for."""
    with contextlib.suppress(TypeError, RuntimeError, BufferError):
        if type(tensor) is torch.Tensor and tensor.is_cpu:
            # Torch 2.0 cannot export booleans, and never frees a tensor that it has failed to export.
            return np.from_dlpack(tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor.detach())
    return np.empty(0)


def _add_array(array: np.ndarray, crc: int, most: int) -> int:
    if array.nbytes <= _WHOLE_BYTES:
        return zlib.crc32(array.tobytes(), crc + array.size)
    # The start of each row is where a sample that is mostly padding differs from the next.
    row = array.size // max(1, array.shape[0] if array.ndim else 1)
    for step in (row * (1 + array.size // row // most), array.size // most | 1):
        crc = zlib.crc32(array.flat[::step].tobytes(), crc + array.size)
    return crc
