"""A head's items on their way to workers.

Each is pickled alone, so that a map which changes one in place sees the same whatever shares its task. Large
ones go into one file for each entry, which the scheduler passes on without reading it.
"""

import pickle
from typing import Any, NamedTuple

from torchdata_ext._transport import codec
from torchdata_ext._transport.item_file import ItemFile

_SLOT_BYTES = 40  # a list entry and a small object
_LEAST_ATTACHED_BYTES = 16 << 10  # of an item
_LEAST_FILE_BYTES = 1 << 20  # of an entry, if all its items were like that one


class Boxed(NamedTuple):
    data: bytes


class Attached(NamedTuple):
    """An item that lies in a file: its arrays, and last its pickle."""

    file: ItemFile
    spans: list[tuple[int, int]]


def box(item: Any) -> Any:
    return item if type(item) in codec.ATOMS else Boxed(codec.pack_for_workers(item).stream)


class EntryBoxer:
    """Boxes a stream's items, of which each ``size`` make an entry."""

    def __init__(self, size: int) -> None:
        self._least = max(_LEAST_ATTACHED_BYTES, _LEAST_FILE_BYTES // size)
        self._file: ItemFile | None = None

    def box(self, item: Any) -> Any:
        if type(item) in codec.ATOMS and not (type(item) is bytes and len(item) >= self._least):
            return item
        stream, arrays = codec.pack_for_workers(item, _LEAST_ATTACHED_BYTES)
        if len(stream) + sum(map(len, arrays)) < self._least:
            return box(item) if arrays else Boxed(stream)
        self._file = self._file or ItemFile.create()
        return Attached(self._file, [self._file.append(part) for part in (*arrays, memoryview(stream))])

    def end_entry(self) -> None:
        self._file = None


def all_ints(items: list[Any]) -> bool:
    return set(map(type, items)) == {int}


def box_all(items: list[Any]) -> list[Any]:
    return items if all_ints(items) else list(map(box, items))


def unbox_all(items: list[Any]) -> list[Any]:
    return items if all_ints(items) else list(map(unbox, items))


def unbox(item: Any) -> Any:
    if type(item) is Attached:
        *arrays, stream = (item.file.read(*span) for span in item.spans)
        return pickle.loads(stream.data, buffers=arrays)
    return pickle.loads(item.data) if type(item) is Boxed else item


def size(items: list[Any]) -> int:
    total = _SLOT_BYTES * len(items)
    if all_ints(items):
        return total
    for item in items:
        data = item.data if type(item) is Boxed else item
        if type(data) in (str, bytes):
            total += len(data)
        elif type(data) is Attached:
            total += sum(length for _, length in data.spans)
    return total


class Sealed(NamedTuple):
    """A batch's number and its boxed items, in the least memory in which a lane's log can keep them."""

    content: bytes | tuple[int, list[Any]]
    nbytes: int

    @staticmethod
    def of(index: int, items: list[Any]) -> "Sealed":
        """A log limits its entries by their bytes, so only a large one may hold a descriptor."""
        if Attached in map(type, items) and (nbytes := size(items)) > _LEAST_FILE_BYTES:
            return Sealed((index, items), nbytes)
        return Sealed(data := pickle.dumps((index, items), 5), len(data))

    def open(self) -> tuple[int, list[Any]]:
        return pickle.loads(self.content) if isinstance(self.content, bytes) else self.content
