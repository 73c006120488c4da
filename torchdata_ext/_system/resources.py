"""How much memory, CPU and descriptors this process may use: the machine's, capped by its cgroups."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

PROC = Path("/proc")

# (limit, usage, prefix of the keys in memory.stat)
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_UNLIMITED_BYTES = 2**62  # version 1 writes "no limit" as a number just below 2**63


class Memory(NamedTuple):
    total: int
    available: int


def memory() -> Memory:
    """Read the tightest of the machine's and every enclosing cgroup's limits. Page cache counts as free."""
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    for used, limit in _memory_limits("self"):
        total, available = min(total, limit), min(available, max(0, limit - used))
    return Memory(total, available)


def cgroup_memory(pid: int) -> tuple[int, int] | None:
    """Return the use and the limit of the cgroup with the lowest limit around any process."""
    return min(_memory_limits(str(pid)), key=lambda pair: pair[1], default=None)


def cpus() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        words = read(folder / "cpu.max").split() or [
            read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            count = min(count, math.ceil(int(words[0]) / int(words[1])))
    return max(1, count)


def local_ranks() -> int:
    """How many training processes share this machine, as their launcher tells it."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    # Lightning's own launcher and torch.multiprocessing.spawn do not tell. Assume a rank for each GPU.
    torch = sys.modules.get("torch")
    if torch is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    ranks = torch.distributed.get_world_size()
    return min(ranks, torch.cuda.device_count() or ranks)


def cpu_share() -> int:
    """This rank's CPUs. A launcher that binds each rank to CPUs of its own has divided them already."""
    usable, ranks = cpus(), local_ranks()
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) * ranks <= (os.cpu_count() or 1):
        return usable
    return max(1, usable // ranks)


def descriptor_limit() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else 1024


def _memory_limits(process: str) -> Iterator[tuple[int, int]]:
    """Yield the use, without page cache, and the limit for each limit on a process."""
    for folder in _cgroups("memory", process):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = _number(folder / limit_file)
            if limit is None or limit >= _UNLIMITED_BYTES:
                continue
            words = read(folder / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
            yield max(0, (_number(folder / usage_file) or 0) - cache), limit


def _cgroups(controller: str, process: str = "self") -> Iterator[Path]:
    """Yield a process's cgroup folders and their ancestors, for versions 1 and 2."""
    membership = read(PROC / process / "cgroup")
    paths = {}
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths["cgroup"] = PurePosixPath(path)
    for line in read(PROC / "self/mountinfo").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if not filesystem or filesystem[0] not in paths:
            continue
        if filesystem[0] == "cgroup" and controller not in filesystem[-1].split(","):
            continue
        own, top = paths[filesystem[0]], Path(mount[4])
        if own.is_relative_to(mount[3]) and ".." not in own.parts:
            parts = own.relative_to(mount[3]).parts
        elif membership == read(PROC / "self/cgroup"):
            parts = ()
        else:  # another container's, which cannot be seen from here
            continue
        for depth in range(len(parts) + 1):
            yield top.joinpath(*parts[:depth])


def read(path: Path | str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None
