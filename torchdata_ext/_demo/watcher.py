"""Train in a fresh process, and sample its memory from outside."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from torchdata_ext._demo import memory, stock_failure
from torchdata_ext._demo.records import Row, StockFailed, Training
from torchdata_ext._system import signals
from torchdata_ext._system.process_tree import ProcessTree
from torchdata_ext.monitor._outputs import CommandError

_STDERR = 2


def run_and_watch(run: Training, scratch: Path) -> list[Row]:
    """Return a row for each epoch. A failure raises `StockFailed` for stock, and `CommandError` for ours."""
    request, reply, log = (scratch / f"{run.service}.{name}" for name in ("request", "reply", "log"))
    request.write_bytes(pickle.dumps(run))
    command = [sys.executable, "-m", "torchdata_ext._demo.training", str(request), str(reply)]
    # The stock service hangs on Ctrl-C and leaves workers behind. A process group lets us end them all.
    with signals.SignalQueue((signal.SIGTERM, signal.SIGHUP)) as caught, log.open("wb") as errors:
        # Its output is the progress bar. Its errors are held back, since every worker would repeat them.
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=_STDERR, stderr=errors, start_new_session=True
        )
        detector = stock_failure.FailureDetector(process.pid, log) if run.service == "stock" else None
        readings = []
        try:
            for reading in _watch(process, caught):
                readings.append(reading)
                reason = detector and detector.reason(process.returncode)
                if reason and not reply.exists():  # after the reply, workers are meant to end
                    print(file=sys.stderr)  # ends the line of the progress bar
                    raise StockFailed(reason)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    sys.stderr.write(log.read_text(errors="replace"))
    if process.returncode:
        raise CommandError(
            f"the '{run.service}' run ended with status {process.returncode}; "
            "if it ran out of memory, try fewer --workers"
        )
    return [_with_peak(row, readings) for row in pickle.loads(reply.read_bytes())]


def _watch(process: subprocess.Popen[bytes], caught: signals.SignalQueue) -> Iterator[tuple[float, int]]:
    """Yield the time and the memory at each interval. The last reading is yielded after the process ends."""
    tree = ProcessTree(process.pid)
    while process.returncode is None:
        now, used = time.monotonic(), memory.tree_bytes(tree)
        for received in caught.wait(max(0.0, now + memory.INTERVAL_S - time.monotonic())):
            if received.number != signal.SIGCHLD:  # torch's DataLoader leaves a SIGCHLD handler installed
                sys.exit(128 + received.number)  # the shell's status for a signal, after our clean-up
        process.poll()
        yield now, used


def _with_peak(row: Row, readings: list[tuple[float, int]]) -> Row:
    end = row.start + row.seconds
    during = [used for when, used in readings if row.start <= when <= end]
    nearest = min(readings, key=lambda reading: abs(reading[0] - end))[1]
    return row._replace(peak_bytes=max(during, default=nearest))
