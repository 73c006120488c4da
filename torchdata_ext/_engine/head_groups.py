"""Gathers a head's items into groups, on the scheduler's thread or in the head's own process."""

from collections.abc import Iterator
from typing import Any

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CannotPool, unsendable
from torchdata_ext._plan import pipes
from torchdata_ext._transport import items


def boxed_groups(
    source: Iterator[Any], size: int, drop_last: bool, stage: str, cheap: bool = False
) -> Iterator[m.Group]:
    """The groups that become batches. Unless a head is cheap, it may reuse an item's memory for the next."""

    def box(item: Any) -> Any:
        if type(item) is int:
            return item
        try:
            return items.box(item)
        except Exception as error:
            fix = (
                "Move sharding_filter() or sharding_round_robin_dispatch() before the stage that makes it, "
                "or use sharding_filter() with mode='replicas'."
            )
            raise CannotPool(unsendable(item, stage, error, fix)) from None

    for group in pipes.groups(source if cheap else map(box, source), size, drop_last):
        boxed = list(map(box, group)) if cheap and not items.all_ints(group) else group
        yield m.Group(boxed, items.size(boxed))
