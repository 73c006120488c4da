"""The kernel's account of a process's pages: ``smaps_rollup``, ``smaps`` and ``maps``.

Reading either of the first two walks the process's page tables, at a cost in proportion to its RSS.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from torchdata_ext._system import resources

FileId = tuple[int, int]  # device, inode

_FIELD = re.compile(r"\n(Rss|Pss\w*|Private_Clean|Private_Dirty|Anonymous|Swap|SwapPss): +(\d+) kB")
_ENTRY = re.compile(r"\n(?=[0-9a-f]+-)")
_AREA = re.compile(r"(\w+)-(\w+) (\S+) (\w+) (\w+):(\w+) (\d+) *(.*)")
_RANDOM_FLAG = re.compile(r"\nVmFlags:.* rr\b")
_NAMELESS = ("/memfd:", "/dev/zero", "/SYSV", "[anon_shmem:")  # on a tmpfs that no mount table lists


class Pages(NamedTuple):
    """One process's bytes; ``anonymous``, ``file`` and ``shared`` add up to ``pss``."""

    rss: int
    pss: int
    uss: int
    anonymous: int
    file: int
    shared: int
    swap: int
    resident_anonymous: int  # the part of ``rss``


class Area(NamedTuple):
    """One line of ``maps``: a range of addresses, and what is mapped there."""

    address: int
    size: int
    flags: str  # such as "rw-p"
    offset: int
    file: FileId
    path: str

    def is_shared_memory(self, tmpfs: Collection[int]) -> bool:
        device = self.file[0]  # memory-backed filesystems have devices with major number 0
        return os.major(device) == 0 and (device in tmpfs or self.path.startswith(_NAMELESS))


def read(pid: int | str, name: str) -> str:
    return resources.read(f"{resources.PROC}/{pid}/{name}")


def areas(pid: int | str, named: str = "") -> Iterator[Area]:
    """Those whose lines hold this text. This walks no page table."""
    lines = (line for line in read(pid, "maps").split("\n") if named in line)
    return map(_area, filter(None, map(_AREA.match, lines)))


def areas_with_sizes(pid: int | str) -> Iterator[tuple[Area, Counter[str]]]:
    for entry in _ENTRY.split(read(pid, "smaps")):
        if match := _AREA.match(entry):
            yield _area(match), _sizes(entry)


def advised_random(pid: int) -> Iterator[Area]:
    """The areas that have been given ``MADV_RANDOM``."""
    for entry in _ENTRY.split(read(pid, "smaps")):
        if _RANDOM_FLAG.search(entry) and (match := _AREA.match(entry)):
            yield _area(match)


def rollup(pid: int | str) -> Counter[str]:
    return _sizes(read(pid, "smaps_rollup"))


def tmpfs_devices(pid: int) -> set[int]:
    mounts = (line.split() for line in read(pid, "mountinfo").split("\n") if " - tmpfs " in line)
    return {os.makedev(*map(int, mount[2].split(":"))) for mount in mounts}


def pages(pid: int, tmpfs: Collection[int]) -> Pages | None:
    sums = rollup(pid)
    if "Pss_Anon" not in sums:  # before Linux 5.3
        sums = Counter()
        for area, sizes in areas_with_sizes(pid):
            kind = "Pss_Shmem" if area.is_shared_memory(tmpfs) else "Pss_File"
            sizes["Pss_Anon"] = anonymous_pss(sizes)
            sizes[kind] = sizes["Pss"] - sizes["Pss_Anon"]
            sums.update(sizes)
    if not sums["Rss"] and not sums["SwapPss"]:
        return None
    return Pages(
        rss=sums["Rss"],
        pss=sums["Pss"],
        uss=sums["Private_Clean"] + sums["Private_Dirty"],
        anonymous=sums["Pss_Anon"],
        file=sums["Pss_File"],
        shared=sums["Pss_Shmem"],
        swap=sums["SwapPss"],
        resident_anonymous=sums["Anonymous"],
    )


def anonymous_pss(sizes: Counter[str]) -> int:
    """Return the anonymous part of an area's PSS: an estimate if it is a partly written file mapping."""
    return sizes["Pss"] * sizes["Anonymous"] // (sizes["Rss"] or 1)


def _sizes(text: str) -> Counter[str]:
    return Counter({name: int(kib) * 1024 for name, kib in _FIELD.findall(text)})


def _area(match: re.Match[str]) -> Area:
    start, end, flags, offset, major, minor, inode, path = match.groups()
    file = os.makedev(int(major, 16), int(minor, 16)), int(inode)
    return Area(int(start, 16), int(end, 16) - int(start, 16), flags, int(offset, 16), file, path)
