"""Finds the file behind an address, so that another process can map it instead of being sent its bytes."""

import bisect
import dataclasses
import mmap
import os

_MAPS = "/proc/self/maps"
_SMAPS = "/proc/self/smaps"


@dataclasses.dataclass(eq=False)
class Region:
    """A mapped range of a file, found by ``MappedFiles``, that unpickles as an ``mmap`` of the same range."""

    address: int
    size: int
    path: str
    offset: int
    access: int  # one of mmap.ACCESS_*

    def __reduce__(self) -> tuple[object, ...]:
        status = os.stat(self.path)
        size = min(self.size, status.st_size - self.offset)
        return _map_again, (self.path, status.st_ino, self.offset, size, self.access)


def _map_again(path: str, inode: int, offset: int, size: int, access: int) -> mmap.mmap:
    fix = "Keep it as it is while the loader lives, or pass multiprocessing_context='fork'."
    try:
        with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_ino == inode and status.st_size >= offset + size:
                return mmap.mmap(file.fileno(), size, access=access, offset=offset)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}, which the graph has memory-mapped, is gone. {fix}") from None
    raise OSError(f"{path}, which the graph has memory-mapped, was replaced or truncated. {fix}")


class MappedFiles:
    """The named files that this process maps when the object is made; only Linux lists them."""

    def __init__(self) -> None:
        self.listed = os.path.exists(_MAPS)
        self._regions = _read_regions() if self.listed else []
        self._starts = [region.address for region in self._regions]
        self._usable: dict[Region, bool] = {}
        self._written: list[int] | None = None

    def find(self, start: int, end: int) -> Region | None:
        """The region that holds these addresses, if its file still holds the same bytes."""
        index = bisect.bisect_right(self._starts, start) - 1
        region = self._regions[index] if index >= 0 else None
        if region is None or end > region.address + region.size:
            return None
        if region not in self._usable:
            self._usable[region] = os.path.isfile(region.path) and not self._was_modified(region)
        return region if self._usable[region] else None

    def _was_modified(self, region: Region) -> bool:
        if region.access != mmap.ACCESS_COPY:
            return False
        if self._written is None:
            self._written = _written_mappings()
        return any(0 <= address - region.address < region.size for address in self._written)


def _read_regions() -> list[Region]:
    regions: list[Region] = []
    with open(_MAPS, "rb") as lines:
        for line in lines:
            span, flags, offset, _, _, *name = line.rstrip(b"\n").split(maxsplit=5)
            if not name or not name[0].startswith(b"/") or name[0].endswith(b" (deleted)"):
                continue
            start, end = (int(address, 16) for address in span.split(b"-"))
            shared = mmap.ACCESS_WRITE if b"w" in flags else mmap.ACCESS_READ
            access = shared if b"s" in flags else mmap.ACCESS_COPY
            region = Region(start, end - start, os.fsdecode(name[0]), int(offset, 16), access)
            if regions and _continues(regions[-1], region):  # madvise on a part splits a mapping
                regions[-1].size += region.size
            else:
                regions.append(region)
    return regions


def _continues(first: Region, second: Region) -> bool:
    adjacent = second.address - first.address == second.offset - first.offset == first.size
    return adjacent and (first.path, first.access) == (second.path, second.access)


def _written_mappings() -> list[int]:
    """Return the start address of each mapping with anonymous pages, which a write to a private one makes."""
    found, start = [], 0
    with open(_SMAPS, "rb") as lines:
        for line in lines:
            first, second = line.split(maxsplit=2)[:2]
            if not first.endswith(b":"):
                start = int(first.partition(b"-")[0], 16)
            elif first in (b"Anonymous:", b"Swap:") and int(second):
                found.append(start)
    return found
