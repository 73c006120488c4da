"""A read-only list whose records lie, pickled, in one buffer that all processes share."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, TypeVar, overload

from torchdata_ext._pipes.traits import PipeTraits
from torchdata_ext._system.sizes import format_size
from torchdata_ext._transport.codec import View
from torchdata_ext.datapipes import _records, _records_file, _sources

_T_co = TypeVar("_T_co", covariant=True)
_OWN_ATTRIBUTES = ("_records", "_names", "_indices")


class SharedList(Sequence[_T_co], View, PipeTraits):
    """A read-only sequence of picklable records, of which one copy serves every worker.

    Reading a plain list changes reference counts, so each forked worker ends up with a copy of it. Here a
    read unpickles a fresh record, and writes to no shared page. Slices and copies share the buffer; an
    ordinary pickle contains it, and opens in any program.

    Args:
        iterable: The records. They are read once, one at a time, so a generator never has them all in memory.
    """

    _is_cheap = True

    def __init__(self, iterable: Iterable[_T_co] = ()) -> None:
        self._records: _records.Records
        self._names: _records.Names
        self._indices: range
        if type(iterable) is SharedList:
            self._records, self._names, self._indices = iterable._records, iterable._names, iterable._indices
            return
        try:
            records = iter(iterable)
        except TypeError as error:
            raise TypeError(
                f"SharedList takes an iterable of records, such as a list or a generator: {error}"
            ) from error
        self._records, self._names = _records.build(records)
        self._indices = range(self._records.count)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the records to a file for ``open``. It appears whole, or not at all."""
        is_all = self._indices == range(self._records.count)
        records = self._records if is_all else self._records.only(self._indices)
        _records_file.save(_sources.absolute(path), records, self._names)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> SharedList[Any]:
        """Map a file that ``save`` has written. All processes of a machine that do so share one copy.

        The records are pickles, so open only a file that you trust.
        """
        opened = cls.__new__(cls)
        opened._records, opened._names = _records_file.load(_sources.absolute(path))
        opened._indices = range(opened._records.count)
        return opened

    @property
    def nbytes(self) -> int:
        """The size of the buffer. For a slice, that of its own part."""
        return len(self._records.view) if self._is_whole() else self._records.size(self._indices)

    def _is_whole(self) -> bool:
        return len(self._indices) == self._records.count

    def _visible(self) -> SharedList[_T_co]:
        if self._is_whole():
            return self
        part = copy.copy(self)
        part._records, part._indices = self._records.only(self._indices), range(len(self._indices))
        return part

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: SupportsIndex) -> _T_co: ...

    @overload
    def __getitem__(self, index: slice) -> SharedList[_T_co]: ...

    def __getitem__(self, index: Any) -> Any:
        try:
            picked = self._indices[index]
        except IndexError:
            raise IndexError(f"Index {index} is outside a SharedList of {len(self):,} records") from None
        except TypeError:
            raise TypeError(f"A SharedList takes an integer or a slice as index, not {index!r}") from None
        if type(picked) is int:
            return self._records.load(picked, self._names)
        part = copy.copy(self)
        part._indices = picked
        return part

    def __iter__(self) -> Iterator[_T_co]:
        for index in self._indices:
            yield self._records.load(index, self._names)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, (SharedList, list)):
            return NotImplemented
        return other is self or (len(self) == len(other) and all(map(operator.eq, self, other)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self):,} records, {format_size(self.nbytes)}>"

    def __getstate__(self) -> dict[str, Any]:
        indices = self._indices.start, self._indices.stop, self._indices.step
        fields = {"records": self._records, "names": self._names, "indices": indices}
        return _sources.state_of(self, _OWN_ATTRIBUTES, **fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _sources.restore(self, state, "SharedList", newest=1)
        self._records, self._names, self._indices = state["records"], state["names"], range(*state["indices"])
