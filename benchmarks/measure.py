"""Run one loader in a fresh process, and watch the machine's memory from outside."""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing import connection
from pathlib import Path

import psutil

from benchmarks.loaders import LOADERS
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


class Run:
    """A process that does its imports at once, and then sleeps until `measure` gives it its turn."""

    def __init__(self, loader_name: str, workload: Workload, timeout_s: float) -> None:
        self._items, self._timeout_s = workload.items, timeout_s
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            request, self._reply = Path(folder, "request"), Path(folder, "reply")
            request.write_bytes(pickle.dumps((loader_name, workload)))
            self._turns, far = map(stack.enter_context, socket.socketpair())
            paths = filter(None, (LOADERS[loader_name].folder, os.environ.get("PYTHONPATH")))
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.consumer", request, self._reply, str(far.fileno())],
                cwd=_ROOT,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))},
                stdout=sys.__stderr__,
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
            stack.callback(self._kill)
            far.close()
            self.close = stack.pop_all().close

    def _kill(self) -> None:
        # Workers that a loader leaves behind would count against the next one.
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        while any(map(self._still_runs, psutil.pids())):  # freeing gigabytes takes them a while
            time.sleep(_INTERVAL_S)

    def _still_runs(self, pid: int) -> bool:
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            return (
                os.getpgid(pid) == self._process.pid and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            )
        return False

    def await_imports(self) -> None:
        connection.wait([self._turns], self._timeout_s)

    def measure(self) -> Figures:
        with closing(self):
            with suppress(ConnectionError):  # its imports failed
                self._turns.sendall(b"!")
            readings = _watch(self._process, self._timeout_s)
            if self._process.returncode:
                raise RunFailed(f"exit status {self._process.returncode}")
            result = pickle.loads(self._reply.read_bytes())
        if isinstance(result, str):
            raise RunFailed(result)
        return figures_of(result, readings, self._items)


@contextmanager
def ready(loader_names: list[str], workload: Workload, timeout_s: float) -> Iterator[dict[str, Run]]:
    """Let the processes of one round import side by side, which saves seconds for each."""
    with ExitStack() as stack:
        runs = {name: stack.enter_context(closing(Run(name, workload, timeout_s))) for name in loader_names}
        for run in runs.values():
            run.await_imports()
        yield runs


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
