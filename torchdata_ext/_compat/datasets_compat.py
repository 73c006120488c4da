"""What the state of a Hugging Face stream does not say of itself. This imports no ``datasets``."""

import sys
from collections.abc import Iterator
from typing import Any


def _within(value: object, cls: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, cls):
        yield value
    elif depth:
        parts = value[:16] if type(value) in (list, tuple) else getattr(value, "__dict__", {}).values()  # type: ignore[index]
        for part in list(parts):
            yield from _within(part, cls, depth - 1)


def streams_in(dataset: object) -> list[Any]:
    """The dataset itself if it is one, or those that it wraps."""
    module = sys.modules.get("datasets.iterable_dataset")
    return list(_within(dataset, module.IterableDataset, 3)) if module else []


def forget_loaded_state(stream: Any) -> None:
    """It would start from that state in every later pass of the same epoch number."""
    stream.load_state_dict({})


def go_to_epoch(stream: Any, epoch: int) -> None:
    """Workers must take turns at this: it adds the difference to a number that they all share."""
    if stream.epoch != epoch:
        stream.set_epoch(epoch)


def follow_loaded_epoch(stream: Any) -> None:
    """It ignores a state of another epoch than its own."""
    if "epoch" in (stream._starting_state_dict or {}):
        go_to_epoch(stream, stream._starting_state_dict["epoch"])


def shuffles_in_a_buffer(stream: Any) -> bool:
    """Its state leaves out the rows that wait in that buffer."""
    steps = [stream._ex_iterable]
    for step in steps:
        steps += filter(None, [vars(step).get("ex_iterable"), *vars(step).get("ex_iterables", ())])
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps)
