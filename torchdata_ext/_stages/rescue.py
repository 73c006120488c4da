"""What a pooled plan does about a sample that has raised, under ``on_error="skip"`` or ``"replace"``."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torchdata_ext._plan.pipes import copied
from torchdata_ext._plan.tail import Tail
from torchdata_ext._rng import seeding
from torchdata_ext._stages.failures import FAILED, FailureLog, failure_of
from torchdata_ext._transport.items import unbox

_MOST_TRIES = 32  # for one sample, which is skipped if all of them fail

Load = Callable[[Any, int], Any]  # runs all of a sample's stages on an item, with a seed


class Failed(NamedTuple):
    """A sample that has just raised."""

    item: Any
    stage: str
    error: Exception


class Rescue:
    """Notes a tail's failures, and finds other items for their places. A ``TailRunner`` owns it."""

    def __init__(self, tail: Tail) -> None:
        self.log, self._tail = FailureLog(), tail

    def stand_in(self, failed: Failed, seed: int, batch: Sequence[Any], load: Load) -> Any:
        """Another sample, or ``FAILED``. ``batch`` has the boxed items of the failed one's batch."""
        if self._tail.takes_batches:
            return self._batch_without_failures(list(failed.item), seed, load)
        self.log.add(failure_of(*failed))
        for other, other_seed in self._others(seed, batch):
            with contextlib.suppress(Exception):
                return load(other, other_seed)
        return FAILED

    def _others(self, seed: int, batch: Sequence[Any]) -> Iterator[tuple[Any, int]]:
        """Items to try, which follow from the failed sample's seed alone."""
        spares = self._tail.spare_items
        count = len(batch if spares is None else spares) if self._tail.on_error == "replace" else 0
        for attempt in range(min(count, _MOST_TRIES)):
            own = seeding.mix(~seed, attempt)
            place = own % count if count > _MOST_TRIES else (seed + attempt) % count
            yield copied(unbox(batch[place]) if spares is None else spares[place]), own

    def _batch_without_failures(self, indices: list[Any], seed: int, load: Load) -> Any:
        """``__getitems__`` does not say which index has failed, so each is tried alone."""
        stage, kept = self._tail.item_stages[0], []

        def failure(index: Any) -> Any:
            try:
                stage.fn([index])
            except Exception as own:
                return failure_of(index, stage.name, own)
            return None

        for row, index in enumerate(indices):
            if (found := failure(index)) is None:
                kept.append(index)
                continue
            self.log.add(found)
            others = (other for other, _ in self._others(seeding.mix(seed, row), indices))
            spare = next((other for other in others if failure(other) is None), FAILED)
            kept += [] if spare is FAILED else [spare]
        return load(kept, seed) if kept else FAILED
