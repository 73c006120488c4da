"""The names by which a loader's processes show in ``top``, in the kernel's log and in the monitor."""

import contextlib
import re

_PREFIX = "tdx "  # Linux keeps 15 bytes
FORK_SERVER, HEAD = "fork server", "head"
_JOB = re.compile(rf"{_PREFIX}({FORK_SERVER}|{HEAD}|worker \d+)")


def take(job: str) -> None:
    """Name this process, where the system allows it. See proc_pid_comm(5)."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(f"{_PREFIX}{job}".encode())


def job_in(name: str) -> str | None:
    """The job of a process with this name, if it is one of ours."""
    match = _JOB.fullmatch(name)
    return match[1] if match else None
