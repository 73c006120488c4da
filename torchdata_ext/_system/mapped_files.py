"""Finds the file behind an address, so that another process can map it instead of being sent its bytes."""

import bisect
import dataclasses
import functools
import mmap
import os
import platform

from torchdata_ext._system import smaps

_MAPS = "/proc/self/maps"


@dataclasses.dataclass(eq=False)
class Region:
    """A mapped range of a file that unpickles as an ``mmap`` of the same range."""

    address: int
    size: int
    path: str
    offset: int
    access: int  # one of mmap.ACCESS_*

    def __reduce__(self) -> tuple[object, ...]:
        status = os.stat(self.path)
        size = min(self.size, status.st_size - self.offset)
        return _map_again, (self.path, platform.node(), status.st_ino, self.offset, size, self.access)


def _map_again(path: str, machine: str, inode: int, offset: int, size: int, access: int) -> mmap.mmap:
    fix = "Keep it as it is while the loader lives, or pass multiprocessing_context='fork'."
    if machine != platform.node():
        fix = f"It must be the same file under the same path on {platform.node()} as on {machine}."
    try:
        with open(path, "r+b" if access == mmap.ACCESS_WRITE else "rb") as file:
            status = os.fstat(file.fileno())
            is_same = status.st_ino == inode or machine != platform.node()  # which may have its own copy
            if is_same and status.st_size >= offset + size:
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
        return any(0 <= address - region.address < region.size for address in self._written)

    @functools.cached_property
    def _written(self) -> list[int]:
        """Where each area with anonymous pages starts. A write to a private mapping makes those."""
        areas = smaps.areas_with_sizes("self")
        return [area.address for area, sizes in areas if sizes["Anonymous"] or sizes["Swap"]]


def _read_regions() -> list[Region]:
    regions: list[Region] = []
    for area in smaps.areas("self"):
        if not area.path.startswith("/") or area.path.endswith(" (deleted)"):
            continue
        shared = mmap.ACCESS_WRITE if "w" in area.flags else mmap.ACCESS_READ
        access = shared if "s" in area.flags else mmap.ACCESS_COPY
        region = Region(area.address, area.size, area.path, area.offset, access)
        if regions and _continues(regions[-1], region):  # madvise on a part splits a mapping
            regions[-1].size += region.size
        else:
            regions.append(region)
    return regions


def _continues(first: Region, second: Region) -> bool:
    adjacent = second.address - first.address == second.offset - first.offset == first.size
    return adjacent and (first.path, first.access) == (second.path, second.access)
