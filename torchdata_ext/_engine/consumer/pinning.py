"""Copies batches into pinned memory, and on to a CUDA device, on a thread of its own.

Torch's pinned allocator reuses a block only after the copies that read it have finished, which makes
``non_blocking=True`` safe.
"""

import queue
import signal
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.pinned_blocks import PinnedBlocks
from torchdata_ext._engine.consumer.uploader import Uploader
from torchdata_ext._engine.coordinator.shared_epoch import (
    PinnedBatch,
    ReadyQueue,
    SharedEpoch,
    Signal,
    abandon,
)
from torchdata_ext._engine.errors import FailedBatch, with_text_of_traceback
from torchdata_ext._transport.buffers import ReturnQueue
from torchdata_ext._transport.delivery import Delivery


class Pinning(NamedTuple):
    """What all of a loader's pinning threads work with."""

    accelerator: Accelerator
    pin: Callable[[Any], Any]
    blocks: PinnedBlocks
    uploader: Uploader | None


class PinMemoryThread:
    """Passes on all that the scheduler publishes in one epoch, in order."""

    def __init__(self, pinning: Pinning, shared: SharedEpoch, returns: ReturnQueue) -> None:
        self.ready: ReadyQueue = queue.SimpleQueue()
        self._pinning, self._returns, self._budget_bytes = pinning, returns, shared.budget_bytes
        self._stopped = False
        self._room: queue.SimpleQueue[None] = queue.SimpleQueue()  # for one batch on the device
        self._room.put(None)
        torch.get_num_threads()  # fixes this thread's count, which would otherwise follow the new thread's
        self.thread = threading.Thread(
            target=self._main, args=(shared.ready,), name="torchdata_ext pinner", daemon=True
        )
        self.thread.start()

    def _main(self, source: ReadyQueue) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        torch.set_num_threads(1)  # or each copy would take all the cores from the workers
        while (entry := source.get()) is not Signal.STOPPED:
            if not self._stopped:
                self.ready.put(self._prepare(entry) if isinstance(entry, Delivery) else entry)
            else:
                self.ready.put(Signal.STOPPED)
            del entry
        abandon(self.ready)

    def _prepare(self, entry: Delivery) -> PinnedBatch | FailedBatch | Signal:
        accelerator, pin, pinned_blocks, uploader = self._pinning
        has_room = False
        try:
            accelerator.enter_thread()
            batch, blocks = pinned_blocks.pin(pin, entry.open(self._returns), self._budget_bytes)
            if uploader is not None:
                self._room.get()
                has_room = True
                if self._stopped:
                    return Signal.STOPPED
                batch = uploader.upload(batch)
            return PinnedBatch(batch, entry.nbytes, entry.number, entry.receipt, blocks)
        except Exception as error:
            if has_room:
                self._room.put(None)
            return FailedBatch(with_text_of_traceback(error), entry.number, entry.receipt)

    def hand_over(self, entry: PinnedBatch) -> Any:
        """On the consumer's thread, which has taken this batch."""
        self._pinning.blocks.taken.append(entry.blocks)
        if self._pinning.uploader is not None:
            self._room.put(None)
            self._pinning.uploader.hand_over(entry.batch)
        return entry.batch

    def stop(self) -> None:
        self._stopped = True
        self._room.put(None)
