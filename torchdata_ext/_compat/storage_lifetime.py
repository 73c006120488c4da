"""Keeps a tensor's first memory for as long as its storage lives.

``share_memory_()`` gives the storage other memory, while NumPy and DLPack views still point to the first.
"""

import weakref
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

_sample = torch.empty(1, device="cpu")

# An early torch makes a new Python object for each use of a storage, and never frees its attributes.
_STORAGES_KEEP_ATTRIBUTES = _sample.untyped_storage() is _sample.untyped_storage()

_moved: dict[StorageWeakRef, Any] = {}  # on such a torch, the first memory of those that have got other


def keep(tensor: torch.Tensor, array: np.ndarray, data: Any) -> None:
    """``tensor`` was made over ``array``, a view of ``data`` that nothing else holds."""
    if _STORAGES_KEEP_ATTRIBUTES:
        vars(tensor.untyped_storage())["_torchdata_ext_data"] = data
        return
    storage = StorageWeakRef(tensor.untyped_storage())
    weakref.finalize(array, _let_go, storage, data).atexit = False  # type: ignore[misc]


def _let_go(storage: StorageWeakRef, data: Any) -> None:
    """Nothing tells when a storage goes after it has moved, so that is noticed when a later one goes."""
    for earlier in list(_moved):
        if earlier.expired():
            _moved.pop(earlier, None)
    if not storage.expired():
        _moved[storage] = data
