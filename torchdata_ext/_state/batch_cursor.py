"""Resumes an epoch of which only the number of batches is known, and their digest."""

import contextlib
from collections.abc import Callable

from torchdata_ext._state.cursor import Cursor, Warn
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.ledger import Ledger, Place


class BatchCursor(Cursor):
    """The batches as the caller gets them. ``next_batch`` makes one, and enters it in the ledger."""

    noun = "The stream"

    def __init__(
        self, next_batch: Callable[[], object], ledger: Ledger, exact_resume: bool, warn: Warn
    ) -> None:
        super().__init__(exact_resume, warn)
        self._next_batch, self._ledger = next_batch, ledger

    @property
    def digest(self) -> int | None:
        return self._ledger.now.digest

    def _make_again(self, place: Place, number: int) -> bool:
        with contextlib.suppress(StopIteration):
            while self._ledger.now.batches <= number:  # a batch that is left out is not counted
                self._next_batch()
        return self._ledger.now.batches > number

    def seek(self, epoch: Epoch) -> None:
        """Go to where the ledger starts."""
        self._ledger.start_replay()
        if not self._replay(Place(self._ledger.start.batches, self._ledger.start.digest)):
            self._refuse(epoch)
