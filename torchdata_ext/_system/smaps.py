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

_FIELD = re.compile(rb"\n(Rss|Pss\w*|Private_Clean|Private_Dirty|Anonymous|SwapPss): +(\d+) kB")
_ENTRY = re.compile(rb"\n(?=[0-9a-f]+-)")
# Memory-backed filesystems have devices with major number 0.
_VIRTUAL_FILE = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) \S+ \S+ 00:([0-9a-f]+) (\d+) +(.*)")
_NAMELESS = (b"/memfd:", b"/dev/zero", b"/SYSV", b"[anon_shmem:")  # on a tmpfs that no mount table lists


class Pages(NamedTuple):
    """One process's bytes, from ``pages()``; ``anonymous``, ``file`` and ``shared`` add up to ``pss``."""

    rss: int
    pss: int
    uss: int
    anonymous: int
    file: int
    shared: int
    swap: int
    resident_anonymous: int  # the part of ``rss``


class SharedMapping(NamedTuple):
    """One line of a process's ``maps`` that refers to shared memory."""

    file: FileId
    size: int


def read(pid: int, name: str) -> bytes:
    """Return the file, or nothing if the process is gone or may not be read."""
    try:
        with open(resources.PROC / str(pid) / name, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def tmpfs_devices(pid: int) -> set[int]:
    mounts = (line.split() for line in read(pid, "mountinfo").splitlines() if b" - tmpfs " in line)
    return {os.makedev(*map(int, mount[2].split(b":"))) for mount in mounts}


def pages(pid: int, tmpfs: Collection[int]) -> Pages | None:
    sums = _fields(read(pid, "smaps_rollup"))
    if b"Pss_Anon" not in sums:  # before Linux 5.3
        sums = _roll_up(pid, tmpfs)
    if not sums[b"Rss"] and not sums[b"SwapPss"]:
        return None
    return Pages(
        rss=sums[b"Rss"],
        pss=sums[b"Pss"],
        uss=sums[b"Private_Clean"] + sums[b"Private_Dirty"],
        anonymous=sums[b"Pss_Anon"],
        file=sums[b"Pss_File"],
        shared=sums[b"Pss_Shmem"],
        swap=sums[b"SwapPss"],
        resident_anonymous=sums[b"Anonymous"],
    )


def shared_mappings(pid: int, tmpfs: Collection[int]) -> list[SharedMapping]:
    """List the mappings of shared memory. This walks no page table."""
    lines = (line for line in read(pid, "maps").split(b"\n") if b" 00:" in line)
    return [mapping for line in lines if (mapping := _shared_mapping(line, tmpfs))]


def shared_pss(pid: int, tmpfs: Collection[int], files: Collection[FileId]) -> int:
    """Return the part of the process's PSS that is pages of these shared files."""
    total = 0
    for entry in _entries(pid):
        mapping = _shared_mapping(entry, tmpfs)
        if mapping and mapping.file in files:
            fields = _fields(entry)
            total += fields[b"Pss"] - _anonymous_pss(fields)
    return total


def _roll_up(pid: int, tmpfs: Collection[int]) -> Counter[bytes]:
    sums: Counter[bytes] = Counter()
    for entry in _entries(pid):
        fields = _fields(entry)
        anonymous = fields[b"Pss_Anon"] = _anonymous_pss(fields)
        fields[b"Pss_Shmem" if _shared_mapping(entry, tmpfs) else b"Pss_File"] = fields[b"Pss"] - anonymous
        sums.update(fields)
    return sums


def _anonymous_pss(fields: Counter[bytes]) -> int:
    """Return the anonymous part of a mapping's PSS: an estimate if it is a partly written file mapping."""
    return fields[b"Pss"] * fields[b"Anonymous"] // (fields[b"Rss"] or 1)


def _entries(pid: int) -> Iterator[bytes]:
    return filter(None, _ENTRY.split(read(pid, "smaps")))


def _fields(text: bytes) -> Counter[bytes]:
    return Counter({name: int(kib) * 1024 for name, kib in _FIELD.findall(text)})


def _shared_mapping(entry: bytes, tmpfs: Collection[int]) -> SharedMapping | None:
    match = _VIRTUAL_FILE.match(entry)
    if match is None:
        return None
    start, end, minor, inode, path = match.groups()
    device = os.makedev(0, int(minor, 16))
    if device not in tmpfs and not path.startswith(_NAMELESS):
        return None
    return SharedMapping((device, int(inode)), int(end, 16) - int(start, 16))
