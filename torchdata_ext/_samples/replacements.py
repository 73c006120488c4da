"""The items that may take a failed sample's place under ``on_error="replace"``."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchdata_ext._pipes.pipes import copied
from torchdata_ext._rng import seeding
from torchdata_ext._transport.items import unbox

_MOST_TRIES = 32  # for one sample, which is skipped if all of them fail


def replacements(spare_items: Any, batch: Sequence[Any], seed: int) -> Iterator[tuple[Any, int]]:
    """Items to try, each with a seed. They follow from the failed sample's seed alone.

    Without ``spare_items`` they come from ``batch``, whose items may be boxed.
    """
    count = len(batch if spare_items is None else spare_items)
    for attempt in range(min(count, _MOST_TRIES)):
        own_seed = seeding.mix(~seed, attempt)
        place = own_seed % count if count > _MOST_TRIES else (seed + attempt) % count
        yield copied(unbox(batch[place]) if spare_items is None else spare_items[place]), own_seed
