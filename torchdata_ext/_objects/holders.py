"""How much memory each attribute or variable holds, estimated from a sample of its elements."""

import contextlib
import gc
import itertools
import mmap
import sys
import time
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext._objects import places
from torchdata_ext._objects.object_scan import CONTAINERS, NotUserData, base_of
from torchdata_ext._objects.places import LRU_CACHE, Named
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS

LOOK_S = 0.05  # of CPU time
_MOST_NAMED, _NAMED_BYTES = 3, 8 << 20
_OBJECTS_FOR_EACH = 1024
_TENSOR_BYTES = 400  # beside its elements
_PIXEL_BYTES = 4  # as Pillow stores an image of several bands
_LARGEST_CACHE = 200_000  # entries, since a cache can only be listed whole


class Holder(NamedTuple):
    """Plain data about one name, summed over the objects of its class."""

    name: str
    kind: str  # the type of its value
    length: int | None
    bytes: int
    private_bytes: int  # on pages that no other process shares
    of_pipe: bool
    grown: int = 0  # bytes, since an earlier look


def measure(roots: Iterable[Named], private: Container[int] = ()) -> dict[str, Holder]:
    """``private`` tells by an address whether its page is."""
    deadline, sizer, found = time.thread_time() + LOOK_S, _Sizer(private), dict[str, Holder]()
    for place in places.data_places(roots):
        if time.thread_time() > deadline:
            break
        with contextlib.suppress(Exception):  # such as a tensor of a kind that has no size
            value = _cached(place.value) if type(place.value) is LRU_CACHE else place.value
            nbytes, private_bytes = sizer.size(value, place.count)
            new = Holder(place.name, type(place.value).__name__, _length(place.value), 0, 0, place.of_pipe)
            old = found.get(place.name, new)
            found[place.name] = (new if nbytes > old.bytes else old)._replace(
                bytes=old.bytes + nbytes, private_bytes=old.private_bytes + private_bytes
            )
    return found


def worth_naming(found: Iterable[Holder], nbytes: Callable[[Holder], int]) -> tuple[Holder, ...]:
    """The largest first."""
    large = (one for one in found if nbytes(one) >= _NAMED_BYTES)
    return tuple(sorted(large, key=nbytes, reverse=True)[:_MOST_NAMED])


def _length(value: Any) -> int | None:
    if type(value) is LRU_CACHE:
        return value.cache_info().currsize
    return places.length(value) if issubclass(type(value), CONTAINERS) else None


def _cached(function: Any) -> list[Any]:
    if function.cache_info().currsize > _LARGEST_CACHE:
        return []
    held = gc.get_referents(function)
    # A bounded cache refers to each key, result and link type, and a sample must not keep meeting one kind.
    return [[one for one in held if not callable(one)][start::2] for start in range(2)]


class _Sizer:
    def __init__(self, private: Container[int]) -> None:
        self._private, self._seen = private, dict[int, Any]()
        self._bytes = self._private_bytes = 0.0

    def size(self, value: Any, count: float) -> tuple[int, int]:
        self._bytes = self._private_bytes = 0.0
        self._add(value, count, _OBJECTS_FOR_EACH, 8)
        return int(self._bytes), int(self._private_bytes)

    def _count(self, address: int, nbytes: float) -> None:
        self._bytes += nbytes
        self._private_bytes += nbytes * (address in self._private)

    def _add(self, value: Any, count: float, budget: int, depth: int) -> None:
        """``value`` stands for ``count`` like it, and about ``budget`` objects may be looked at for it."""
        cls = type(value)
        if id(value) in self._seen or not depth or issubclass(cls, NotUserData):
            return
        self._seen[id(value)] = value
        total, parts = 0, list[Any]()
        most = max(1, min(places.SAMPLED, budget))
        if cls in ATOMS or cls is bytearray:
            self._count(id(value), count * sys.getsizeof(value))
        elif issubclass(cls, CONTAINERS):
            base = base_of(value)
            self._count(id(value), count * base.__sizeof__(value))
            some = places.elements(value, most)
            parts = [part for pair in some for part in (pair if base is dict else pair[1:])]
            total = places.length(value) * (2 if base is dict else 1)
        elif issubclass(cls, np.ndarray):
            if not _is_mapped(value):
                self._count(value.ctypes.data + value.nbytes // 2, count * value.nbytes)
            if value.dtype == object:
                total, parts = value.size, list(value.flat[:: -(-value.size // most) or 1])
        elif issubclass(cls, torch.Tensor):
            is_plain = value.is_cpu and value.layout is torch.strided
            nbytes = value.numel() * value.element_size() if is_plain else 0
            self._count(value.data_ptr() + nbytes // 2 if nbytes else id(value), count * nbytes)
            self._count(id(value), count * _TENSOR_BYTES)
        elif not places.is_code(value):
            own = attributes(value)
            self._count(id(value), count * (object.__sizeof__(value) + own.__sizeof__() * bool(own)))
            if cls.__module__.startswith("PIL.") and (own.get("_im") or own.get("im")) is not None:
                self._count(id(value), count * value.width * value.height * _pixel_bytes(value.mode))
            total, parts = len(own), list(itertools.islice(own.values(), most))
        for part in parts:
            self._add(part, count * total / len(parts), 2 * budget // (len(parts) + 1), depth - 1)


def _pixel_bytes(mode: str) -> int:
    return 1 if mode in ("1", "L", "P") else _PIXEL_BYTES


def _is_mapped(array: Any) -> bool:
    while isinstance(array, (np.ndarray, memoryview)):
        array = array.obj if type(array) is memoryview else array.base
    return isinstance(array, mmap.mmap)
