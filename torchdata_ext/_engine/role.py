"""What the roles of a worker share. ``Host`` is what they need of its loop."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Protocol

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CannotPool, Unsendable, unsendable
from torchdata_ext._plan import branch
from torchdata_ext._transport import codec, items, parcels, rows
from torchdata_ext._transport.channel import Files
from torchdata_ext._transport.delivery import RowBuffer

Answer = tuple[m.Reply, Files]


class Cancelled(BaseException):
    """The epoch was abandoned."""


class Host(Protocol):
    name: str
    buffers: parcels.Attached

    @property
    def recalled(self) -> bool: ...

    def check(self, position: int, cancellable: bool = True) -> None: ...

    def replayed(self) -> None: ...

    def warn(self, topic: str, text: str) -> None: ...

    def dispatched(self) -> Iterator[Any]: ...


def pack(value: Any, stage: str, shown: Any) -> codec.Packed:
    try:
        return codec.pack(value)
    except Exception as error:
        fix = "End the graph with a map that turns it into tensors, arrays or plain data."
        raise Unsendable(unsendable(shown, stage, error, fix)) from None


def boxed_groups(source: Iterator[Any], size: int, drop_last: bool, stage: str) -> Iterator[m.Group]:
    """Gather a head's items into the groups that become batches."""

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

    for group in branch.groups(map(box, source), size, drop_last):
        yield m.Group(group, items.size(group))


def rows_in(buffers: parcels.Attached, target: RowBuffer, size: int) -> rows.Rows:
    """A batch's rows in a buffer. They are kept for the buffer's next use."""
    views = buffers.views(target.buffer)
    if (target.layout, size) not in views:
        read = functools.partial(buffers.read, target.buffer)
        views.clear()
        views[target.layout, size] = rows.Rows(rows.layout(target.layout), size, read)
    return views[target.layout, size]
