"""A finished batch that still lies in shared buffers, and how the consumer gets views of it."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from torchdata_ext._compat.datapipe_types import DataChunk
from torchdata_ext._transport import payloads, rows
from torchdata_ext._transport.buffers import Claim, ReturnQueue
from torchdata_ext._transport.payloads import Payload


class BatchSlice(NamedTuple):
    """Consecutive samples of a batch, as one task's reply brings them.

    The payload holds a list. For a *loose* row, which is not in the batch's rows, that has the whole sample.
    For any other row it has the sample's plain leaves, and its arrays are in the rows. For a *missing* row,
    whose sample has failed, it has None.
    """

    start: int
    length: int
    payload: Payload
    loose: frozenset[int]
    missing: frozenset[int] = frozenset()


class RowBuffer(NamedTuple):
    layout: bytes
    buffer: int  # it holds the rows of one batch


def entries(slices: Iterable[BatchSlice], read: payloads.Read) -> list[Any]:
    return [entry for part in slices for entry in part.payload.open(read)]


class Delivery(NamedTuple):
    """A finished batch on its way to the consumer, whose views take over its claims."""

    content: Payload | list[BatchSlice]
    rows: RowBuffer | None  # where the slices' arrays are; None if all their samples are loose
    claims: dict[int, Claim]
    nbytes: int
    number: int  # the batch's, in its epoch
    receipt: Any  # the engine's, which only travels along

    def open(self, returns: ReturnQueue) -> Any:
        try:
            if isinstance(self.content, Payload):
                return self.content.open(self._read)
            found = entries(self.content, self._read)
            if self.rows is None:
                return DataChunk(found)
            return rows.layout(self.rows.layout).batch(functools.partial(self._read, self.rows.buffer), found)
        finally:
            returns.opened(self.claims.values())

    def _read(self, buffer: int, offset: int, size: int) -> np.ndarray:
        return self.claims[buffer].read(offset, size)
