"""Where an object's ``set_epoch`` keeps its number, and whether somebody has called it.

A call that came before the loader was made leaves no trace but the object's attributes. Trying the method
out could be noticed, so its bytecode is read instead, for the attributes of ``self`` that it stores and
loads. Whatever this cannot tell is left to the warning about ``hooks``.
"""

import ctypes
import dis
import enum
import functools
import inspect
import numbers
import types
from collections.abc import Iterator, Mapping, Sized
from multiprocessing.managers import BaseProxy
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext._transport.codec import ATOMS, is_dense

Path = tuple[Any, ...]  # attribute names and constant keys, from ``self`` on
_MISSING: Any = object()
_COMPUTED: Any = object()
_ARGUMENT: Any = object()


class Evidence(enum.Enum):
    """What an object's attributes say of earlier calls of its ``set_epoch``."""

    NONE = enum.auto()  # nothing
    AT_ZERO = enum.auto()  # it stands at epoch 0, whether it was set or not
    PERHAPS_SET = enum.auto()  # it holds a number that its constructor could also have computed
    SET = enum.auto()


class Accesses(NamedTuple):
    """What a method, with those of its class that it names, does with ``self``."""

    stores: list[tuple[Path, Any]]  # each with a constant, _ARGUMENT or _COMPUTED
    loads: list[Path]
    names: frozenset[str]


def _steps(code: types.CodeType) -> Iterator[tuple[str, Any]]:
    """Instructions, with the variants of each Python version under one name."""
    for step in dis.get_instructions(code):
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            yield from (("variable", name) for name in names)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            yield "constant", step.argval
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield "attribute", step.argval
        elif step.opname != "EXTENDED_ARG":
            yield step.opname, step.argval


def _read(code: types.CodeType, takes_epoch: bool, found: Accesses) -> None:
    own, *arguments = code.co_varnames[: code.co_argcount] or [""]
    steps = [("", None), *_steps(code), ("", None)]
    for at in (at for at, step in enumerate(steps) if step == ("variable", own)):
        end = next(end for end in range(at + 1, len(steps)) if steps[end][0] not in ("attribute", "constant"))
        path = tuple(name for _, name in steps[at + 1 : end])
        (source, value), (operation, name) = steps[at - 1], steps[end]
        if source != "constant":
            value = _ARGUMENT if takes_epoch and source == "variable" and value in arguments else _COMPUTED
        if operation in ("STORE_ATTR", "STORE_SUBSCR"):
            found.stores.append(((*path, name) if operation == "STORE_ATTR" else path, value))
            continue
        found.loads.extend(path[:length] for length in range(1, len(path) + 1))
        if operation in ("COPY", "DUP_TOP") and steps[end + 1][0] == "attribute":  # as in ``self.count += 1``
            found.stores.append(((*path, steps[end + 1][1]), _COMPUTED))
            found.loads.append(found.stores[-1][0])


def accesses(obj: object, method: str = "set_epoch") -> Accesses:
    cls: Any = type(obj)
    return _accesses(cls, method)


@functools.lru_cache(maxsize=256)
def _accesses(cls: type, method: str) -> Accesses:
    found, names = Accesses([], [], frozenset()), [method]
    named: set[str] = set()
    for name in names:
        functions = [getattr(base, name, None) for base in cls.__mro__ if name in vars(base)]
        for function in (f for f in functions if isinstance(f, types.FunctionType)):
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            _read(code, name == "set_epoch", found)
            named.update(code.co_names)
            names += [other for other in code.co_names if other not in names]
            if name not in code.co_names:  # it does not call the method that it overrides
                break
    return found._replace(names=frozenset(named))


def _at(obj: Any, path: Path) -> Any:
    try:
        for key in path:
            obj = obj.get_obj() if isinstance(obj, SynchronizedBase) else obj  # without taking its lock
            obj = getattr(obj, key) if isinstance(key, str) and not isinstance(obj, Mapping) else obj[key]
    except Exception:
        return _MISSING
    return obj.item() if _is_cell(obj) else obj


