"""One epoch, as the consumer's thread and the scheduler's thread share it.

They share no lock, so an interrupt at any line of the consumer leaves the scheduler sound. Each field has
one writer; the consumer wakes the scheduler after it writes.
"""

from __future__ import annotations

import dataclasses
import queue
import threading
from collections import deque
from typing import Any

from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.stats import EpochCounters
from torchdata_ext._rng.seeding import Epoch

LOOK_AT_NOTICES: Any = object()  # among the batches: a warning that cannot wait for the next one


@dataclasses.dataclass
class Run:
    epoch: Epoch
    skip: int  # batches of a pooled plan that an earlier run has delivered
    supply: SamplerFeed | None
    counters: EpochCounters
    budget_bytes: int
    growth_limit: int | None
    skipped_digest: int | None = None  # of a head's items for those batches

    # Written by the consumer.
    taken: deque[float] = dataclasses.field(default_factory=deque)  # how long it waited for each batch
    waiting_since: float | None = None
    stopped: bool = False

    # Written by the scheduler. ``ready`` gets deliveries, then Exhausted or an exception; None once stopped.
    ready: queue.SimpleQueue[Any] = dataclasses.field(default_factory=queue.SimpleQueue)
    started: threading.Event = dataclasses.field(default_factory=threading.Event)
    released: threading.Event = dataclasses.field(default_factory=threading.Event)
    release_error: Exception | None = None


def abandon(ready: queue.SimpleQueue[Any]) -> None:
    """Drop what nobody will take, and wake whoever waits."""
    try:
        while True:
            ready.get_nowait()
    except queue.Empty:
        ready.put(None)
