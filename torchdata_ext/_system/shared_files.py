"""Shared memory that a group of processes keeps alive, and the part of it that their PSS misses.

A page counts towards PSS only while it is in some page table. A batch that waits in a queue is in none: the
worker has unmapped it, and the consumer has not mapped it yet.
"""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from torchdata_ext._system import process_tree, resources, shm, smaps

_SHM = "/dev/shm"
_SHARED_FILES = (f"{_SHM}/", "/memfd:")
_OUR_FILES = f"/memfd:{shm.NAME} "
_LARGEST_STATUS_PAGE = 64 << 10  # each worker maps one, which is not worth a walk of its pages
_TORCH_SEGMENT = re.compile(r"torch_(\d+)_")  # the "file_system" strategy holds no descriptor, only this name
_BLOCK_BYTES = 512  # the unit of st_blocks
_NEGLIGIBLE_BYTES = 2**20  # multiprocessing maps a page for each lock; those are not worth a second walk


def shm_usage(pid: int) -> tuple[int, int] | None:
    """Return the used and the total bytes of the /dev/shm that this process sees."""
    for folder in (f"{resources.PROC}/{pid}/root{_SHM}", _SHM):
        with suppress(OSError):
            status = os.statvfs(folder)
            return (status.f_blocks - status.f_bfree) * status.f_frsize, status.f_blocks * status.f_frsize
    return None


def held_files(pids: Collection[int]) -> dict[smaps.FileId, int]:
    """Return the bytes of each shared-memory file that these processes keep alive."""
    files: dict[smaps.FileId, int] = {}
    for path in _held_paths(pids):
        with suppress(OSError):
            status = os.stat(path)
            files[status.st_dev, status.st_ino] = status.st_blocks * _BLOCK_BYTES
    return _inherited_batches(pids, set(files)) | files


def _inherited_batches(pids: Collection[int], seen: set[smaps.FileId]) -> dict[smaps.FileId, int]:
    """The bytes of each buffer of ours that a fork maps and no descriptor shows. The fork has marked them."""
    found = Counter[smaps.FileId]()
    for pid in pids:
        if (member := process_tree.look_at(pid)) is None or not member.is_fork:
            continue
        ours = (area for area in smaps.areas(pid, _OUR_FILES) if area.size > _LARGEST_STATUS_PAGE)
        if unseen := {area.file for area in ours} - seen:
            marked = [area for area in smaps.advised_random(pid) if area.file in unseen]
            for area in marked:
                found[area.file] += area.size
            seen |= {area.file for area in marked}
    return dict(found)


def unmapped_bytes(
    files: Mapping[smaps.FileId, int], shared_pss: Mapping[int, int], tmpfs: Collection[int]
) -> int:
    """Given each process's PSS of shared memory, by pid, return what their files hold beyond it."""
    held = sum(files.values())
    if not held:
        return 0
    mapped = sum(_mapped_bytes(pid, pss, files, tmpfs) for pid, pss in shared_pss.items() if pss)
    return max(0, held - mapped)


def _mapped_bytes(pid: int, pss: int, files: Collection[smaps.FileId], tmpfs: Collection[int]) -> int:
    shared = [area for area in smaps.areas(pid) if area.is_shared_memory(tmpfs)]
    ours = sum(area.size for area in shared if area.file in files)
    others = sum(area.size for area in shared) - ours
    if not ours or others <= _NEGLIGIBLE_BYTES:
        return min(pss, ours)
    return sum(
        sizes["Pss"] - smaps.anonymous_pss(sizes)
        for area, sizes in smaps.areas_with_sizes(pid)
        if area.file in files and area.is_shared_memory(tmpfs)
    )


def _held_paths(pids: Collection[int]) -> Iterator[str]:
    """Yield a path to each shared-memory file that these processes keep alive, by name or by descriptor."""
    with suppress(OSError):
        for name in os.listdir(_SHM):
            if (match := _TORCH_SEGMENT.match(name)) and int(match[1]) in pids:
                yield f"{_SHM}/{name}"
    for pid in pids:
        with suppress(OSError), os.scandir(f"{resources.PROC}/{pid}/fd") as links:
            for link in links:
                with suppress(OSError):
                    # Filter by name, because a stat of any other file could wait for a network filesystem.
                    if os.readlink(link).startswith(_SHARED_FILES):
                        yield link.path
