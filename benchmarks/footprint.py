"""What the measured process and its descendants hold, read from inside it."""

from pathlib import Path

import psutil


def processes() -> list[psutil.Process]:
    this = psutil.Process()
    return [this, *this.children(recursive=True)]


def proc_bytes(pid: int | str, file: str, *fields: str) -> int:
    """The sum of these fields of a file such as `status` or `smaps_rollup`. 0 if it cannot be read."""
    try:
        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    except OSError:
        return 0
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(fields))


def own_bytes(process: psutil.Process) -> int:
    """Its share of anonymous and shared memory. Its share of libraries depends on what else runs."""
    return proc_bytes(process.pid, "smaps_rollup", "Pss_Anon", "Pss_Shmem") or process.memory_full_info().uss
