"""Counts pinned memory as torch's allocator takes it, which torch does not report for one loader.

The allocator rounds each tensor up to a power of two. It keeps a freed block for the next tensor of that
size, and gives nothing back unless it is told to.
"""

import dataclasses
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch

from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.scheduling.budget import PinnedUse


@dataclasses.dataclass(eq=False)
class Block:
    size: int


class PinnedBlocks:
    """The blocks of batches that wait, and those that are kept for reuse.

    Only the pinning thread changes it during an epoch. Other threads append to its two deques.
    """

    def __init__(self, empty_cache: Callable[[], None]) -> None:
        self.use = PinnedUse()
        self.taken: deque[list[Block]] = deque()  # by the consumer, whose memory they then are
        self._freed: deque[Block] = deque()
        self._waiting: set[Block] = set()
        self._cached = Counter[int]()  # by size
        self._empty_cache, self._rounding = empty_cache, 1.0

    def pin(self, pin: Callable[[Any], Any], batch: Any, budget_bytes: int) -> tuple[Any, list[Block]]:
        self._settle()
        batch, blocks, exact, fresh = pin(batch), [], 0, False
        for tensor in devices.tensors_in(batch):
            if tensor.device.type == "cpu" and tensor.layout is torch.strided and tensor.numel():
                nbytes = tensor.numel() * tensor.element_size()
                blocks.append(block := Block(1 << (nbytes - 1).bit_length()))
                weakref.finalize(tensor, self._freed.append, block).atexit = False  # type: ignore[misc]
                exact, fresh = exact + nbytes, fresh or not self._cached[block.size]
                self._cached[block.size] = max(0, self._cached[block.size] - 1)
        self._waiting.update(blocks)
        size, waiting = (sum(block.size for block in some) for some in (blocks, self._waiting))
        self.use.rounding = self._rounding = max(self._rounding, size / max(1, exact))
        idle = sum(size * count for size, count in self._cached.items())
        # Giving blocks back waits for the device, so the few that batches of one size take in turn stay.
        if idle and waiting + idle > self.use.share_of(budget_bytes) and (fresh or idle > 2 * size):
            self.release()
            idle = 0
        self.use.held = waiting + idle
        return batch, blocks

    def _settle(self) -> None:
        while self.taken:
            self._waiting.difference_update(self.taken.popleft())
        while self._freed:
            self._waiting.discard(block := self._freed.popleft())
            self._cached[block.size] += 1

    def release(self) -> None:
        """Give the unused blocks back to the system."""
        self._settle()
        self._empty_cache()
        self._cached.clear()
        self.use.held = sum(block.size for block in self._waiting)
