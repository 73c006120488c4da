"""A quick estimate of the bytes that an item holds."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_DEEPEST = 8
_SMALL = frozenset({int, float, bool, type(None)})
_SMALL_BYTES = 32


def size_of(item: Any, depth: int = 0) -> int:
    """Count the visible bytes of arrays, tensors, pictures and strings, through containers and attributes."""
    cls = type(item)
    if cls in _SMALL:
        return _SMALL_BYTES
    if cls is np.ndarray:
        return item.nbytes
    if cls is str or cls is bytes or depth >= _DEEPEST:
        return sys.getsizeof(item)
    if cls is list or isinstance(item, (tuple, list, set, frozenset)):
        children = item
    elif cls is dict or isinstance(item, Mapping):
        children = item.values()
    elif isinstance(item, torch.Tensor):
        return item.numel() * item.element_size()
    elif isinstance(item, (np.ndarray, memoryview)):
        return item.nbytes
    elif hasattr(cls, "getbands") and hasattr(cls, "width"):  # a Pillow image
        return item.width * item.height * (1 if item.mode in ("1", "L", "P") else 4)
    else:
        slots = getattr(cls, "__slots__", ())
        children = [*getattr(item, "__dict__", {}).values(), *(getattr(item, s, None) for s in slots)]
    total = sys.getsizeof(item)
    for child in children:
        total += _SMALL_BYTES if type(child) in _SMALL else size_of(child, depth + 1)
    return total
