"""Copies batches to a CUDA device while the step before them runs."""

from __future__ import annotations

from typing import Any

import torch

from torchdata_ext._engine.consumer import devices


class Uploader:
    """A CUDA stream for copies, apart from the training step's. A ``ParallelRunner`` owns it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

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
            if tensor.is_cuda and (tensor.layout is torch.strided or tensor.is_sparse):
                tensor.record_stream(torch.cuda.current_stream(tensor.device))


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    is_plain = tensor.device.type == "cpu" and tensor.layout is torch.strided and not tensor.is_nested
    return tensor.pin_memory() if is_plain else tensor
