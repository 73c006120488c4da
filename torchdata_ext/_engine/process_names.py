"""The names by which a loader's processes show in ``top``, in the kernel's log and in the monitor."""

import contextlib
import re
from typing import NamedTuple

FORK_SERVER, HEAD = "fork server", "head"
_MOST_BYTES = 15  # that Linux keeps
_NAME = re.compile(rf"tdx (?:({FORK_SERVER}|fork)|({HEAD})|w(?:orker )?(\d+))(?:/(\d+))?")


class Duty(NamedTuple):
    """What a process does, and for which of its training process's loaders."""

    job: str | None = None
    loader: int | None = None


def take(job: str, loader: int) -> None:
    """Name this process, where the system allows it. See proc_pid_comm(5)."""
    name = f"tdx {job}" if loader == 1 else f"tdx {job}/{loader}"
    if len(name) > _MOST_BYTES:
        name = name.replace(FORK_SERVER, "fork").replace("worker ", "w")
    if len(name) > _MOST_BYTES:
        name = name.rpartition("/")[0] + "/0"
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(name.encode())


def duty_in(name: str) -> Duty | None:
    """That of a process with this name, if it is one of ours. Loader 0 is one whose number did not fit."""
    if (match := _NAME.fullmatch(name)) is None:
        return None
    server, head, slot, loader = match.groups()
    return Duty(FORK_SERVER if server else head or f"worker {slot}", int(loader or 1) or None)
