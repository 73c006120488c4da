"""The state protocol of the map-style datasets that a tail looks items up in."""

import pickle
from collections.abc import Sequence
from typing import Any

from torchdata_ext._state import snapshots
from torchdata_ext._state.cursor import Warn
from torchdata_ext._state.snapshots import Pacer, Unsavable


class DatasetStates:
    """The states of a tail's map-style datasets, in one process."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets, self._pacer, self._can_save = datasets, Pacer(cheap_is_free=False), bool(datasets)

    def load(self, data: bytes) -> None:
        for dataset, frozen in zip(self._datasets, pickle.loads(data), strict=False):
            snapshots.load(dataset, frozen)

    def _data(self) -> bytes:
        return pickle.dumps(list(map(snapshots.frozen_state_of, self._datasets)), 4)

    def state(self, warn: Warn, paced: bool = False) -> bytes | None:
        try:
            return None if not self._can_save else self._pacer.take(self._data) if paced else self._data()
        except Unsavable as error:
            self._can_save = False
            warn("state", f"The dataset's state is not saved, because {error}.")
            return None
