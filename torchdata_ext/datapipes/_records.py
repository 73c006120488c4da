"""The buffer behind ``SharedList``: one pickle for each record, then a table of where they start.

This is a stored format (docs/formats.md). Pickles name ``_restore`` and ``_tensor``, so neither may be moved
or changed.
"""

from __future__ import annotations

import array
import contextlib
import io
import pickle
import reprlib
import struct
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from torchdata_ext._compat import pipes_compat
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._system import segments, shm
from torchdata_ext._transport import codec

_VERSION = 1
_PROTOCOL = 5
_SPAN = struct.Struct("<QQ")
_OFFSET_BYTES = 8
_CHUNK_BYTES = 1 << 20
_PRIVATE_BELOW_BYTES = 1 << 16  # a smaller list is not worth a descriptor, and is kept as plain bytes


# The main script's classes and functions, by the names under which records refer to them. A worker may be
# sent these by value, and then cannot find them by name.
Names = dict[tuple[str, str], object]


class Records(NotUserData):
    """The pickled records and their offsets, shared by a ``SharedList`` and all its slices and copies."""

    name = "a SharedList"

    def __init__(self, count: int, memory: segments.Segment | bytes | memoryview) -> None:
        self.count = count
        self._memory = memory
        self.view = memory.view if isinstance(memory, segments.Segment) else memoryview(memory)
        self._table = len(self.view) - _OFFSET_BYTES * (count + 1)

    def fills_its_buffer(self) -> bool:
        last_offset = int.from_bytes(self.view[-_OFFSET_BYTES:], "little")
        return self.count >= 0 and last_offset == self._table

    def load(self, index: int, names: Names) -> Any:
        start, end = _SPAN.unpack_from(self.view, self._table + _OFFSET_BYTES * index)
        try:
            if not names:
                return pickle.loads(self.view[start:end])
            unpickler = _RecordUnpickler(io.BytesIO(self.view[start:end]))
            unpickler.names = names
            return unpickler.load()
        except Exception as error:
            raise TypeError(
                f"Record {index} of {self.name} cannot be unpickled ({type(error).__name__}: {error}). Make "
                "its classes importable here, or store plain data. If a file is damaged, save it again."
            ) from error

    def _spans(self, indices: range) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.frombuffer(self.view, "<u8", self.count + 1, self._table)
        stop = indices.stop if indices.stop >= 0 else None  # a slice would count a negative stop from the end
        picked = slice(indices.start, stop, indices.step) if indices else slice(0)
        return offsets[:-1][picked], offsets[1:][picked]

    def size(self, indices: range) -> int:
        """Return the size of the buffer that ``only(indices)`` would make."""
        starts, ends = self._spans(indices)
        return int(ends.sum() - starts.sum()) + _OFFSET_BYTES * (len(indices) + 1)

    def only(self, indices: range) -> Records:
        """Copy just these records into a private buffer."""
        starts, ends = self._spans(indices)
        table = np.pad(ends - starts, (1, 0)).cumsum(dtype="<u8")
        parts = [self.view[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
        return Records(len(indices), b"".join([*parts, table.tobytes()]))

    def __deepcopy__(self, memo: dict[int, object]) -> Records:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[object, ...]:
        memory = self._memory
        if not isinstance(memory, segments.Segment):
            return _restore, (_VERSION, None, self.count, memory)
        if stays_with_us():
            return Records, (self.count, memory)
        return self._with_all_bytes(protocol, memory.token)

    def _with_all_bytes(self, protocol: int, token: bytes) -> tuple[object, ...]:
        data = pickle.PickleBuffer(self.view.toreadonly()) if protocol >= 5 else self.view.tobytes()
        return _restore, (_VERSION, token, self.count, data)


def stays_with_us() -> bool:
    """Whether what this thread is pickling will be opened only in this process, or in one that it starts."""
    return segments.can_send() or pipes_compat.pickle_stays_in_this_call()


def _restore(version: int, *fields: Any) -> Records:
    if version > _VERSION:
        raise ValueError(
            f"This SharedList was pickled in format {version}, and this torchdata-ext reads formats up to "
            f"{_VERSION}. Upgrade it."
        )
    token, count, data = fields
    if token is None:
        return Records(count, bytes(data))
    segment = segments.find(token)
    if segment is None:
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(shm.create(0))
            shm.write(file, data, 0)
            on_error.pop_all()
        segment = segments.Segment(file, token)
    return Records(count, segment)


def build(records: Iterable[Any]) -> tuple[Records, Names]:
    """Pickle the records one at a time, holding no more than a chunk of them outside shared memory."""
    chunk, offsets, written = io.BytesIO(), array.array("Q", [0]), 0
    pickler = _RecordPickler(chunk)
    with contextlib.ExitStack() as unless_shared:
        file = unless_shared.enter_context(shm.create(0))
        for record in records:
            try:
                pickler.dump(record)
            except Exception as error:
                raise TypeError(
                    f"Record {len(offsets) - 1} of a SharedList, {reprlib.repr(record)}, cannot be pickled "
                    f"({type(error).__name__}: {error}). Store plain data, such as a path in place of an "
                    "open file."
                ) from error
            pickler.memo = {}  # clear_memo() would take as long as the largest record so far
            size = chunk.tell()
            offsets.append(written + size)
            if size >= _CHUNK_BYTES:
                shm.write(file, chunk.getvalue(), written)
                written += size
                chunk.seek(0)
                chunk.truncate()
        table = np.frombuffer(offsets, np.uint64).astype("<u8", copy=False).view(np.uint8).data
        if offsets[-1] + len(table) < _PRIVATE_BELOW_BYTES:
            return Records(len(offsets) - 1, chunk.getvalue() + table), pickler.names
        shm.write(file, chunk.getvalue(), written)
        shm.write(file, table, offsets[-1])
        unless_shared.pop_all()
    return Records(len(offsets) - 1, segments.Segment(file)), pickler.names


class _RecordPickler(pickle.Pickler):
    """Stores tensors compactly and notes the main script's names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.names: Names = {}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (type, types.FunctionType)):
            if obj.__module__ in ("__main__", "__mp_main__"):
                self.names[obj.__module__, obj.__qualname__] = obj
        elif type(obj) is torch.Tensor and codec.is_dense(obj) and not vars(obj):
            data = bytearray(codec.tensor_bytes(obj))  # torch's own pickle takes many times as long to load
            return _tensor, (data, str(obj.dtype).removeprefix("torch."), tuple(obj.shape), obj.requires_grad)
        return NotImplemented


def _tensor(data: bytearray, dtype: str, shape: tuple[int, ...], requires_grad: bool) -> torch.Tensor:
    return codec.tensor_over(data, getattr(torch, dtype), shape).requires_grad_(requires_grad)


class _RecordUnpickler(pickle.Unpickler):
    """Looks the main script's classes up in ``names`` first."""

    names: Names

    def find_class(self, module: str, name: str) -> Any:
        found = self.names.get((module, name))
        return super().find_class(module, name) if found is None else found
