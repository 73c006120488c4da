"""Proves of simple code, such as a look-up in an array, that it draws no random number.

Seeding the global generators takes longer than such a sample does, so it is left out where nobody can tell.
The proof knows a list of harmless names. It follows the user's own functions and objects through the names
that their code uses, and anything else that it meets may draw.
"""

import builtins
import dis
import itertools
import re
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from torchdata_ext._plan.object_scan import in_library
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS

# Of Python's built-ins, of NumPy and torch and their arrays, and of the built-in containers.
_HARMLESS = frozenset(
    re.findall(
        r"\w+",
        """abs all any append arange array as_tensor asarray ascontiguousarray astype bool bool_ bytes cat
        clamp clip clone concatenate contiguous copy data decode detach dict dim divmod double dtype empty
        encode enumerate extend flatten float float16 float32 float64 FloatTensor from_numpy frombuffer full
        full_like get half IndexError int int8 int16 int32 int64 is_tensor isinstance item items KeyError keys
        len list load long LongTensor max mean min ndarray ndim numel numpy ones ones_like pad permute range
        ravel reshape round searchsorted shape size slice sorted split squeeze stack std str sum T Tensor
        tensor to tolist transpose tuple uint8 uint16 uint32 unsqueeze ValueError values view where zeros
        zeros_like zip""",
    )
)
_LIBRARIES = np, torch, builtins
_LIBRARY_NAMES = frozenset({*dir(np), *dir(torch), *dir(np.ndarray), *dir(torch.Tensor), "random"})
_ARRAYS = np.ndarray, np.memmap
_DATA = frozenset({*ATOMS, torch.Tensor, torch.dtype, range, slice})
_NOT_FOR_LOADING = re.compile(
    r"__(init|post_init|new|repr|str|eq|hash|(set|del)attr|.etstate|reduce|del|replace|annotate(_func)?)__"
)
_PARTS = {Subset: ("dataset", "indices"), ConcatDataset: ("datasets",), TensorDataset: ("tensors",)}
_ELEMENTS = 64  # of a container of data; the rest are taken to be alike
_MOST_OBJECTS = 5000


class DrawsNothing:
    """Marks a class of ours whose methods draw nothing themselves, apart from what ``_reads`` gives."""

    def _reads(self) -> Iterable[object]:
        return ()


class _MayDraw(Exception):
    """Ends a proof."""


def may_draw(functions: Iterable[object]) -> bool:
    """False only if these functions, called with plain data, draw from no generator as things now stand."""
    try:
        _Proof(functions)
    except (_MayDraw, RecursionError, RuntimeError, ValueError):  # the others: data that is deep or changing
        return True
    return False


def _is_data(value: Any) -> bool:
    cls = type(value)
    if cls in (list, tuple, dict):
        return all(map(_is_data, itertools.islice(value.values() if cls is dict else value, _ELEMENTS)))
    return cls in _DATA or cls in _ARRAYS or issubclass(cls, np.generic)


class _Proof:
    """One search, for one call of ``may_draw``."""

    def __init__(self, functions: Iterable[object]) -> None:
        self._seen: dict[int, object] = {}
        self._names: set[str] = set()  # the attributes that the code uses, of whichever object
        self._spaces: list[dict[str, Any]] = []  # the attributes of the user's objects and classes
        for function in functions:
            self._visit(function)
        count = -1
        while count != len(self._seen):
            count = len(self._seen)
            for space in self._spaces.copy():
                for name in space.keys() & self._names:
                    self._visit(space[name])
        for name in self._names - _HARMLESS:
            elsewhere = name in _LIBRARY_NAMES
            if elsewhere or not any(name in space for space in self._spaces):
                raise _MayDraw

    def _visit(self, obj: Any) -> None:
        cls = type(obj)
        if cls in _DATA or id(obj) in self._seen or issubclass(cls, (np.generic, np.dtype)):
            return
        self._seen[id(obj)] = obj
        if len(self._seen) > _MOST_OBJECTS or (cls in _ARRAYS and obj.dtype.hasobject):
            raise _MayDraw
        if cls in _ARRAYS or obj is np or obj is torch:
            return
        parts: Iterable[object]
        if cls in (list, tuple, dict):
            values = obj.values() if cls is dict else obj
            parts = list(itertools.islice(values, _ELEMENTS))
            parts = parts if all(map(_is_data, parts)) else values
        elif cls is types.MethodType:
            known = isinstance(obj.__self__, DrawsNothing) or type(obj.__self__) in _PARTS
            parts = [obj.__self__] if known else [obj.__self__, obj.__func__]
        elif cls in (types.BuiltinMethodType, types.MethodWrapperType) and obj.__name__ == "__getitem__":
            parts = [obj.__self__]
        elif cls in (property, staticmethod, classmethod):
            parts = [obj.fget if cls is property else obj.__func__]
        elif cls is types.FunctionType and not in_library(obj.__module__):
            parts = self._read_code(obj)
        elif cls in _PARTS:
            parts = [getattr(obj, name) for name in _PARTS[cls]]
        elif issubclass(cls, DrawsNothing) and in_library(cls.__module__):
            parts = obj._reads()
        elif in_library(cls.__module__):
            name = getattr(obj, "__name__", None) if callable(obj) else None
            if name not in _HARMLESS or not any(vars(m).get(str(name)) is obj for m in _LIBRARIES):
                raise _MayDraw
            parts = ()
        else:
            self._spaces.append(attributes(obj))
            parts = self._read_class(cls)
        for part in parts:
            self._visit(part)

    def _read_class(self, cls: type) -> Iterable[object]:
        """The special methods of an instance's class, which are called without being named."""
        for base in cls.__mro__:
            if in_library(base.__module__) and base not in Dataset.__mro__:
                raise _MayDraw
            if not in_library(base.__module__) and -id(base) not in self._seen:
                self._seen[-id(base)] = base
                self._spaces.append(dict(vars(base)))
                for name, value in vars(base).items():
                    is_special = name.startswith("__") and not _NOT_FOR_LOADING.fullmatch(name)
                    yield from [value] if is_special and callable(value) else ()

    def _read_code(self, function: types.FunctionType) -> Iterable[object]:
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from (cell.cell_contents for cell in function.__closure__ or ())
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
            for step in dis.get_instructions(code):
                if step.opname == "LOAD_GLOBAL":
                    yield function.__globals__.get(step.argval, getattr(builtins, step.argval, _MayDraw))
                elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    self._names.add(step.argval)
                elif step.opcode in dis.hasname and not step.opname.startswith("STORE_ATTR"):
                    raise _MayDraw  # such as an import
