"""How much memory, CPU and descriptors this process may use: the machine's, capped by its cgroups."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from torchdata_ext._system import slurm

PROC = Path("/proc")

# Each is a cgroup's limit file, its usage file, and the prefix of the keys in its memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_UNLIMITED_BYTES = 2**62  # cgroup v1 writes "no limit" as a number just below 2**63
_SHORT_FILE_BYTES = 16 << 10

_libc_with_gil = ctypes.PyDLL(None)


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
    """How many CPUs this process may keep busy."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([count, *_cpu_quotas()]))


def local_ranks() -> int:
    """How many training processes share this machine, according to their launcher."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    torch = sys.modules.get("torch")
    if torch is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return slurm.ranks_on_node(world_size=1) or 1
    ranks = torch.distributed.get_world_size()
    # Lightning's own launcher and torch.multiprocessing.spawn set no variable, so assume a rank for each GPU.
    return slurm.ranks_on_node(ranks) or min(ranks, torch.cuda.device_count() or ranks)


def cpu_share() -> int:
    """This rank's part of the CPUs that the machine's ranks have together.

    A launcher may have bound each rank to its part already, so the affinity caps the result and is not
    divided. A cgroup's quota is divided, because all the ranks draw on it however they are bound.
    """
    cpusets = (
        _count_cpus(read(folder / name))
        for folder in _cgroups("cpuset")
        for name in ("cpuset.cpus.effective", "cpuset.effective_cpus")
    )
    limits = [os.cpu_count(), slurm.cpus_on_node(), _launcher_cpus(), *cpusets, *_cpu_quotas()]
    together = min(filter(None, limits), default=cpus())
    return max(1, min(cpus(), together // local_ranks()))


def descriptor_limit() -> int:
    limit = os.sysconf("SC_OPEN_MAX")
    return limit if limit > 0 else 1024


def _cpu_quotas() -> Iterator[int]:
    """Yield the quota of each enclosing cgroup that has one, rounded up to whole CPUs."""
    for folder in _cgroups("cpu"):
        words = read(folder / "cpu.max").split() or [
            read(folder / name).strip() for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        ]
        if len(words) == 2 and all(word.isdigit() for word in words):
            yield math.ceil(int(words[0]) / int(words[1]))


def _launcher_cpus() -> int:
    """Count the CPUs of torchrun, which ``taskset`` may have narrowed for all its ranks. 0 means unknown.

    It is the nearest process, from this one upwards, that was not started with ``LOCAL_WORLD_SIZE`` set.
    """
    process = "self" if "LOCAL_WORLD_SIZE" in os.environ else ""
    while process:
        status = dict(re.findall(r"^(\w+):\s*(.*)", read(PROC / process / "status"), re.MULTILINE))
        if "\0LOCAL_WORLD_SIZE=" not in "\0" + read(PROC / process / "environ"):
            return _count_cpus(status.get("Cpus_allowed_list", ""))
        process = status.get("PPid", "")
    return 0


def _count_cpus(ranges: str) -> int:
    """Count the CPUs in a list such as ``0-3,8``."""
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))


def _memory_limits(process: str) -> Iterator[tuple[int, int]]:
    """Yield the use, without page cache, and the limit for each limit on a process."""
    for folder in _cgroups("memory", process):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            limit = read_int(folder / limit_file)
            if limit is None or limit >= _UNLIMITED_BYTES:
                continue
            words = read(folder / "memory.stat").split()
            stat = dict(zip(words[::2], words[1::2], strict=False))
            cache = sum(int(stat.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
            yield max(0, (read_int(folder / usage_file) or 0) - cache), limit


def _cgroups(controller: str, process: str = "self") -> Iterator[Path]:
    """Yield a process's cgroup folders and their ancestors, for cgroup v1 and v2."""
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
        else:  # the cgroup is another container's, and cannot be seen from here
            continue
        for depth in range(len(parts) + 1):
            yield top.joinpath(*parts[:depth])


def read(path: Path | str) -> str:
    """A file of the kernel's, or nothing if the system lacks it or its process is gone or hidden."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def read_at_once(name: str) -> bytes:
    """As ``read``, for a short file of ``/proc`` that never blocks, and without giving up the GIL.

    Beside a thread that computes, each call could wait 5 ms to get it back: a second for 30 processes.
    """
    descriptor = _libc_with_gil.open(os.fsencode(f"{PROC}/{name}"), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        return b""
    try:
        text = ctypes.create_string_buffer(_SHORT_FILE_BYTES)
        _libc_with_gil.read(descriptor, text, ctypes.c_size_t(_SHORT_FILE_BYTES - 1))
        return text.value
    finally:
        _libc_with_gil.close(descriptor)


def read_int(path: Path | str) -> int | None:
    text = read(path).strip()
    return int(text) if text.isdigit() else None
