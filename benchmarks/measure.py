"""Run one loader in a fresh process, and watch the machine's memory from outside."""

import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.records import Figures, Readings, figures_of
from benchmarks.workloads import Workload

MEMINFO = Path("/proc/meminfo")

_ROOT = Path(__file__).resolve().parent.parent
_INTERVAL_S = 0.01
_IN_USE = re.compile(rb"^(?:AnonPages|Shmem): +(\d+) kB", re.MULTILINE)


class RunFailed(Exception):
    """The loader crashed, hung, or did not deliver every item once."""


def memory_in_use() -> int:
    """Count the whole machine, because summed PSS misses shared segments that wait in a queue unmapped."""
    return 1024 * sum(map(int, _IN_USE.findall(MEMINFO.read_bytes())))


def measure(loader_name: str, workload: Workload, timeout_s: float) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        request, reply = Path(folder, "request"), Path(folder, "reply")
        request.write_bytes(pickle.dumps((loader_name, workload)))
        command = [sys.executable, "-m", "benchmarks.consumer", str(request), str(reply)]
        process = subprocess.Popen(command, cwd=_ROOT, stdout=sys.__stderr__, start_new_session=True)
        try:
            readings = _watch(process, timeout_s)
        finally:
            # Workers that a loader leaves behind would count against the next one.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if process.returncode:
            raise RunFailed(f"exit status {process.returncode}")
        return figures_of(pickle.loads(reply.read_bytes()), readings, workload.items)


def _watch(process: subprocess.Popen, timeout_s: float) -> Readings:
    readings = []
    start = time.monotonic()
    while process.poll() is None:
        used = memory_in_use()
        now = time.monotonic()
        if now - start > timeout_s:
            raise RunFailed(f"still running after {timeout_s:g} s; raise --timeout if it is only slow")
        readings.append((now, used))
        time.sleep(_INTERVAL_S - (now - start) % _INTERVAL_S)
    return readings
