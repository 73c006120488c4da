"""Copies batches into pinned memory, on a thread of its own.

Torch's pinned allocator reuses a block only after the copies that read it have finished, which makes
``non_blocking=True`` safe.
"""

from __future__ import annotations

import queue
import signal
import threading
from typing import Any, NamedTuple

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.coordinator.shared_epoch import Run, abandon
from torchdata_ext._engine.errors import FailedBatch, with_text_of_traceback
from torchdata_ext._transport.buffers import Returns
from torchdata_ext._transport.delivery import Delivery


class Pinned(NamedTuple):
    batch: Any
    nbytes: int
    number: int
    digest: int


class PinMemoryThread:
    """Passes on all that a run publishes, in order, until the run is stopped."""

    def __init__(self, device: Accelerator, run: Run, returns: Returns) -> None:
        self.ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.thread = threading.Thread(
            target=self._main, args=(device, run, returns), name="torchdata_ext pinner", daemon=True
        )
        self.thread.start()

    def _main(self, device: Accelerator, run: Run, returns: Returns) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        while (entry := run.ready.get()) is not None:
            try:
                if isinstance(entry, Delivery):
                    device.enter_thread()
                    entry = Pinned(device.pin(entry.open(returns)), entry.nbytes, entry.number, entry.digest)
            except Exception as error:
                entry = FailedBatch(with_text_of_traceback(error), entry.number, entry.digest)
            self.ready.put(entry)
            del entry
        abandon(self.ready)
