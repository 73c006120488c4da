"""Find what user code owns: random generators to reseed, and objects with epoch hooks.

The search follows attributes, containers, closures and the globals that functions name. It calls no
user code, and it leaves a container after a long run of plain data, so its time does not depend on the
size of a dataset.
"""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from torchdata_ext._plan import graph, seeding
from torchdata_ext._transport.codec import ATOMS

_DATA_RUN = 64
_DEEPEST = 16
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_LOADERS = ("DataLoader2", "DataLoader2Iterator", "ReadingServiceInterface")


class Opaque:
    """Marks a class that holds nothing of the user's."""


class Derived:
    """Marks a class that remembers something of a user's object, which may change between epochs."""

    def refresh(self, after_hooks: bool) -> None:
        raise NotImplementedError


class Scope:
    def __init__(self, roots: Iterable[object]) -> None:
        self.generators: list[Any] = []
        self.hooked: list[Any] = []
        self.classes: list[type] = []
        self.arrays: list[object] = []
        self._derived: list[Derived] = []
        self._seen: dict[int, object] = {}
        pending = deque((root, 0) for root in roots)
        self._pending = pending
        while pending:
            self._visit(*pending.popleft())
        self._seen.clear()

    def call(self, hook: str, *args: object) -> None:
        for obj in self.hooked:
            if _has_hook(obj, hook):
                getattr(obj, hook)(*args)

    def set_epoch(self, number: int) -> None:
        self.call("set_epoch", number)
        after_hooks = any(_has_hook(obj, "set_epoch") for obj in self.hooked)
        for derived in self._derived:
            derived.refresh(after_hooks)

    def _visit(self, obj: Any, depth: int) -> bool:
        """Look at ``obj`` and what it holds; return whether any of it was more than data."""
        cls = type(obj)
        if cls in ATOMS or id(obj) in self._seen or depth > _DEEPEST:
            return False
        self._seen[id(obj)] = obj
        if issubclass(cls, (np.ndarray, torch.Tensor)):
            self.arrays.append(obj)
            return False
        if issubclass(cls, _GENERATORS):
            if seeding.can_reseed(obj):
                self.generators.append(obj)
            return True
        if issubclass(cls, (types.ModuleType, DataLoader, Opaque)):
            return False
        if issubclass(cls, (dict, *_SEQUENCES)):
            self._visit(cls, depth + 1)
            return self._visit_elements(obj, depth + 1)
        if issubclass(cls, type):
            return self._visit_class(obj, depth)
        if any(base.__name__ in _LOADERS for base in cls.__mro__):
            return False
        self._note_hooks(obj)
        if issubclass(cls, Derived):
            self._derived.append(obj)
        found = callable(obj) or issubclass(cls, (Dataset, Sampler))
        for part in _parts(obj):
            if graph.is_pipe(part):  # later, and from the top: a graph can be deeper than any object
                self._pending.append((part, 0))
            else:
                found |= self._visit(part, depth + 1)
        return found

    def _visit_elements(self, container: Any, depth: int) -> bool:
        found, run = False, 0
        base = next(base for base in (dict, *_SEQUENCES) if issubclass(type(container), base))
        elements = dict.values(container) if base is dict else base.__iter__(container)
        try:
            for element in elements:
                if self._visit(element, depth):
                    found, run = True, 0
                elif (run := run + 1) > _DATA_RUN:
                    break
        except RuntimeError:  # another thread is changing it, so it is no part of the graph
            pass
        return found

    def _visit_class(self, cls: type, depth: int) -> bool:
        if not _in_library(cls.__module__):
            self.classes.append(cls)
            for part in (*cls.__bases__, *vars(cls).values()):
                self._visit(part, depth + 1)
        return False

    def _note_hooks(self, obj: Any) -> None:
        owner = obj.__self__ if type(obj) is types.MethodType else obj
        loads = (
            owner is not obj
            or callable(obj)
            or any(hasattr(type(obj), m) for m in ("__getitem__", "__iter__"))
        )
        hooked = _has_hook(owner, "release") or _has_hook(owner, "set_epoch")
        if loads and hooked and not any(owner is other for other in self.hooked):
            self.hooked.append(owner)


def _has_hook(obj: object, hook: str) -> bool:
    cls = type(obj)
    is_lock = hook == "release" and hasattr(cls, "acquire")
    return isinstance(getattr(cls, hook, None), types.FunctionType) and not is_lock


@functools.cache
def _in_library(module: str | None) -> bool:
    if module in sys.builtin_module_names:
        return True
    return (getattr(sys.modules.get(module or ""), "__file__", None) or "").startswith(_LIBRARIES)


def _parts(obj: Any) -> Iterator[Any]:
    cls = type(obj)
    if cls is types.FunctionType:
        yield from _function_parts(obj)
    elif cls is types.MethodType:
        yield from (obj.__self__, obj.__func__)
    elif cls is types.BuiltinMethodType:
        yield obj.__self__
    elif cls in (staticmethod, classmethod):
        yield obj.__func__
    elif cls is functools.partial:
        yield from (obj.func, obj.args, obj.keywords)
    else:
        with contextlib.suppress(AttributeError):
            yield from list(object.__getattribute__(obj, "__dict__").values())
        for base in cls.__mro__:
            for slot in vars(base).values() if "__slots__" in vars(base) else ():
                if type(slot) is types.MemberDescriptorType:
                    with contextlib.suppress(AttributeError):
                        yield slot.__get__(obj)
        yield cls


def _function_parts(fn: types.FunctionType) -> Iterator[Any]:
    yield from (fn.__defaults__, fn.__kwdefaults__, vars(fn))
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents
    library, codes = _in_library(fn.__module__), [fn.__code__]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        for name in code.co_names:
            value = fn.__globals__.get(name)
            if not library or issubclass(type(value), _GENERATORS):
                yield value
