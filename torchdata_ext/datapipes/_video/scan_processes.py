"""Scanning many videos at once, in processes that last as long as the scan.

Threads would gain little, because PyAV takes the GIL several times for each packet. The processes are new
interpreters that import only PyAV, NumPy and this folder. Unlike those of ``multiprocessing`` they need no
``if __name__ == "__main__"``, can be started by a worker, and do not spend seconds on importing torch.

A process says when it is ready, and then answers each path with its scan or an error. It ends when its
socket closes. What the processes leave undone, because they cannot start or die, the caller scans itself.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Iterable
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from torchdata_ext.datapipes._video.container import import_av
from torchdata_ext.datapipes._video.scan import Scan, scan

ScanOrError = Scan | OSError | ValueError  # an error says why the file cannot be read

_TRIAL_S = 0.2  # of scanning in the calling process, to see how long the rest would take
_WORK_PER_PROCESS_S = 0.75  # less would not pay for its start
_MAX_PROCESSES = 32
_MAX_PROCESSES_PER_CPU = 4  # when the scan waits for storage
_CRASHES = {-signal.SIGSEGV, -signal.SIGABRT, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL}
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}  # these say nothing about the file

# An empty module stands in for the package, whose __init__.py imports torch.
_PROGRAM = f"""
import sys
descriptor, folder, *sys.path[:] = sys.argv[1:]
package = sys.modules["torchdata_ext"] = type(sys)("torchdata_ext")
package.__path__ = [folder]
from {__name__} import serve
serve(int(descriptor))
"""


def scan_each(paths: Iterable[str], cpus: int) -> Generator[tuple[str, ScanOrError], None, None]:
    """Yield each path with its outcome, as they become known. Closing the generator ends the processes."""
    pending = deque(paths)
    total, start, cpu_start = len(pending), _clock_s(), time.thread_time()
    may_start = bool(sys.executable) and not getattr(sys, "frozen", False)
    while pending:
        path = pending.popleft()
        yield path, _try_scan(path)
        spent = _clock_s() - start
        if may_start and spent >= _TRIAL_S:
            left = spent / (total - len(pending)) * len(pending)
            per_cpu = min(spent / max(time.thread_time() - cpu_start, 1e-6), _MAX_PROCESSES_PER_CPU)
            count = int(min(cpus * max(1, per_cpu), left / _WORK_PER_PROCESS_S, len(pending), _MAX_PROCESSES))
            if count > 1:
                may_start = False
                yield from _in_processes(pending, count)


def _clock_s() -> float:
    """A clock that stops while this thread waits for a CPU: more processes would only add to that wait."""
    try:
        queued_ns = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    except (OSError, LookupError):
        queued_ns = 0
    return time.perf_counter() - queued_ns / 1e9


def _try_scan(path: str) -> ScanOrError:
    try:
        return scan(path)
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _SHORTAGES:
            raise
        names_the_file = getattr(error, "filename", None) == path or path in str(error)
        is_plain = type(error).__module__ == "builtins"
        if isinstance(error, OSError | ValueError) and is_plain and names_the_file:
            return error
        return _unreadable(path, f"{type(error).__name__}: {error}")  # a damaged header can hold any value


def _unreadable(path: str, cause: str) -> ValueError:
    return ValueError(f"{path} cannot be read as a video ({cause}). Re-encode it or leave it out.")


class _ScanProcess:
    def __init__(self) -> None:
        self.path: str | None = None  # the one that it is scanning
        self.connection, theirs = Pipe()
        folders = [str(Path(__file__).parents[2]), *map(str, sys.path)]
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-S", "-c", _PROGRAM, str(theirs.fileno()), *folders],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # the caller meets the same error when it scans the file itself
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
            )

    def stop(self) -> int:
        """Return the exit code, which for a process that had already died tells why."""
        self._popen.kill()
        self.connection.close()
        return self._popen.wait()


def _in_processes(pending: deque[str], count: int) -> Generator[tuple[str, ScanOrError], None, None]:
    running: dict[object, _ScanProcess] = {}

    def start() -> None:
        with contextlib.suppress(OSError):
            process = _ScanProcess()
            running[process.connection] = process

    try:
        for _ in range(count):
            start()
        while running and (pending or any(process.path for process in running.values())):
            for connection in wait([process.connection for process in running.values()]):
                process = running[connection]
                try:
                    outcome = process.connection.recv()
                except (EOFError, OSError):
                    code = running.pop(connection).stop()
                    if process.path is not None and code in _CRASHES:
                        start()
                        cause = f"FFmpeg crashed on it, with {signal.Signals(-code).name}"
                        yield process.path, _unreadable(process.path, cause)
                    elif process.path is not None:
                        pending.appendleft(process.path)
                    continue
                done = process.path
                process.path = pending.popleft() if pending else None
                if process.path is None:  # it would never speak again, so nothing may wait for it
                    running.pop(connection).stop()
                else:
                    with contextlib.suppress(OSError):  # if it has died, the next wait shows that
                        process.connection.send(process.path)
                if done is not None:
                    yield done, outcome
    finally:
        for process in running.values():
            process.stop()


def serve(descriptor: int) -> None:
    """The main function of a scanning process."""
    import_av()
    with Connection(descriptor) as connection, contextlib.suppress(EOFError):
        connection.send(None)
        while True:
            connection.send(_try_scan(connection.recv()))
