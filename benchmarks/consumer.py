"""The measured process: one loader on one workload, read as a training loop reads it.

It records only times. They come from `time.monotonic`, which all processes share, so that the parent can
match them with the memory that it samples from outside.
"""

import gc
import importlib
import mmap
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import allow_more_workers_than_cores
from benchmarks.loaders import Loader, builder
from benchmarks.records import Epoch, Timeline
from benchmarks.workloads import Workload

_SETTLE_S = 0.2
_IDLE_S = 1.0


def touch(batch: dict[str, Any]) -> int:
    """Read one byte from every page, as a copy to a GPU would."""
    total = 0
    for value in batch.values():
        data = np.asarray(value).reshape(-1).view(np.uint8)
        total += int(data[:: mmap.PAGESIZE].sum()) + int(data[-1])
    return total


def read_epoch(loader: Loader, workload: Workload, step: Callable[[float], None] = time.sleep) -> Epoch:
    """Return the epoch's times, and raise unless it held every item exactly once."""
    seen = np.zeros(workload.items, np.int32)
    waits_s = []
    start = ready = time.monotonic()
    for batch in loader:
        waits_s.append(time.monotonic() - ready)
        touch(batch)
        np.add.at(seen, np.asarray(batch["index"]), 1)
        if workload.step_s:
            step(workload.step_s)
        ready = time.monotonic()
    end = time.monotonic()
    if (seen != 1).any():
        raise RuntimeError(f"an epoch lost {(seen == 0).sum()} and repeated {(seen > 1).sum()} items")
    return Epoch(start, end, waits_s, closing_s=end - ready)


def consume(build: Callable[[Workload], Loader], workload: Workload) -> Timeline:
    time.sleep(_SETTLE_S)
    built_at = time.monotonic()
    loader = build(workload)
    try:
        epochs = [read_epoch(loader, workload) for _ in range(workload.epochs)]
        time.sleep(_IDLE_S)
        return Timeline(built_at, epochs, idle_at=time.monotonic())
    finally:
        if hasattr(loader, "shutdown"):
            loader.shutdown()


def _main(request: Path, reply: Path, turns: socket.socket) -> None:
    """Import, say so, and wait to be told to run. The reply is a timeline, or the reason for none."""
    allow_more_workers_than_cores()
    name, workload = pickle.loads(request.read_bytes())
    result: Timeline | str
    try:
        with turns:
            build = builder(name)
            importlib.import_module("torch")  # a training process has it, whatever loads its data
            # Or chance decides which loader's run has a full collection, which copies the forked pages.
            gc.collect()
            turns.sendall(b"!")
            if not turns.recv(1):
                return
        result = consume(build, workload)
    except Exception as error:
        traceback.print_exc()
        result = f"{type(error).__name__}: {error}".splitlines()[0]
    reply.write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]), socket.socket(fileno=int(sys.argv[3])))
    os._exit(0)  # unloading torch takes a second
