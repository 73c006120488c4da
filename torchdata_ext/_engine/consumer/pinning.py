"""Copies batches into pinned memory, on a thread of its own.

Torch's pinned allocator reuses a block only after the copies that read it have finished, which makes
``non_blocking=True`` safe.
"""

import queue
import signal
import threading

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.coordinator.shared_epoch import PinnedBatch, ReadyQueue, Signal, abandon
from torchdata_ext._engine.errors import FailedBatch, with_text_of_traceback
from torchdata_ext._transport.buffers import ReturnQueue
from torchdata_ext._transport.delivery import Delivery


class PinMemoryThread:
    """Passes on all that the scheduler publishes in one epoch, in order. The ``ParallelRunner`` owns it."""

    def __init__(self, device: Accelerator, source: ReadyQueue, returns: ReturnQueue) -> None:
        self.ready: ReadyQueue = queue.SimpleQueue()
        self.thread = threading.Thread(
            target=self._main, args=(device, source, returns), name="torchdata_ext pinner", daemon=True
        )
        self.thread.start()

    def _main(self, device: Accelerator, source: ReadyQueue, returns: ReturnQueue) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        while (entry := source.get()) is not Signal.STOPPED:
            if isinstance(entry, Delivery):
                nbytes, number, digest = entry.nbytes, entry.number, entry.digest
                try:
                    device.enter_thread()
                    entry = PinnedBatch(device.pin(entry.open(returns)), nbytes, number, digest)
                except Exception as error:
                    entry = FailedBatch(with_text_of_traceback(error), number, digest)
            self.ready.put(entry)
            del entry
        abandon(self.ready)
