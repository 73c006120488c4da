"""Finds the tensors of a batch, and moves them to the ``device`` that the user has asked for."""

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from torchdata_ext._compat import torch_compat
from torchdata_ext._compat.datapipe_types import DataChunk
from torchdata_ext._transport.attributes import attributes
from torchdata_ext._transport.codec import ATOMS

_COLLECTIONS = list, deque, tuple, set, frozenset
_CODE = type, types.ModuleType, types.FunctionType


def require(device: torch.device | None) -> None:
    """Refuse a device that this machine lacks, before any worker starts."""
    try:
        if device is not None:
            torch.empty(0, device=device)
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise RuntimeError(
            f"device='{device}' cannot be used here ({reason}). Give a device that this machine has, or None."
        ) from error


def tensors_in(batch: Any) -> Iterator[torch.Tensor]:
    """Each tensor once, also those in the attributes of the user's objects."""
    pending, seen = [batch], {}
    while pending:
        value = pending.pop()
        if type(value) in ATOMS or id(value) in seen or isinstance(value, _CODE):
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, _COLLECTIONS):
            pending += value
        else:
            pending += value.values() if isinstance(value, (dict, types.MappingProxyType)) else ()
            pending += attributes(value).values()


def plain_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Dense tensors that cover all of this one's memory. ``record_stream`` takes no other kind."""
    parts = torch_compat.sparse_parts(tensor)
    if hasattr(tensor, "__tensor_flatten__"):  # it only wraps others, as a jagged tensor does
        parts = tuple(getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    if parts:
        yield from (inner for part in parts for inner in plain_parts(part))
    elif tensor.is_nested or tensor.is_quantized:
        yield torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    else:
        yield tensor


def moved(batch: Any, device: torch.device | None, non_blocking: bool = False) -> Any:
    """The batch on ``device``. The given one is left as it is, since a dataset may still hold it."""
    if device is None:
        return batch

    def by_its_own_method(value: Any) -> Any:
        result = (twin := _twin(value)).to(device)
        return twin if result is None else result

    return map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), batch, by_its_own_method)


def map_tensors(
    fn: Callable[[torch.Tensor], torch.Tensor], batch: Any, with_to: Callable[[Any], Any] = lambda same: same
) -> Any:
    """``with_to`` gets each object that holds tensors and has a ``to`` method, such as a PackedSequence."""
    return _Mapper(fn, with_to).visit(batch)


class _Mapper:
    """One call of ``map_tensors``. A tensor that is in the batch twice stays one tensor."""

    def __init__(self, fn: Callable[[torch.Tensor], torch.Tensor], with_to: Callable[[Any], Any]) -> None:
        self._fn, self._with_to = fn, with_to
        self._done: dict[int, tuple[Any, Any]] = {}

    def visit(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a structure that holds itself
            self._done[id(value)] = value, self._convert(value)
        return self._done[id(value)][1]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._fn(value)
        if callable(getattr(type(value), "to", None)) and any(True for _ in tensors_in(value)):
            return self._with_to(value)
        changes = {key: new for key, old in _entries(value) if (new := self.visit(old)) is not old}
        return _changed(value, changes) if changes else value


def _entries(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return iter(value.items())
    if isinstance(value, _COLLECTIONS):
        return enumerate(value)
    is_record = dataclasses.is_dataclass(type(value)) or isinstance(value, types.SimpleNamespace)
    return iter(attributes(value).items() if is_record else ())


def _changed(value: Any, changes: dict[Any, Any]) -> Any:
    """A copy of a structure, of the same type, with these entries replaced."""
    cls: Any = type(value)
    if isinstance(value, (DataChunk, tuple, set, frozenset)):
        return getattr(cls, "_make", cls)([changes.get(place, old) for place, old in enumerate(value)])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return cls({**value, **changes})
    twin = _twin(value)
    store = cls.__setitem__ if isinstance(value, (MutableMapping, list, deque)) else object.__setattr__
    for key, new in changes.items():
        store(twin, key, new)
    return twin


def _twin(value: Any) -> Any:
    """A copy whose entries can be replaced, also if it keeps them in a dict or list of its own."""
    twin = copy.copy(value)
    if getattr(value, "__dict__", None) is value:  # a dict whose keys are also its attributes
        twin.__dict__ = twin
        return twin
    for name, inner in attributes(twin).items():
        if isinstance(inner, (dict, list)) and any(True for _ in tensors_in(inner)):
            object.__setattr__(twin, name, copy.copy(inner))
    return twin
