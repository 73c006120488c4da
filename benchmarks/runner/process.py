"""One case in a fresh process, on one version of the package."""

import compileall
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from multiprocessing import connection
from pathlib import Path

import psutil

from benchmarks.benchmark import CannotRun, Case, Figures
from benchmarks.runner import memory

ROOT = Path(__file__).resolve().parents[2]

_INTERVAL_S = 0.01
_IMPORTS_S = 120


class RunFailed(Exception):
    """The loader crashed, hung, or did not deliver every item once."""


def compiled_copy(holder: Path, folder: Path) -> Path:
    """Copy the package in `holder` to `folder`, without the checkout's other files, and give it bytecode."""
    shutil.copytree(
        holder / "torchdata_ext", folder / "torchdata_ext", ignore=shutil.ignore_patterns("__pycache__")
    )
    if not compileall.compile_dir(folder, quiet=2):
        raise CannotRun(f"{holder / 'torchdata_ext'} does not compile")
    return folder


class Run:
    """A process that does its imports at once, and then sleeps until `measure` gives it its turn.

    It works in `holder`, which `python -m` puts first on the import path. So that folder's package is used.
    """

    def __init__(self, case: Case, holder: Path) -> None:
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            request, self._reply = Path(folder, "request"), Path(folder, "reply")
            request.write_bytes(pickle.dumps(case))
            self._turns, far = map(stack.enter_context, socket.socketpair())
            paths = filter(None, (case.folder, ROOT if holder != ROOT else None, os.getenv("PYTHONPATH")))
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.runner.child", request, self._reply, str(far.fileno())],
                cwd=holder,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))},
                stdout=sys.__stderr__,
                pass_fds=[far.fileno()],
                start_new_session=True,
            )
            stack.callback(self._kill)
            far.close()
            self.close = stack.pop_all().close

    def await_imports(self) -> None:
        connection.wait([self._turns], _IMPORTS_S)

    def measure(self, timeout_s: float, watches_memory: bool) -> Figures:
        with closing(self):
            readings = [memory.read()] if watches_memory else []
            with suppress(ConnectionError):  # its imports failed
                self._turns.sendall(b"!")
            start = time.monotonic()
            while self._process.poll() is None:
                if watches_memory:
                    readings.append(memory.read())
                elapsed_s = time.monotonic() - start
                if elapsed_s > timeout_s:
                    raise RunFailed(
                        f"still running after {timeout_s:g} s; raise --timeout if it is only slow"
                    )
                interval_s = _INTERVAL_S if watches_memory else 10 * _INTERVAL_S
                time.sleep(interval_s - elapsed_s % interval_s)
            if self._process.returncode or not self._reply.exists():
                raise RunFailed(f"exit status {self._process.returncode}")
            result = pickle.loads(self._reply.read_bytes())
        if isinstance(result, str):
            raise RunFailed(result)
        return memory.fill_in(result, readings)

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