def _is_cell(value: object) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and all(length == 1 for length in value.shape)


def named_values(obj: object) -> list[Any]:
    """The object's own attributes that its ``set_epoch`` stores or loads."""
    found = accesses(obj)
    names = {path[0] for path in (*found.loads, *(path for path, _ in found.stores)) if path}
    return [getattr(obj, name, None) for name in sorted(name for name in names if isinstance(name, str))]


def overwritten_names(obj: object) -> set[str]:
    """The attributes to which ``set_epoch`` gives a value that does not depend on their last one."""
    found = accesses(obj)
    return {path[0] for path, _ in found.stores if path and path not in found.loads}


def is_shared(value: Any) -> bool:
    shared: Any = SynchronizedBase, BaseProxy, ctypes.Array, ctypes.c_int.__base__
    cls = type(value)
    return issubclass(cls, shared) or (cls is torch.Tensor and is_dense(value) and value.is_shared())


def uses_shared_memory(obj: object) -> bool:
    """Whether ``set_epoch`` works on memory that other processes see."""
    return any(map(is_shared, named_values(obj)))


def stores_privately(obj: object) -> bool:
    """Whether ``set_epoch`` stores anything that other processes do not see."""
    return any(not is_shared(getattr(obj, str(path[0]), None)) for path, _ in accesses(obj).stores if path)


def only_stores(obj: object) -> bool:
    """Whether ``set_epoch`` reads no more than constants, so that a later call undoes an earlier one."""
    found = accesses(obj)
    stored = {path for path, _ in found.stores}
    forwards = {path[:n] for path in found.loads if path[-1] == "set_epoch" for n in range(len(path) + 1)}
    reads = (path for path in found.loads if path not in forwards)
    constants_only = all(path not in stored and type(_at(obj, path)) in ATOMS for path in reads)
    return constants_only and all(len(path) == 1 for path in stored)


def stored_epoch(obj: object) -> int | None:
    """The number in the place where ``set_epoch`` puts its argument as it is, if there is one."""
    stores = accesses(obj).stores
    values = (_at(obj, path) for path, source in stores if source is _ARGUMENT)
    return next((int(value) for value in values if isinstance(value, numbers.Integral)), None)


def evidence(obj: object) -> Evidence:
    found, initial = accesses(obj), accesses(obj, "__init__").stores
    # A one-element tensor is how an epoch gets into shared memory, and it is changed in place.
    cells = [(p, _ARGUMENT) for p in found.loads if len(p) == 1 and _is_cell(getattr(obj, str(p[0]), None))]
    stores = [store for store in (*found.stores, *cells) if store[1] is _ARGUMENT] or found.stores
    verdicts = [Evidence.NONE]
    for path, source in stores:
        value = _at(obj, path)
        firsts = [first for other, first in initial if other == path]
        firsts += [vars(c)[path[0]] for c in type(obj).__mro__ if len(path) == 1 and path[0] in vars(c)]
        computed = len(path) > 1 or any(first is _COMPUTED or first is _ARGUMENT for first in firsts)
        constants = [first for first in firsts if first is None or isinstance(first, numbers.Real)]
        if not isinstance(value, numbers.Real):
            blank = value is None or value is _MISSING or (isinstance(value, Sized) and not len(value))
            built = computed or any(first is not None for first in firsts)
            verdicts.append(Evidence.NONE if blank or built else Evidence.SET)
        elif value == 0 and (computed or not constants or 0 in constants):
            verdicts.append(Evidence.AT_ZERO)
        elif value != -1 and value not in constants:
            verdicts.append(Evidence.PERHAPS_SET if computed and source is not _ARGUMENT else Evidence.SET)
    return max(verdicts, key=lambda verdict: verdict.value)
