"""State as bytes, and how often it is worth taking."""

import io
import math
import pickle
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import cloudpickle
import torch

_CHEAP_S = 100e-6  # such a state is taken with every batch
_TIME_SHARE = 0.015  # for any other
_SAVED_UP_S = 0.02
_SURELY_SLOW_S = 0.5  # a first time below this may be due to a busy machine
_BYTES_PER_S = 200e6  # what it costs to send a state to the loader, on both sides


class Snapshot(NamedTuple):
    """All that a stream needs to go on after ``at`` results. At 0 it has what earlier epochs have left."""

    at: int
    digest: int  # of those results
    data: bytes


class Unsavable(Exception):
    """A stream's state cannot be taken. The text names the part that is in the way."""


class NotYet(Unsavable):
    """It cannot be taken just now."""


def has_state(obj: object) -> bool:
    """Whether it has the protocol of ``StatefulDataLoader``. A module's parameters do not count."""
    if getattr(type(obj), "state_dict", None) is torch.nn.Module.state_dict:
        return False
    return callable(getattr(obj, "state_dict", None)) and callable(getattr(obj, "load_state_dict", None))


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """Torch's own way is slow, and stores all that a view is part of."""
    try:
        return torch.from_numpy, (tensor.numpy().copy(),)
    except (TypeError, RuntimeError):
        return tensor.__reduce_ex__(4)


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        return _reduce_tensor(obj) if type(obj) is torch.Tensor else NotImplemented


def freeze(value: Any, owner: str) -> bytes:
    """A copy of a state that nothing can change."""
    try:
        try:
            _Pickler(file := io.BytesIO(), 4).dump(value)
            return file.getvalue()
        except (pickle.PicklingError, AttributeError):  # a lambda or a local class
            return cloudpickle.dumps(value, 4)
    except Exception as error:
        raise Unsavable(f"the state of {owner} cannot be pickled ({type(error).__name__}: {error})") from None


def state_of(obj: Any) -> Any:
    try:
        return obj.state_dict() if has_state(obj) else None
    except Unsavable:
        raise
    except Exception as error:
        raise Unsavable(f"{type(obj).__name__}.state_dict() raised {type(error).__name__}: {error}") from None


def frozen_state_of(obj: Any) -> bytes | None:
    return None if (state := state_of(obj)) is None else freeze(state, type(obj).__name__)


def load(obj: Any, frozen: bytes | None) -> None:
    if frozen is None:
        return
    if not has_state(obj):
        raise ValueError(
            f"The loader's state has a part for {type(obj).__name__}, which has no load_state_dict(). "
            "Build the same dataset, or start without the loader's state."
        )
    obj.load_state_dict(pickle.loads(frozen))


class Pacer:
    """Takes a costly state so rarely that this is a small share of the time."""

    def __init__(self, cheap_is_free: bool = True) -> None:
        self._cheap_s = _CHEAP_S if cheap_is_free else 0.0
        self._times: deque[float] = deque(maxlen=8)  # the least counts, since a busy machine adds to any
        self._due = -math.inf

    def take(self, save: Callable[[], bytes]) -> bytes | None:
        if (started := perf_counter()) < self._due:
            return None
        data = save()
        self._times.append(perf_counter() - started)
        is_known = len(self._times) > 1 or self._times[0] > _SURELY_SLOW_S
        cost = min(self._times) * is_known + len(data) / _BYTES_PER_S
        if cost >= self._cheap_s:
            self._due = max(self._due, started - _SAVED_UP_S / _TIME_SHARE) + cost / _TIME_SHARE
        return data
