"""A head's items on their way to workers.

Each is pickled alone, so that a map which changes one in place sees the same whatever shares its task.
"""

import pickle
from typing import Any, NamedTuple

from torchdata_ext._transport import codec

_SLOT_BYTES = 40  # a list entry and a small object


class Boxed(NamedTuple):
    data: bytes


def box(item: Any) -> Any:
    return item if type(item) in codec.ATOMS else Boxed(codec.dumps_for_workers(item))


def all_ints(items: list[Any]) -> bool:
    return set(map(type, items)) == {int}


def box_all(items: list[Any]) -> list[Any]:
    return items if all_ints(items) else list(map(box, items))


def unbox_all(items: list[Any]) -> list[Any]:
    return items if all_ints(items) else list(map(unbox, items))


def unbox(item: Any) -> Any:
    return pickle.loads(item.data) if type(item) is Boxed else item


def size(items: list[Any]) -> int:
    total = _SLOT_BYTES * len(items)
    if all_ints(items):
        return total
    for item in items:
        data = item.data if type(item) is Boxed else item
        if type(data) in (str, bytes):
            total += len(data)
    return total
