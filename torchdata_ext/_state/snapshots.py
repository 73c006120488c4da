"""A stream's state as bytes."""

from typing import NamedTuple


class Snapshot(NamedTuple):
    """All that a stream needs to go on after ``at`` results. At 0 it has what earlier epochs have left."""

    at: int
    digest: int  # of those results
    data: bytes
