"""Datasets that are only tensors, of which one indexing gives what default collation makes of many."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from torchdata_ext._pipes.datasets import is_plain
from torchdata_ext._pipes.lookups import Indexed
from torchdata_ext._transport import codec, items


class Selection(NamedTuple):
    """Some rows of a dataset's tensors, which a ``TailRunner`` hands to whoever makes the batch."""

    tensors: tuple[torch.Tensor, ...]
    rows: torch.Tensor
    is_one_tensor: bool  # and not a ``TensorDataset``

    def batch(self) -> Any:
        fields = [tensor.index_select(0, self.rows) for tensor in self.tensors]
        return fields[0] if self.is_one_tensor else fields

    def write(self, fields: list[Any], start: int) -> bool:
        """Copy the rows into a batch's fields from row ``start`` on, if those have the right shapes."""
        kinds = [[(type(t), t.dtype, t.shape[1:]) for t in tensors] for tensors in (fields, self.tensors)]
        if kinds[0] != kinds[1]:
            return False
        for tensor, field in zip(self.tensors, fields, strict=True):
            torch.index_select(tensor, 0, self.rows, out=field[start : start + len(self.rows)])
        return True


def dataset_of(look_up: Any) -> Any:
    """The tensor or ``TensorDataset``, or the subset of one, that this bound method indexes. Or None."""
    dataset = getattr(look_up, "__self__", None)
    if isinstance(dataset, Indexed):
        dataset = dataset.dataset
    elif getattr(look_up, "__name__", None) != "__getitem__":
        return None
    inner: Any = dataset
    while is_plain(inner, Subset):
        inner = inner.dataset
    return dataset if type(inner) in (TensorDataset, torch.Tensor) else None


def select(dataset: Any, indices: list[Any]) -> Selection | None:
    """None for anything unusual, such as an index out of range, which is left to the dataset itself."""
    try:
        while is_plain(dataset, Subset):
            dataset, indices = dataset.dataset, list(map(dataset.indices.__getitem__, indices))
        is_one_tensor = type(dataset) is torch.Tensor
        tensors = (dataset,) if is_one_tensor else dataset.tensors if type(dataset) is TensorDataset else ()
        if not (tensors and all(map(_is_plain, tensors)) and items.all_ints(indices)):
            return None
        if min(indices) < 0 or max(indices) >= min(map(len, tensors)):
            return None
    except (LookupError, TypeError):
        return None
    return Selection(tuple(tensors), torch.from_numpy(np.array(indices, np.int64)), is_one_tensor)


def _is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) is torch.Tensor and codec.is_dense(tensor) and tensor.dtype in _DTYPES
    return is_ordinary and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_neg())


_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
