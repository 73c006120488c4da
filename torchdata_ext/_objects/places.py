"""The attributes and variables that the user's code reaches, by the names that the user knows.

It calls no code of the user's. It samples long containers and stops after a fixed number of objects, nearest
first, so its time does not depend on the size of a dataset, and two walks cover the same objects.
"""

import contextlib
import functools
import io
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._objects.object_scan import CONTAINERS, NotUserData, base_of, codes_in, in_library
from torchdata_ext._rng.generators import GENERATORS
from torchdata_ext._transport.attributes import attributes

LRU_CACHE = type(functools.cache(int))
SAMPLED = 32  # elements of a container
_MOST_OBJECTS = 2000
_DATA = (np.ndarray, torch.Tensor, str, bytes, bytearray, io.IOBase, *GENERATORS)
_SCALARS = frozenset({int, float, bool, complex, type(None), range})
_METHODS_OF_CODE = "__call__", "__getitem__", "__iter__"


class Named(NamedTuple):
    """A value, and where it is kept."""

    name: str  # such as "Photos.annotations"
    value: Any
    path: str | None = None  # an expression that gives it, if one is known
    count: float = 1.0  # type: ignore[assignment]  # it stands for so many, in a container that was sampled
    of_pipe: bool = False  # it belongs to a library's pipe, and not to the user's code

    def below(self, step: str | None, value: Any) -> "Named":
        return Named(self.name, value, self.path and step and self.path + step, self.count, self.of_pipe)


def data_places(roots: Iterable[Named]) -> Iterator[Named]:
    """Containers, arrays, generators, files and caches. Other objects are searched for more."""
    pending, seen = deque(roots), dict[int, Any]()
    while pending and len(seen) < _MOST_OBJECTS:
        place = pending.popleft()
        cls = type(value := place.value)
        if cls in _SCALARS or id(value) in seen or issubclass(cls, (NotUserData, DataLoader)):
            continue
        if issubclass(cls, CONTAINERS) and not length(value):
            continue
        seen[id(value)] = value
        if issubclass(cls, (*_DATA, *CONTAINERS)) or cls is LRU_CACHE:
            yield place
        if not issubclass(cls, _DATA):
            with contextlib.suppress(RuntimeError):  # another thread is changing it
                pending.extend(itertools.islice(_parts(place), _MOST_OBJECTS))


def is_code(value: Any) -> bool:
    """Whether an element of a container is searched, as a dataset or a transform is, and is no record."""
    cls = type(value)
    if issubclass(cls, (*_DATA, *CONTAINERS)):
        return issubclass(cls, (*GENERATORS, io.IOBase))
    if in_library(cls.__module__):
        return callable(value) or issubclass(cls, Dataset) or cls.__module__.startswith("torchdata_ext.")
    return any(name in vars(base) for base in cls.__mro__ for name in _METHODS_OF_CODE)


def length(container: Any) -> int:
    return base_of(container).__len__(container)


def elements(container: Any, most: int) -> list[tuple[Any, Any]]:
    """Some keys and values. Touching an object copies its page in a worker, so none is passed over."""
    base = base_of(container)
    count = base.__len__(container)
    if base in (list, tuple):
        return [(n, base.__getitem__(container, n)) for n in range(0, count, -(-count // most) or 1)]
    if base is not dict:
        return [(None, value) for value in itertools.islice(base.__iter__(container), most)]
    items = dict.items(container)
    first = list(itertools.islice(items, -(-most // 2)))
    return first + list(itertools.islice(reversed(items), min(most, count) - len(first)))


def _parts(place: Named) -> Iterable[Named]:
    cls = type(value := place.value)
    if issubclass(cls, CONTAINERS):
        return _code_in(place)
    if cls is types.FunctionType:
        return _named_by(value, place)
    if cls in (types.MethodType, types.BuiltinMethodType):
        owner = place.below(".__self__", value.__self__)
        return owner, place.below(None, value.__func__ if cls is types.MethodType else None)
    if cls in (staticmethod, classmethod, property):
        return [place.below(None, value.fget if cls is property else value.__func__)]
    if cls is functools.partial:
        return [place.below(None, part) for part in (value.func, *value.args, *value.keywords.values())]
    if issubclass(cls, types.ModuleType):
        return ()
    return _of_class(value) if issubclass(cls, type) else _of_instance(place)


def _code_in(place: Named) -> Iterator[Named]:
    count = length(place.value)
    if count > SAMPLED and not is_code(elements(place.value, 1)[0][1]):
        return
    some = elements(place.value, SAMPLED)
    for key, value in some:
        is_nested = count <= SAMPLED and type(value) in CONTAINERS and length(value) > 0
        if is_code(value) or (is_nested and is_code(elements(value, 1)[0][1])):
            found = place.below(f"[{key!r}]" if type(key) in (int, str) else None, value)
            yield found._replace(count=place.count * count / len(some))


def _of_instance(place: Named) -> Iterator[Named]:
    cls = type(place.value)
    is_users = not in_library(cls.__module__)
    of_pipe = not is_users and (place.of_pipe or is_pipe(place.value))
    for name, value in attributes(place.value).items():
        if type(value) in _SCALARS:
            continue
        found = place.below(f".{name}", value)
        if is_users or issubclass(cls, Dataset):
            found = found._replace(name=f"{cls.__name__}.{name}", of_pipe=of_pipe and is_pipe(place.value))
        yield found
    if is_users:
        yield Named(cls.__name__, cls)


def _of_class(cls: type) -> Iterator[Named]:
    for base in cls.__mro__:
        if not in_library(base.__module__):
            for name, value in list(vars(base).items()):
                if type(value) is types.FunctionType or not name.startswith("__"):
                    yield Named(f"{base.__name__}.{name}", value)


def _named_by(function: types.FunctionType, place: Named) -> Iterator[Named]:
    """The variables of enclosing functions, and for the user's own code, defaults and globals."""
    is_users = not in_library(function.__module__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            yield Named(name, cell.cell_contents) if is_users else place.below(None, cell.cell_contents)
    if not is_users:
        return
    for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
        yield Named(f"a default argument of {function.__qualname__}", value)
    for code in codes_in(function):
        for name in code.co_names:
            value = function.__globals__.get(name)
            yield Named(name, value)
            if type(value) is types.ModuleType and not in_library(vars(value).get("__name__")):
                yield from (Named(f"{name}.{inner}", vars(value).get(inner)) for inner in code.co_names)
