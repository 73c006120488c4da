"""Copies batches to a CUDA device while the step before them runs."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchdata_ext._engine.consumer import devices


class Uploader:
    """A CUDA stream for copies, apart from the training step's."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _copy_stream(torch.cuda.current_device() if device.index is None else device.index)

    @staticmethod
    def to(device: torch.device | None) -> Uploader | None:
        return Uploader(device) if device is not None and device.type == "cuda" else None

    def pin(self, batch: Any) -> Any:
        return devices.map_tensors(_pinned, batch)

    def upload(self, batch: Any) -> Any:
        """On the pinning thread. It returns when the copy has ended, so the source may then be reused."""
        with torch.cuda.stream(self._stream):
            try:
                return devices.moved(batch, self._stream.device, non_blocking=True)
            finally:
                ended = torch.cuda.Event(blocking=True)  # the stream's own synchronize() spins on a core
                ended.record(self._stream)
                ended.synchronize()

    def hand_over(self, batch: Any) -> None:
        """On the consumer's thread. Keep later copies out of this memory until the step has read it."""
        for tensor in devices.tensors_in(batch):
            for part in devices.plain_parts(tensor) if tensor.is_cuda else ():
                part.record_stream(torch.cuda.current_stream(part.device))


@functools.cache
def _copy_stream(index: int) -> torch.cuda.Stream:
    """One for each device, since the allocator reuses a freed block only on the stream that it came from."""
    return torch.cuda.Stream(index)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    is_plain = tensor.device.type == "cpu" and tensor.layout is torch.strided and not tensor.is_nested
    if not is_plain:
        return tensor
    # Pinning keeps the strides, and cannot write to those of ``expand()``, whose elements overlap.
    return (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
