"""What the roles of a worker share. ``Host`` is what they need of its loop."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.errors import CannotPool, Unsendable, unsendable
from torchdata_ext._plan import branch
from torchdata_ext._transport import codec, items, payloads
from torchdata_ext._transport.channel import Files

Answer = tuple[m.Reply, Files]


class Cancelled(BaseException):
    """The epoch was abandoned."""


class Host(Protocol):
    name: str
    buffers: payloads.WorkerBuffers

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
