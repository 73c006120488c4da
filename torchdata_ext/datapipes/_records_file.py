"""The file of a saved ``SharedList``: a line with the version, a line of JSON, and then the buffer.

This is a stored format (docs/formats.md).
"""

import json
import mmap
import os
import re
import sys
import weakref
from typing import Any, BinaryIO

import xxhash

from torchdata_ext._system import shm
from torchdata_ext.datapipes import _sources
from torchdata_ext.datapipes._records import Names, Records, stays_with_us

_VERSION = 1
_FIRST_LINE = re.compile(rb"torchdata-ext SharedList (\d+)\n")
_MOST_HEADER_BYTES = 1 << 20

_open: weakref.WeakValueDictionary[tuple[str, bytes], Records] = weakref.WeakValueDictionary()


class _MappedRecords(Records):
    """Records in a file. Another process of the loader maps the same file."""

    def __init__(self, count: int, view: memoryview, path: str, token: bytes) -> None:
        super().__init__(count, view)
        self.name, self.token = path, token

    def __reduce_ex__(self, protocol: Any) -> tuple[object, ...]:
        if stays_with_us():
            return _open_again, (self.name, self.token)
        return self._with_all_bytes(protocol, self.token)


def save(path: str, records: Records, names: Names) -> None:
    token = xxhash.xxh3_128_hexdigest(records.view)
    header = {"count": records.count, "bytes": len(records.view), "token": token, "names": sorted(names)}
    with _sources.replacing(path) as file:
        file.write(f"torchdata-ext SharedList {_VERSION}\n{json.dumps(header)}\n".encode())
        file.write(records.view)


def load(path: str) -> tuple[_MappedRecords, Names]:
    with open(path, "rb") as file:
        count, size, token, names = _read_header(file)
        start, end = file.tell(), os.fstat(file.fileno()).st_size
        if end != start + size:
            raise ValueError(
                f"{path} is {'truncated' if end < start + size else 'too long'}: it should have "
                f"{start + size:,} bytes, but has {end:,}. Save or copy it again."
            )
        view = shm.map_read_only(file, end, mmap.MADV_NORMAL)[start:].data.toreadonly()
    records = _MappedRecords(count, view, path, token)
    if not records.fills_its_buffer():
        raise ValueError(f"{path} is damaged: its records do not match its header. Save or copy it again.")
    _open[path, token] = records
    return records, {name: found for name in names if (found := _in_main_script(name[1])) is not None}


def _read_header(file: BinaryIO) -> tuple[int, int, bytes, list[tuple[str, str]]]:
    match = _FIRST_LINE.fullmatch(file.readline(64))
    if match is None:
        raise ValueError(
            f"{file.name} is not a saved SharedList, or its start is missing or changed. Give a file that "
            "SharedList.save() has written. For other records, use SharedList(records)."
        )
    if int(match[1]) > _VERSION:
        raise ValueError(
            f"{file.name} is a SharedList of format {int(match[1])}, and this torchdata-ext reads formats up "
            f"to {_VERSION}. Upgrade it."
        )
    try:
        header = json.loads(file.readline(_MOST_HEADER_BYTES))
        names = [(str(module), str(name)) for module, name in header["names"]]
        return int(header["count"]), int(header["bytes"]), bytes.fromhex(header["token"]), names
    except (ValueError, KeyError, TypeError, OverflowError):
        raise ValueError(f"{file.name} has a truncated or damaged header. Save or copy it again.") from None


def _in_main_script(name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _open_again(path: str, token: bytes) -> Records:
    if (known := _open.get((path, token))) is not None:
        return known
    records, _ = load(path)
    if records.token != token:
        raise ValueError(f"{path} has other records than when it was opened. Keep it while the loader lives.")
    return records
