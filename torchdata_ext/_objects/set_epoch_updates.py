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
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchdata_ext._objects.digest import digest
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS
from torchdata_ext._transport.memory_maps import MemoryMaps

_DATA_PACKAGES = {"array", "builtins", "collections", "datetime", "numpy", "pathlib", "random", "torch"}
_UNSET = object()
_FEW = 32  # elements of a container, to tell whether it has changed
_numbers = itertools.count(1)


class Update(NamedTuple):
    """The latest value that the caller has bound one attribute to."""

    serial: int
    owner: int  # the token of a ``Watched``
    name: str
    data: bytes
    is_partial: bool = False  # the caller has also bound others, which cannot be sent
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


def _rebound(before: dict[str, Callable[[], Any]], now: dict[str, Any]) -> list[str]:
    def is_same(old: Any, new: Any) -> bool:
        return old is new or (type(old) is type(new) in ATOMS and old == new)

    return [name for name, value in now.items() if not (name in before and is_same(before[name](), value))]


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
        changed, sent = _rebound(before, now), {}
        for name in changed:
            with contextlib.suppress(Exception):
                _DataPickler(file := io.BytesIO()).dump(now[name])
                sent[name] = file.getvalue()
        for name, data in sent.items():
            self._updates[name] = Update(next(_numbers), self.token, name, data, len(sent) < len(changed))
        return self._updates.values()


_by_token: weakref.WeakValueDictionary[int, Watched] = weakref.WeakValueDictionary()
_originals: dict[int, Watched] = {}  # by the id of a pipe's copy


def copied(original: object, copy: object) -> None:
    """Have later changes to a pipe reach the copy of it that a loader runs."""
    if hasattr(type(original), "set_epoch"):
        _originals[id(copy)] = _originals.get(id(original)) or Watched(original)
        weakref.finalize(copy, _originals.pop, id(copy), None).atexit = False  # type: ignore[misc]


class UpdateSender:
    """The calling process's side, for one set of workers."""

    def __init__(self) -> None:
        self._watched: dict[int, Watched] = {}
        self._sent = 0

    def watch(self, objects: Iterable[object]) -> list[tuple[int, Any]]:
        """Return each with its token, for a ``UpdateReceiver``."""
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


class UpdateReceiver:
    """The side of whichever process runs the objects, or copies of them.

    What that process has made of an attribute must stay, as under torch, or it could give wrong items.
    """

    def __init__(self, objects: list[tuple[int, Any]]) -> None:
        self._objects, self._applied = objects, 0
        self._given = {token: _remembered(attributes(obj)) for token, obj in objects}
        self._set_up: set[tuple[int, str]] = set()

    @contextlib.contextmanager
    def watching_set_up(self) -> Iterator[None]:
        """Note what a ``worker_init_fn`` changes, as when it cuts a list down to the worker's share."""
        before = self._marks()
        yield
        self._set_up = {(token, name) for token, name, *_ in self._marks() - before}

    def _marks(self) -> set[tuple[int, str, int]]:
        pairs = ((token, attributes(obj)) for token, obj in self._objects)
        return {(token, name, digest(own[name], False, _FEW)) for token, own in pairs for name in own}

    def apply(self, updates: Sequence[Update], again: bool = False) -> bool:
        """Make those that the objects lack, or with ``again`` this epoch's. Say whether there were any."""
        due = [update for update in updates if (update.is_new if again else update.serial > self._applied)]
        left_alone = {update.owner for update in updates if (update.owner, update.name) in self._set_up}
        for update, (token, obj) in itertools.product(due, self._objects):
            if update.owner == token and token not in left_alone and (again or not _is_original(token, obj)):
                self._make(update, obj, again)
            self._applied = max(self._applied, update.serial)
        return bool(due)

    def _make(self, update: Update, obj: object, again: bool) -> None:
        given = self._given[update.owner]
        # It may belong with one that was not sent, as the number of an open file belongs with that file.
        if update.is_partial and not again and update.name in _rebound(given, attributes(obj)):
            return
        object.__setattr__(obj, update.name, value := pickle.loads(update.data))
        given[update.name] = _reference(value)


def _is_original(token: int, obj: object) -> bool:
    watched = _by_token.get(token)
    return watched is not None and watched.obj is obj and watched.pid == os.getpid()
