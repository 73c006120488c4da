"""Whether the user's objects have changed, which tells if a new worker can stand in for an old one."""

import io
import types
from collections import ChainMap, deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe

from torchdata_ext._plan import set_epoch_analysis, set_epoch_calls
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.object_scan import UserObjectScan, in_library
from torchdata_ext._rng.generators import GENERATORS, state_digest
from torchdata_ext._stages.hooks import keeps_own_epochs
from torchdata_ext._transport.attributes import attributes

_DATA = (list, tuple, dict, set, deque, np.ndarray, torch.Tensor)
_CODE = (type, types.ModuleType, types.FunctionType, *GENERATORS)
_LOADING = ("torch", "torchdata", "torchdata_ext")  # their pipes start afresh in each epoch
_SIZED = (list, dict, set, deque)
_FEW = 32


def _package(obj: object) -> str:
    return type(obj).__module__.partition(".")[0]


def _instances(scan: UserObjectScan) -> list[Any]:
    objects = scan.objects.values()
    return [
        obj for obj in objects if not issubclass(type(obj), _DATA + _CODE) and _package(obj) != "builtins"
    ]


def fingerprint(scan: UserObjectScan) -> int:
    """A digest of a sample of all the data in a scan that a fork would copy."""
    held = [value for obj in _instances(scan) for value in attributes(obj).values()]
    held += [*scan.variables.values(), *map(state_digest, scan.generators)]
    return sum(digest(value, False, _FEW) for value in held if not set_epoch_analysis.is_shared(value))


class StateWatch:
    """Notices state that a worker carries from one epoch into the next. That worker owns it.

    All the data of a stream counts. Elsewhere only numbers do, since a container that grows in a map is a
    cache or a leak.
    """

    def __init__(self, roots: list[Any]) -> None:
        self._roots = roots
        self._first = self._read()

    def changed(self) -> bool:
        # An attribute that appears may be a file that was opened late, so it counts from then on.
        return any(self._first.setdefault(place, now) != now for place, now in self._read().items())

    def _read(self) -> dict[tuple[int, str], int]:
        scan = UserObjectScan(self._roots)
        objects = [obj for obj in _instances(scan) if _package(obj) not in _LOADING]
        streams = [obj for obj in objects if _is_stream(obj, scan)]
        # A library's stream with set_epoch and state_dict gives what its epoch decides.
        decided = UserObjectScan(s for s in streams if keeps_own_epochs(s) and in_library(type(s).__module__))
        of_streams = UserObjectScan(streams).objects
        found = {place: value for place, value in scan.variables.items() if type(value) is int}
        for obj in objects:
            whole = id(obj) in of_streams
            if id(obj) in decided.objects or (not whole and in_library(type(obj).__module__)):
                continue
            given = set_epoch_analysis.overwritten_names(obj) if set_epoch_calls.has_set_epoch(obj) else ()
            inherited = ChainMap(*(dict(vars(base)) for base in type(obj).__mro__)).items()
            defaults = {name: value for name, value in inherited if type(value) in (int, float)}
            for name, value in {**defaults, **attributes(obj)}.items():
                counts = value is not None if whole else type(value) in (int, float)
                if counts and name not in given and name not in vars(IterDataPipe):
                    found[id(obj), name] = digest(value, objects=False)
        return found


def _is_stream(obj: object, scan: UserObjectScan) -> bool:
    cls = type(obj)
    return issubclass(cls, IterableDataset) or (id(obj) in scan.parts and hasattr(cls, "__iter__"))


class CounterWatch:
    """Notices, cheaply enough for every batch, that functions keep count of what they have seen.

    It looks at the numbers and at the lengths of the containers that the user's own code holds.
    """

    def __init__(self, roots: list[Any], without: list[Any]) -> None:
        scan, left_out = UserObjectScan(roots, without), set(map(id, without))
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
            (name, len(value) if isinstance(value, _SIZED) else repr(value))
            for name, value in values
            if type(value) in (int, float) or isinstance(value, _SIZED)
        ]

    def changed(self) -> str | None:
        """The name of something that has."""
        if self._iterator is not None:
            return type(self._iterator).__name__
        now = self._read()
        return None if now == self._first else min(name for name, _ in {*now} ^ {*self._first} or now)
