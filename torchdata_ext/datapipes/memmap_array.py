"""Rows of a ``.npy`` or raw file, read through a memory map that is never pickled."""

import ast
import math
import mmap
import operator
import os
import re
import zipfile
from collections.abc import Sequence
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import Dataset

from torchdata_ext._system import shm
from torchdata_ext.datapipes import _page_faults, _sources

_STATE_VERSION = 1
_OWN_ATTRIBUTES = ("_path", "_layout", "_advice", "_array")
_ADVICE = {"normal": mmap.MADV_NORMAL, "random": mmap.MADV_RANDOM, "sequential": mmap.MADV_SEQUENTIAL}
_NPY_MAGIC = b"\x93NUMPY"
_MAX_HEADER_BYTES = 1 << 20


class _FileLayout(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int
    fortran_order: bool
    is_npy: bool

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


class MemmapArray(Dataset[Any]):
    """A read-only array on disk, as a map-style dataset of its rows.

    It pickles as its path. The file is mapped at the first read and stays mapped while the object lives.
    Indexing is NumPy's, but the result is a copy: writable, C-ordered and in native byte order. A row of a
    structured array is a dict of its fields, and an array of strings is a list, so that both collate.

    Args:
        path: A ``.npy`` file, or a raw file of C-ordered values.
        dtype: The type of a raw file's values. For a ``.npy`` file it is only checked.
        shape: The shape of the whole array; ``(-1, 3, 32)`` takes the number of rows from the file's size.
            The default for a raw file is one value to a row. For a ``.npy`` file it is only checked.
        offset: Bytes to skip at the start of a raw file.
        advice: How the system should read ahead: ``"normal"``, ``"random"`` (not at all; for small
            shuffled rows of a file larger than memory) or ``"sequential"`` (further).
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        shape: int | Sequence[int] | None = None,
        *,
        offset: int = 0,
        advice: Literal["normal", "random", "sequential"] = "normal",
    ) -> None:
        if advice not in _ADVICE:
            raise ValueError(f"advice must be 'normal', 'random' or 'sequential', got {advice!r}")
        self._path = _sources.absolute(path)
        self._advice = advice
        self._array: np.ndarray | None = None
        with open(self._path, "rb") as file:
            self._layout = _find_layout(file, dtype, shape, offset)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of the values that are returned: the file's, in native byte order."""
        return self._layout.dtype.newbyteorder("=")

    def __len__(self) -> int:
        return self._layout.shape[0]

    def __getitem__(self, index: Any) -> Any:
        array = self._array
        if array is None:  # threads may each map it here; all but one mapping end with their read
            array = self._array = self._map()
        if isinstance(index, torch.Tensor):
            index = index.numpy()  # NumPy would take a tensor of one index for an integer
        try:
            if _page_faults.threads_take_turns():
                _page_faults.read_row_without_the_gil(array, index)
            return _copy_out(array[index])
        except IndexError as error:
            raise IndexError(f"{self._path}: {error}") from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._path!r}, dtype={self._layout.dtype}, shape={self.shape})"

    def __getstate__(self) -> dict[str, Any]:
        fields = {"path": self._path, "advice": self._advice, **self._layout._asdict()}
        return _sources.state_of(self, _OWN_ATTRIBUTES, version=_STATE_VERSION, **fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _sources.restore(self, state, "MemmapArray", _STATE_VERSION)
        self._path, self._advice, self._array = state["path"], state["advice"], None
        self._layout = _FileLayout(*(state[name] for name in _FileLayout._fields))

    def _map(self) -> np.ndarray:
        layout = self._layout
        with open(self._path, "rb") as file:
            if layout.is_npy and _read_npy_header(file) != layout:
                raise ValueError(
                    f"{self._path} has changed: it held {layout.dtype} of shape {layout.shape} when this "
                    "MemmapArray was made. Make a new one."
                )
            _check_complete(file, layout)
            if layout.end == layout.offset:  # zero bytes cannot be mapped
                return np.empty(layout.shape, layout.dtype)
            # Python's mmap keeps a descriptor open, which would limit a dataset to about a thousand files.
            buffer = shm.map_read_only(file, layout.end, _ADVICE[self._advice])
        order: Literal["C", "F"] = "F" if layout.fortran_order else "C"
        array = np.ndarray(layout.shape, layout.dtype, buffer, layout.offset, order=order)
        array.flags.writeable = False
        return array


def _copy_out(value: Any) -> Any:
    """Turn what NumPy's indexing gave into something that owns its data and that torch can collate."""
    dtype = value.dtype
    if dtype.names is not None:
        return {name: _copy_out(value[name]) for name in dtype.names}
    if dtype.kind in "SUV":
        return value.tolist()
    if isinstance(value, np.ndarray):
        return value.astype(dtype if dtype.isnative else dtype.newbyteorder("="), order="C")
    # Torch collates most NumPy scalars, but bool and uint64 only as arrays.
    return np.array(value) if dtype.kind == "b" or dtype == np.uint64 else value


def _find_layout(file: BinaryIO, dtype: DTypeLike | None, shape: Any, offset: int) -> _FileLayout:
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        raise ValueError(f"{file.name} is empty (0 bytes). Write or copy it again.")
    dims = None if shape is None else _parse_shape(file.name, shape)
    layout = _read_npy_header(file)
    if layout is None:
        file.seek(0)
        if file.read(4) == b"PK\x03\x04" and not offset and zipfile.is_zipfile(file):
            raise ValueError(
                f"{file.name} is a zip archive (.npz or torch.save), which cannot be mapped. "
                "Write each array to a file of its own with numpy.save."
            )
        if dtype is None:
            raise ValueError(
                f"{file.name} has no .npy header. If it holds raw values, give their type and shape, "
                "such as dtype='float32', shape=(-1, 128)."
            )
        return _raw_layout(file.name, size, np.dtype(dtype), dims or (-1,), offset)

    _check_complete(file, layout)
    if dims is not None and dims[0] == -1:
        dims = (layout.shape[0], *dims[1:])
    dtype_agrees = dtype is None or np.dtype(dtype).newbyteorder("=") == layout.dtype.newbyteorder("=")
    if not dtype_agrees or dims not in (None, layout.shape) or offset not in (0, layout.offset):
        raise ValueError(
            f"{file.name} is a .npy file of {layout.dtype} with shape {layout.shape}, but got "
            f"dtype={dtype!r}, shape={shape!r}, offset={offset!r}. Leave these out; they are for raw files."
        )
    return layout


def _parse_shape(path: str, shape: Any) -> tuple[int, ...]:
    try:
        dims = tuple(operator.index(n) for n in (shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"{path}: shape must be integers, such as (-1, 128); got {shape!r}") from None
    if not dims or dims[0] < -1 or any(n < 0 for n in dims[1:]):
        raise ValueError(f"{path}: shape must be sizes, of which only the first may be -1; got {shape!r}")
    return dims


def _raw_layout(path: str, size: int, dtype: np.dtype, dims: tuple[int, ...], offset: int) -> _FileLayout:
    _reject_objects(path, dtype)
    if not isinstance(offset, int | np.integer) or not 0 <= offset < size:
        raise ValueError(f"{path} has {size} bytes, so offset must be from 0 to {size - 1}; got {offset!r}")
    row_shape, dtype = dims[1:] + dtype.shape, dtype.base  # a dtype such as "(3,)f4" adds dimensions
    row_bytes = math.prod(row_shape) * dtype.itemsize
    if row_bytes == 0:
        raise ValueError(f"{path}: a row of {dtype} with shape {row_shape} has no bytes. Correct either.")
    data_bytes = size - int(offset)
    rows, rest = divmod(data_bytes, row_bytes)
    if rest:
        raise ValueError(
            f"{path} has {data_bytes} bytes of data, which is no whole number of rows: a row of {dtype} with "
            f"shape {row_shape} takes {row_bytes}, leaving {rest} over. Either the file is truncated, or "
            "dtype, shape or offset is wrong."
        )
    if dims[0] > rows:
        raise ValueError(
            f"{path} holds {rows} rows, but shape={dims} asks for {dims[0]}. Either the file is truncated, "
            "or dtype or shape is wrong."
        )
    if dims[0] not in (-1, rows):
        raise ValueError(
            f"{path} holds {rows} rows, but shape={dims} covers only {dims[0]}. shape is that of the whole "
            f"array: use {(-1, *dims[1:])}, or {(-1, *dims)} if you gave the shape of one row."
        )
    return _FileLayout(dtype, (rows, *row_shape), int(offset), fortran_order=False, is_npy=False)


def _read_npy_header(file: BinaryIO) -> _FileLayout | None:
    """Parse the header, if there is one. NumPy has no public reader for version 3 (Unicode field names)."""
    if file.read(len(_NPY_MAGIC)) != _NPY_MAGIC:
        return None
    try:
        major, _minor = file.read(2)
        length = int.from_bytes(file.read({1: 2, 2: 4, 3: 4}[major]), "little")
        raw = file.read(min(length, _MAX_HEADER_BYTES))
        if len(raw) < length:
            raise ValueError(f"{len(raw)} of {length} bytes could be read")
        text = raw.decode("utf-8" if major == 3 else "latin-1")
        try:
            header = ast.literal_eval(text)
        except SyntaxError:
            header = ast.literal_eval(re.sub(r"(?<=\d)L\b", "", text))  # Python 2 wrote sizes as 10L
        dtype = np.lib.format.descr_to_dtype(header["descr"])
        shape = tuple(operator.index(n) for n in header["shape"])
        if any(n < 0 for n in shape):
            raise ValueError(f"shape {shape}")
        layout = _FileLayout(dtype, shape, file.tell(), bool(header["fortran_order"]), is_npy=True)
    except (ValueError, SyntaxError, TypeError, KeyError) as error:
        raise ValueError(
            f"{file.name} has a truncated or damaged .npy header ({error}). Write or copy it again."
        ) from error
    _reject_objects(file.name, dtype)
    if not shape:
        raise ValueError(f"{file.name} holds a single value, which has no rows. Read it with numpy.load.")
    return layout


def _reject_objects(path: str, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise ValueError(
            f"{path}: an array of Python objects (dtype {dtype}) cannot be mapped. Save it with a numeric or "
            "fixed-width dtype, or put the records in a SharedList."
        )


def _check_complete(file: BinaryIO, layout: _FileLayout) -> None:
    size = os.fstat(file.fileno()).st_size
    if size < layout.end:
        raise ValueError(
            f"{file.name} is truncated: {layout.dtype} of shape {layout.shape} needs {layout.end} bytes, "
            f"but the file has {size}. Write or copy it again."
        )
