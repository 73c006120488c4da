"""Whether several workers may load one batch without the user's collate function being able to tell."""

import enum
import types
from collections import OrderedDict
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
import torch

from torchdata_ext._plan.object_scan import UserObjectScan, in_library
from torchdata_ext._rng.generators import GENERATORS
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS
from torchdata_ext._transport.measure import size_of

_TABLE_BYTES = 256 << 10
_DEEPEST = 32
_MUTABLE = (list, dict, set, np.ndarray, torch.Tensor)
_STATELESS = (types.FunctionType, types.MethodType, types.ModuleType, tuple, frozenset, *GENERATORS)


def shared_state(loading: Iterable[object], collating: Iterable[object]) -> str | None:
    """Words for what the functions that make a batch share with those that load its samples, if anything."""
    later = UserObjectScan(collating)
    if "get_worker_info" in later.names:
        return "get_worker_info()"
    earlier = UserObjectScan(loading)
    for key, obj in later.objects.items():
        if key in earlier.objects and _can_carry_state(obj, earlier):
            return obj.__name__ if isinstance(obj, type) else f"the {type(obj).__name__}"
    names = (name or "a variable" for _, name in later.variables.keys() & earlier.variables.keys())
    return min(names, default=None)


def _can_carry_state(obj: Any, scan: UserObjectScan) -> bool:
    cls = type(obj)
    if issubclass(cls, type):
        if in_library(obj.__module__) or issubclass(obj, (enum.Enum, tuple, BaseException)):
            return False
        members = (value for name, value in vars(obj).items() if not name.startswith(("__", "_abc_")))
        has_data = any(not hasattr(type(value), "__get__") for value in members)
        return has_data or any(type(one) is obj for one in scan.objects.values())
    if issubclass(cls, _STATELESS):
        return False
    return cls is object or issubclass(cls, _MUTABLE) or bool(attributes(obj))


def not_plain(sample: Any, held: Container[int], depth: int = 0) -> str | None:
    """Words for the first thing in a sample of which a copy would be noticed, or slow.

    ``held`` has the ids of the objects that the dataset holds.
    """
    cls = type(sample)
    if cls in ATOMS or issubclass(cls, np.generic):
        return None
    children: Any = ()
    if cls in (dict, OrderedDict):
        children = sample.values()
    elif cls in (list, tuple, set, frozenset) or (issubclass(cls, tuple) and hasattr(cls, "_fields")):
        children = sample
    elif cls is torch.Tensor:
        if sample.requires_grad or vars(sample):
            return "a tensor with a gradient or attributes"
    elif cls not in (np.ndarray, np.memmap) or sample.dtype.hasobject:
        return f"an object of class {cls.__name__}"
    if id(sample) in held:
        size = len(children) * size_of(next(iter(children))) if children else size_of(sample)
        if size >= _TABLE_BYTES:
            return f"a large {cls.__name__} of the dataset's"
    if depth >= _DEEPEST:
        return "deeply nested containers"
    if set(map(type, children)) <= ATOMS:
        return None
    return next(filter(None, (not_plain(child, held, depth + 1) for child in children)), None)
