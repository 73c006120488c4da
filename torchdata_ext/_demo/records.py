"""What the parts of the demo, and its processes, hand to each other."""

from dataclasses import dataclass
from pathlib import Path

BATCH_SIZE = 8
CROP_PX = 256


class DemoError(Exception):
    """A problem that the user can mend. The message is one line and gives the fix."""


class StockFailed(Exception):
    """The stock service could not finish. The message says why, in whole sentences."""


@dataclass(frozen=True)
class Settings:
    images: Path | None = None
    epochs: int = 4
    samples: int = 512
    workers: int = 4


@dataclass(frozen=True)
class Example:
    picture: Path
    mask: Path | None  # None: the target is derived from the picture


@dataclass(frozen=True)
class Job:
    service: str  # "stock" or "ours"
    examples: list[Example]
    epochs: int
    workers: int


@dataclass(frozen=True)
class Epoch:
    start: float  # time.monotonic(), which all processes share
    end: float
    loss: float


@dataclass(frozen=True)
class Row:
    peak_bytes: int
    seconds: float
    loss: float
