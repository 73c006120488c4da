"""What the parts of the demo, and its processes, hand to each other."""

from pathlib import Path
from typing import NamedTuple

BATCH_SIZE = 8
CROP_PX = 256


class StockFailed(Exception):
    """The stock service could not finish; the message says why, in whole sentences."""


class Example(NamedTuple):
    picture: Path
    mask: Path | None  # None: the target is derived from the picture


class Training(NamedTuple):
    service: str  # "stock" or "ours"
    examples: list[Example]
    epochs: int
    workers: int


class Row(NamedTuple):
    """One epoch of one service. The training process gives the first three, and the watcher the memory."""

    start: float  # time.monotonic(), which all processes share
    seconds: float
    loss: float
    peak_bytes: int = 0
