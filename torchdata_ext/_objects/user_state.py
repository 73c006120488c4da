"""Whether the user's objects have changed, so that a copy of them, or a saved place, would lack something."""

import io
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._objects.digest import digest
from torchdata_ext._objects.object_scan import UserObjectScan, in_library, is_shared_memory
from torchdata_ext._rng.generators import GENERATORS, state_digest
from torchdata_ext._transport.attributes import attributes

_DATA = (list, tuple, dict, set, deque, np.ndarray, torch.Tensor)
_CODE = (type, types.ModuleType, types.FunctionType, *GENERATORS)
_SIZED = (list, dict, set, deque)
_ARRAYS = (np.ndarray, torch.Tensor)
_FEW = 32


def _package(obj: object) -> str:
    return type(obj).__module__.partition(".")[0]


def _instances(scan: UserObjectScan) -> list[Any]:
    objects = scan.objects.values()
    return [
        obj for obj in objects if not issubclass(type(obj), _DATA + _CODE) and _package(obj) != "builtins"
    ]


def fingerprint(scan: UserObjectScan) -> int:
    """A digest of a sample of all the data in a scan that a fork would copy.

    Pipes with ``set_seed`` are left out, since torch seeds the caller's own after the fork.
    """
    held: list[Any] = []
    seeded: set[int] = set()
    for obj in _instances(scan):
        if isinstance(obj, IterDataPipe) and hasattr(type(obj), "set_seed"):
            seeded.update(map(id, attributes(obj).values()))
        else:
            held += attributes(obj).values()
    held += [*scan.variables.values(), *(state_digest(g) for g in scan.generators if id(g) not in seeded)]
    return sum(digest(value, False, _FEW) for value in held if not is_shared_memory(value))


class CounterWatch:
    """Notices, cheaply enough for every batch, that functions keep count of what they have seen.

    It looks at the numbers and at the lengths of the containers that the user's own code holds.
    """

    def __init__(self, roots: list[Any], without: list[Any]) -> None:
        scan, left_out = UserObjectScan(roots, without, nearby=True), set(map(id, without))
        found = [obj for key, obj in scan.objects.items() if key not in left_out]
        own = [
            obj
            for obj in _instances(scan)
            if id(obj) not in left_out and not in_library(type(obj).__module__)
        ]
        functions = [fn for fn in found if type(fn) is types.FunctionType and not in_library(fn.__module__)]
        self._spaces = [(type(obj).__name__, getattr(obj, "__dict__", {})) for obj in own]
        self._spaces += [(cls.__name__, vars(cls)) for cls in scan.classes]
        self._globals = {
            (id(fn.__globals__), name): fn.__globals__
            for fn in functions
            for place, name in scan.variables
            if place == id(fn.__globals__)
        }
        self._cells = [
            (fn.__name__, cell)
            for fn in functions
            for cell in fn.__closure__ or ()
            if (id(cell), "") in scan.variables
        ]
        self._iterator = next(
            (o for o in found if isinstance(o, Iterator) and not isinstance(o, io.IOBase)), None
        )
        self._first = self._read()

    def _read(self) -> list[tuple[str, Any]]:
        values = [(name, value) for name, space in self._spaces for value in list(space.values())]
        values += [(name, space.get(name)) for (_, name), space in self._globals.items()]
        values += [(name, cell.cell_contents) for name, cell in self._cells]
        return [
            (name, len(value) if isinstance(value, _SIZED) else repr(getattr(value, "shape", value)))
            for name, value in values
            if type(value) in (int, float) or isinstance(value, _SIZED + _ARRAYS)
        ]

    def changed(self) -> str | None:
        """The name of something that has."""
        if self._iterator is not None:
            return type(self._iterator).__name__
        now = self._read()
        return None if now == self._first else min(name for name, _ in {*now} ^ {*self._first} or now)
