"""Tells which of the user's functions give coroutines, without calling them."""

import functools
import inspect
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes.datasets import Held, innermost, is_plain, loads_many
from torchdata_ext._pipes.timer import Timer


def is_async(fn: Any) -> bool:
    """Whether this is an ``async def``, or indexes a dataset whose look-up is one."""
    while isinstance(fn, (functools.partial, Timer)):
        fn = fn.func
    owner: Any = getattr(fn, "__self__", None) if inspect.ismethod(fn) else None
    if isinstance(owner, Held):
        return has_async(owner.dataset, loads_many(owner.dataset, through_concat=True))
    if is_plain(owner, Subset) or is_plain(owner, ConcatDataset):
        return has_async(owner, fn.__name__ == "__getitems__")
    if (inner := pipes_compat.function_of_columns(fn)) is not None:
        return is_async(inner)
    return inspect.iscoroutinefunction(fn) or (
        callable(fn) and inspect.iscoroutinefunction(type(fn).__call__)
    )


def has_async(dataset: Any, in_bulk: bool) -> bool:
    """Whether a look-up in this dataset, or in a part of it, is an ``async def``."""
    for cls in set(map(type, innermost(dataset))):
        many = getattr(cls, "__getitems__", None) if in_bulk else None
        if inspect.iscoroutinefunction(many or getattr(cls, "__getitem__", None)):
            return True
    return False
