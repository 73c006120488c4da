"""The measured process: one loader on one workload, read as a training loop reads it.

It records only times. They come from `time.monotonic`, which all processes share, so that the parent can
match them with the memory that it samples from outside.
"""

import mmap
import pickle
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.loaders import LOADERS, Loader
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


def read_epoch(loader: Loader, workload: Workload) -> tuple[Epoch, np.ndarray]:
    """Return the epoch's times, and how often each item came."""
    seen = np.zeros(workload.items, np.int32)
    waits_s = []
    start = ready = time.monotonic()
    for batch in loader:
        waits_s.append(time.monotonic() - ready)
        touch(batch)
        np.add.at(seen, np.asarray(batch["index"]), 1)
        if workload.step_s:
            time.sleep(workload.step_s)
        ready = time.monotonic()
    end = time.monotonic()
    return Epoch(start, end, waits_s, closing_s=end - ready), seen


def read_epochs(loader: Loader, workload: Workload) -> list[Epoch]:
    """Read every epoch, and raise unless each held every item exactly once."""
    epochs = []
    for number in range(1, workload.epochs + 1):
        epoch, seen = read_epoch(loader, workload)
        if (seen != 1).any():
            raise RuntimeError(
                f"epoch {number} lost {(seen == 0).sum()} and repeated {(seen > 1).sum()} items"
            )
        epochs.append(epoch)
    return epochs


def consume(loader_name: str, workload: Workload) -> Timeline:
    time.sleep(_SETTLE_S)
    built_at = time.monotonic()
    loader = LOADERS[loader_name](workload)
    try:
        epochs = read_epochs(loader, workload)
        time.sleep(_IDLE_S)
        return Timeline(built_at, epochs, idle_at=time.monotonic())
    finally:
        if hasattr(loader, "shutdown"):
            loader.shutdown()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, on purpose
    request, reply = map(Path, sys.argv[1:])
    reply.write_bytes(pickle.dumps(consume(*pickle.loads(request.read_bytes()))))
