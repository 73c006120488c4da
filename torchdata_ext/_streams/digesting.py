"""The running digest of what a stream has given, against which a replay is checked."""

from collections.abc import Iterator
from typing import Any

from torchdata_ext._objects.digest import OF_RESULTS
from torchdata_ext._rng.seeding import mix
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._transport.row_batch import RowBatch


class DigestingIterator(Iterator[Any]):
    """Passes a stream's items on to its owner, and keeps a digest of all that it has passed on."""

    def __init__(self, items: Iterator[Any], epoch: Epoch | None = None) -> None:
        self.value = 0
        self._items, self._digest = items, OF_RESULTS[epoch.digests if epoch else "whole"]

    def __next__(self) -> Any:
        try:
            item = next(self._items)
        except StopIteration:
            self._items = iter(())  # some sources would start again
            raise
        self.value = mix(self.value, self._digest(item.values() if type(item) is RowBatch else item))
        return item
