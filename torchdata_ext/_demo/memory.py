"""The memory of a process and its descendants, with every page counted once.

Summed RSS counts a forked page once for each worker. Summed PSS mends that, but misses shared memory that
nobody has mapped, such as a batch waiting in a queue. So shared memory is counted by file where a descriptor
is open, and by PSS otherwise.
"""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

INTERVAL_S = 0.5  # a reading walks every page table; more often would slow the run that it measures

_SHARED_FILES = ("/dev/shm/", "/memfd:")
_PSS_ANON = re.compile(rb"^Pss_Anon: +(\d+) kB", re.MULTILINE)
_SHARED_MAPPING = re.compile(
    rb"s [0-9a-f]+ ([0-9a-f]+):([0-9a-f]+) (\d+) +(?:/dev/shm/(?!sem\.)|/memfd:|/dev/zero)"
)
_PSS = re.compile(rb"\nPss: +(\d+) kB")

_File = tuple[int, int]  # device, inode


def describe() -> str:
    if _has_pss():
        what = "anonymous PSS plus shared memory, so that each page counts once"
    else:
        what = "summed RSS, which counts a shared page once for each process (this system reports no PSS)"
    return f"Memory is that of the training process and its workers, read every {INTERVAL_S:g} s: {what}."


def tree_bytes(pid: int) -> int:
    try:
        root = psutil.Process(pid)
        processes = [root, *root.children(recursive=True)]
    except psutil.Error:
        return 0
    files = {}
    if _has_pss():
        for process in processes:
            files.update(_open_shared_files(process.pid))
    total = sum(files.values())
    for process in processes:
        with suppress(OSError, psutil.Error):  # it has just exited
            if _has_pss():
                total += _anonymous_bytes(process.pid) + _mapped_shared_bytes(process.pid, counted=files)
            else:
                total += process.memory_info().rss
    return total


@cache
def _has_pss() -> bool:
    try:
        return _anonymous_bytes(os.getpid()) > 0
    except OSError:
        return False


def _anonymous_bytes(pid: int) -> int:
    return 1024 * sum(map(int, _PSS_ANON.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())))


def _open_shared_files(pid: int) -> dict[_File, int]:
    files = {}
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{descriptor}"
            with suppress(OSError):
                if os.readlink(link).startswith(_SHARED_FILES):
                    status = os.stat(link)
                    files[status.st_dev, status.st_ino] = status.st_blocks * 512
    return files


def _mapped_shared_bytes(pid: int, counted: dict[_File, int]) -> int:
    """Sum the PSS of shared mappings whose descriptors are closed."""

    def uncounted(text: bytes) -> list[re.Match[bytes]]:
        return [
            match
            for match in _SHARED_MAPPING.finditer(text)
            if (os.makedev(int(match[1], 16), int(match[2], 16)), int(match[3])) not in counted
        ]

    if not uncounted(Path(f"/proc/{pid}/maps").read_bytes()):  # much cheaper than smaps
        return 0
    smaps = Path(f"/proc/{pid}/smaps").read_bytes()
    sizes = (_PSS.search(smaps, match.end()) for match in uncounted(smaps))
    return 1024 * sum(int(size[1]) for size in sizes if size)
