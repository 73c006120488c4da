"""The file in which scans are saved for later runs.

It is one line that says what it is, then gzipped JSON, whose checksum shows any damage. It holds no pickle,
so reading it runs no code. An entry counts only while its video has the same size and time of change, and the
whole file only for the same index format and PyAV, since another FFmpeg may split packets differently.
"""

import base64
import contextlib
import gzip
import json
import os
from typing import NamedTuple

from torchdata_ext.datapipes import _sources
from torchdata_ext.datapipes._video.container import import_av
from torchdata_ext.datapipes._video.index import FORMAT as INDEX_FORMAT
from torchdata_ext.datapipes._video.index import VideoIndex
from torchdata_ext.datapipes._video.orientation import Orientation
from torchdata_ext.datapipes._video.scan import Scan

_FIRST_LINE = b"torchdata-ext video scans\n"
_VERSION = 1

Stamp = tuple[int, int]  # a file's size, and its time of change in nanoseconds


class SavedScan(NamedTuple):
    """The scan of one video, and the video's stamp from just before that scan."""

    stamp: Stamp
    scan: Scan


class DamagedError(ValueError):
    """The file is a scan cache, but not as it was written."""


def stamp(path: str) -> Stamp | None:
    """None if the file cannot be reached; its scan will then say why."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def load(cache: str) -> dict[str, SavedScan]:
    """Return the entries by path. A cache that is missing, empty or from other versions has none."""
    try:
        with open(cache, "rb") as file:
            start = file.read(len(_FIRST_LINE))
            if not _FIRST_LINE.startswith(start.rstrip()):
                raise ValueError(
                    f"scan_cache={cache!r} is not a saved scan, or its first line is damaged. It was left as "
                    "it is. Give another path, or delete the file."
                )
            data = file.read()
    except FileNotFoundError:
        return {}
    except IsADirectoryError:
        raise IsADirectoryError(
            f"scan_cache={cache!r} is a folder. Give a file, such as {os.path.join(cache, 'videos.scan')!r}."
        ) from None
    if not start:
        return {}
    try:
        saved = json.loads(gzip.decompress(data))
        if saved["versions"] != _versions():
            return {}
        entries = {
            path: SavedScan((size, changed), Scan(base64.b64decode(index), Orientation(*orientation)))
            for path, (size, changed, index, orientation) in saved["videos"].items()
        }
        for entry in entries.values():
            VideoIndex.unpack(entry.scan.packed_index)
    except MemoryError:
        raise
    except Exception as error:
        raise DamagedError(str(error)) from error
    return entries


def add(cache: str, entries: dict[str, SavedScan]) -> None:
    """Add to what the file holds by now."""
    with contextlib.suppress(DamagedError):
        entries = load(cache) | entries
    videos = {
        path: [*stamp, base64.b64encode(scan.packed_index).decode(), scan.orientation]
        for path, (stamp, scan) in entries.items()
    }
    text = json.dumps({"versions": _versions(), "videos": videos})
    with _sources.replacing(cache) as file:
        file.write(_FIRST_LINE + gzip.compress(text.encode(), compresslevel=1))


def _versions() -> list[object]:
    return [_VERSION, INDEX_FORMAT, import_av().__version__]
