"""What the parts of the demo, and its processes, hand to each other."""

from dataclasses import dataclass
from pathlib import Path

BATCH_SIZE = 8
CROP_PX = 256


class DemoError(Exception):
    """A problem that the user can fix; the message is one line and says how."""


class StockFailed(Exception):
    """The stock service could not finish; the message says why, in whole sentences."""


@dataclass(frozen=True)
class Settings:
    """The demo's command-line options, with their defaults."""

    images: Path | None = None
    epochs: int = 4
    samples: int = 512
    workers: int = 4


@dataclass(frozen=True)
class Example:
    """The files of one training sample, found by `folder.read` or made by `shapes.write`."""

    picture: Path
    mask: Path | None  # None: the target is derived from the picture


@dataclass(frozen=True)
class Job:
    """One training run, which the watcher pickles for the training process."""

    service: str  # "stock" or "ours"
    examples: list[Example]
    epochs: int
    workers: int


@dataclass(frozen=True)
class Epoch:
    """The times and mean loss of one epoch, which the training process reports to the watcher."""

    start: float  # time.monotonic(), which all processes share
    end: float
    loss: float


@dataclass(frozen=True)
class Row:
    """One service's figures for one epoch, which the watcher makes for the table."""

    peak_bytes: int
    seconds: float
    loss: float
