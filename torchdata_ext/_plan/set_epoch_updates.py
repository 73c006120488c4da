"""Carries the effect of the caller's ``set_epoch`` to the copies of an object that a loader runs.

The calls themselves are never seen. At each epoch's start, the object's attributes are compared with what
they were bound to before, and those that are bound to other plain data are sent.
"""

import contextlib
import enum
import io
import itertools
import os
import pickle
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS
from torchdata_ext._transport.memory_maps import MemoryMaps

_DATA_PACKAGES = {"array", "builtins", "collections", "datetime", "numpy", "pathlib", "random", "torch"}
_UNSET = object()
_numbers = itertools.count(1)


class Update(NamedTuple):
    """The latest value that the caller has bound one attribute to."""

    serial: int
    owner: int  # the token of a ``Watched``
    name: str
    data: bytes
    is_new: bool = False  # since the last epoch began


class _DataPickler(pickle.Pickler):
    """Refuses anything but plain data. A memory map goes by its path."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 5)
        self._maps = MemoryMaps()

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, (type, types.FunctionType, enum.Enum, tuple)):
            return NotImplemented
        is_code = issubclass(cls, (torch.nn.Module, torch.utils.data.Dataset))
        if is_code or cls.__module__.partition(".")[0] not in _DATA_PACKAGES:
            raise pickle.PicklingError
        if issubclass(cls, torch.Tensor) and obj.is_shared():  # a copy would no longer be, or is on a GPU
            raise pickle.PicklingError
        return self._maps.reduce(obj)


def _remembered(values: dict[str, Any]) -> dict[str, Callable[[], Any]]:
    """Weakly where Python allows it, so that an array which the caller drops is freed."""
    return {name: _reference(value) for name, value in values.items()}


def _reference(value: Any) -> Callable[[], Any]:
    try:
        weak = weakref.ref(value)
    except TypeError:
        return lambda: value
    return lambda: _UNSET if (alive := weak()) is None else alive


class Watched:
    """One object of the caller's that has ``set_epoch``, and what its attributes were last bound to."""

    def __init__(self, obj: object) -> None:
        self.obj, self.token, self.pid = obj, next(_numbers), os.getpid()
        self._seen = _remembered(attributes(obj))
        self._updates: dict[str, Update] = {}
        _by_token[self.token] = self

    def updates(self) -> Iterable[Update]:
        """All since this began to watch, so that they also serve a worker that starts later."""
        before, now = self._seen, attributes(self.obj)
        self._seen = _remembered(now)
        for name, value in now.items():
            old = before[name]() if name in before else _UNSET
            if old is value or (type(old) is type(value) in ATOMS and old == value):
                continue
            with contextlib.suppress(Exception):
                _DataPickler(file := io.BytesIO()).dump(value)
                self._updates[name] = Update(next(_numbers), self.token, name, file.getvalue())
        return self._updates.values()


_by_token: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
_originals: dict[int, Watched] = {}  # by the id of a pipe's copy


def copied(original: object, copy: object) -> None:
    """Have later changes to a pipe reach the copy of it that a loader runs."""
    if hasattr(type(original), "set_epoch"):
        _originals[id(copy)] = _originals.get(id(original)) or Watched(original)
        weakref.finalize(copy, _originals.pop, id(copy), None).atexit = False  # type: ignore[misc]


class Sender:
    """The calling process's side, for one set of workers."""

    def __init__(self) -> None:
        self._watched: dict[int, Watched] = {}
        self._sent = 0

    def watch(self, objects: Iterable[object]) -> list[tuple[int, Any]]:
        """Return each with its token, for a ``Receiver``."""
        found = []
        for obj in objects:
            watched = _originals.get(id(obj)) or self._watched.get(id(obj)) or Watched(obj)
            self._watched[id(watched.obj)] = watched
            found.append((watched.token, obj))
        return found

    def updates(self) -> tuple[Update, ...]:
        found = sorted(update for watched in self._watched.values() for update in watched.updates())
        sent, self._sent = self._sent, next(_numbers)
        return tuple(update._replace(is_new=update.serial > sent) for update in found)


class Receiver:
    """The side of whichever process runs the objects, or copies of them."""

    def __init__(self, objects: list[tuple[int, Any]]) -> None:
        self._objects, self._applied = objects, 0

    def apply(self, updates: Iterable[Update], again: bool = False) -> bool:
        """Make those that the objects lack, or with ``again`` this epoch's. Say whether there were any."""
        due = [update for update in updates if (update.is_new if again else update.serial > self._applied)]
        for update, (token, obj) in itertools.product(due, self._objects):
            if update.owner == token and (again or not _is_original(token, obj)):
                object.__setattr__(obj, update.name, pickle.loads(update.data))
            self._applied = max(self._applied, update.serial)
        return bool(due)


def _is_original(token: int, obj: object) -> bool:
    watched = _by_token.get(token)
    return watched is not None and watched.obj is obj and watched.pid == os.getpid()
