"""Keeps a rank's number of steps when ``on_error`` leaves out whole batches, since the other ranks wait."""

from __future__ import annotations

import pickle
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import ranks
from torchdata_ext._state import places, snapshots
from torchdata_ext._state.checkpoint import LoaderPosition

_SPARE_ITEMS = 256  # entries are kept until they would hold about this many
_LEAST_SPARES = 4


class Padding:
    """Ends an epoch with its first entries again, as ``DistributedSampler`` evens out the ranks."""

    def __init__(self, saved: list[Any] | None) -> None:
        self._lost = 0  # entries whose samples have all failed
        self.entries: int | None = None  # the sampler's, once it has ended
        self._spares: dict[int, list[Any]] = {}  # by their number
        self._repeated: int | None = None  # the number of the spare that is loading
        if saved is not None:
            self._lost, self.entries, text = saved
            self._spares = pickle.loads(places.of_text(text))

    @staticmethod
    def of(loader: DataLoader, settings: Settings, position: LoaderPosition) -> Padding | None:
        samplers = loader.sampler, getattr(loader.batch_sampler, "sampler", None)
        shares = [sampler.num_replicas for sampler in samplers if isinstance(sampler, DistributedSampler)]
        is_needed = settings.on_error != "raise" and max([ranks.own().total, *shares]) > 1
        return Padding(position.padding) if is_needed or position.padding else None

    def note_entry(self, number: int, keys: list[Any]) -> None:
        if number < _LEAST_SPARES or number * len(keys) < _SPARE_ITEMS:
            self._spares[number] = keys

    def note_lost(self, number: int) -> None:
        self._lost += 1
        self._spares.pop(number if self._repeated is None else self._repeated, None)

    def next(self, taken: int) -> list[Any] | None:
        """What follows when all entries so far have come, or None if the epoch has had its steps."""
        if self.entries is None or taken - self._lost >= self.entries:
            return None
        if not self._spares:
            raise RuntimeError(
                f"on_error has left out {self._lost} whole batches, and none of the epoch's first has loaded "
                "to take their place, so the other ranks would wait for this one. Repair the samples that "
                "stats() lists, or pass on_error='raise' to see the first one's traceback."
            )
        self._repeated = sorted(self._spares)[(taken - self.entries) % len(self._spares)]
        return self._spares[self._repeated]

    def save(self, lost_since: int) -> list[Any]:
        spares = places.as_text(snapshots.freeze(self._spares, "the sampler"))
        return [self._lost - lost_since, self.entries, spares]
