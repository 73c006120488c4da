"""A finished batch that still lies in shared buffers, and how the consumer gets views of it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataChunk

from torchdata_ext._transport import payloads, rows
from torchdata_ext._transport.buffers import Claim, Returns
from torchdata_ext._transport.payloads import Payload


class BatchSlice(NamedTuple):
    """Consecutive samples of a batch, from one task.

    The payload holds a list. For a *loose* row that is the whole sample; for any other row, the plain leaves
    of a sample whose arrays are in the batch's rows.
    """

    start: int
    length: int
    payload: Payload
    loose: frozenset[int]


class RowBuffer(NamedTuple):
    layout: bytes
    buffer: int


def entries(pieces: Iterable[BatchSlice], read: payloads.Read) -> list[Any]:
    return [entry for piece in pieces for entry in piece.payload.open(read)]


class Delivery(NamedTuple):
    content: Payload | list[BatchSlice]
    rows: RowBuffer | None  # with pieces: all are in these rows; without it all are loose
    claims: dict[int, Claim]
    nbytes: int
    number: int  # the batch's, in its epoch
    digest: int = 0  # of its stream, up to and with this batch

    def open(self, returns: Returns) -> Any:
        try:
            return self._build(self._read)
        finally:
            returns.opened(self.claims.values())

    def _read(self, buffer: int, offset: int, size: int) -> np.ndarray:
        return self.claims[buffer].read(offset, size)

    def _build(self, read: Callable[[int, int, int], np.ndarray]) -> Any:
        if isinstance(self.content, Payload):
            return self.content.open(read)
        found = entries(self.content, read)
        if self.rows is None:
            return DataChunk(found)
        return rows.layout(self.rows.layout).batch(functools.partial(read, self.rows.buffer), found)
