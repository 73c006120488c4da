"""Run one job in a fresh process, and sample its memory from outside."""

import os
import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from torchdata_ext._demo import memory
from torchdata_ext._demo.records import DemoError, Epoch, Job, Row
from torchdata_ext._system import signals
from torchdata_ext._system.process_tree import ProcessTree


def run_and_watch(job: Job, scratch: Path) -> list[Row]:
    request, reply = scratch / f"{job.service}.request", scratch / f"{job.service}.reply"
    request.write_bytes(pickle.dumps(job))
    command = [sys.executable, "-m", "torchdata_ext._demo.training", str(request), str(reply)]
    # The stock service hangs on Ctrl-C and leaves workers behind. A process group lets us end them all.
    with signals.catching((signal.SIGTERM, signal.SIGHUP)) as inbox:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            readings = _watch(process, inbox)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if process.returncode:
        raise DemoError(
            f"the '{job.service}' run ended with status {process.returncode}; "
            "if it ran out of memory or shared memory, try fewer --workers"
        )
    return [_row(epoch, readings) for epoch in pickle.loads(reply.read_bytes())]


def _watch(process: subprocess.Popen[bytes], inbox: signals.Inbox) -> list[tuple[float, int]]:
    tree = ProcessTree(process.pid)
    readings = []
    while True:
        now = time.monotonic()
        readings.append((now, memory.tree_bytes(tree)))
        if received := inbox.wait(max(0.0, now + memory.INTERVAL_S - time.monotonic())):
            sys.exit(128 + received[0].number)  # as a shell reports it, but after cleaning up
        if process.poll() is not None:
            return readings


def _row(epoch: Epoch, readings: list[tuple[float, int]]) -> Row:
    during = [used for when, used in readings if epoch.start <= when <= epoch.end]
    nearest = min(readings, key=lambda reading: abs(reading[0] - epoch.end))[1]
    return Row(max(during, default=nearest), epoch.end - epoch.start, epoch.loss)
