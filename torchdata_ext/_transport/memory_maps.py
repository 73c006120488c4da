"""Pickle arrays and tensors that lie in a memory-mapped file as a place in that file."""

import dataclasses
import mmap
import os
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat import torch_compat
from torchdata_ext._system.mapped_files import MappedFiles, Region
from torchdata_ext._transport import codec


class MemoryMaps:
    """For one pickle: all views of a mapping come out as views of one mapping again."""

    def __init__(self) -> None:
        self._files = MappedFiles()
        self._declared: dict[int, Region] = {}
        self._writable: dict[Region, Region] = {}

    def reduce(self, obj: Any) -> Any:
        """A value for ``reducer_override``. It is NotImplemented for what has to be copied."""
        if type(obj) in (np.ndarray, np.memmap):
            return self._reduce_array(obj)
        if type(obj) is torch.Tensor:
            return self._reduce_tensor(obj)
        return NotImplemented

    def _reduce_array(self, array: np.ndarray) -> Any:
        if array.base is None or not array.nbytes or array.dtype.hasobject:
            return NotImplemented
        address = array.ctypes.data
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
        start = address + sum(reach for reach in reaches if reach < 0)
        end = address + sum(reach for reach in reaches if reach > 0) + array.itemsize
        region = self._files.find(start, end) if self._files.listed else self._declared_region(array)
        if region is None:
            return NotImplemented
        attributes = {k: v for k, v in getattr(array, "__dict__", {}).items() if k != "_mmap"}
        layout = array.shape, array.dtype, address - region.address, array.strides
        return _array, (type(array), region, *layout, array.flags.writeable, attributes)

    def _declared_region(self, array: Any) -> Region | None:
        """Where the system does not list mappings, go by what the ``numpy.memmap`` says of itself."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        if not isinstance(array, np.memmap) or array.mode == "c" or not os.path.isfile(array.filename or ""):
            return None
        if id(array) not in self._declared:
            slack = array.offset % mmap.ALLOCATIONGRANULARITY
            access = mmap.ACCESS_READ if array.mode == "r" else mmap.ACCESS_WRITE
            address, size, offset = array.ctypes.data - slack, array.nbytes + slack, array.offset - slack
            self._declared[id(array)] = Region(address, size, str(array.filename), offset, access)
        return self._declared[id(array)]

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        special = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor)
        if special or not codec.is_dense(tensor) or not tensor.numel():
            return NotImplemented
        if torch_compat.is_shared_storage(tensor.untyped_storage()):  # it must stay shared in torch's eyes
            return NotImplemented
        shape, strides, address = tuple(tensor.shape), tensor.stride(), tensor.data_ptr()
        count = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        region = self._files.find(address, address + count * tensor.element_size())
        if region is None:
            return NotImplemented
        if region.access == mmap.ACCESS_READ:  # torch has no read-only tensors
            region = self._writable.setdefault(region, dataclasses.replace(region, access=mmap.ACCESS_COPY))
        return _tensor, (region, tensor.dtype, count, address - region.address, shape, strides)


def _array(
    cls: type[np.ndarray],
    mapping: mmap.mmap,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    writeable: bool,
    attributes: dict[str, Any],
) -> np.ndarray:
    array = np.ndarray.__new__(cls, shape, dtype, mapping, offset, strides)
    if not writeable:
        array.flags.writeable = False
    if cls is np.memmap:
        vars(array).update(attributes, _mmap=mapping)
    return array


def _tensor(mapping: mmap.mmap, dtype: torch.dtype, count: int, offset: int, shape: Any, strides: Any) -> Any:
    return torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset).as_strided(shape, strides)
