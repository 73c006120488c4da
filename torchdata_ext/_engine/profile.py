"""What a pooled plan has learned of its samples, and the size of task that follows from it."""

from __future__ import annotations

import math

from torchdata_ext._engine import messages as m
from torchdata_ext._engine.budget import Estimate
from torchdata_ext._engine.scheduler import DEEPEST_QUEUE
from torchdata_ext._plan.tail import Tail
from torchdata_ext._transport import rows

_TASK_S = 0.008  # long enough that its messages cost little
_SHORTEST_TASK_S = 0.001  # not worth splitting, even for an idle worker
_QUEUE_S = 0.016
_LOOSE_TASK_BYTES = 4 << 20  # samples outside rows wait in the worker's heap until the task ends
_SETTLED_BATCHES = 4


class Profile:
    def __init__(self, tail: Tail, workers: int) -> None:
        self.seconds: float | None = None  # for one sample
        self.loose = Estimate()  # bytes of a whole sample
        self.plain = Estimate()  # bytes of what does not go into rows
        self.task_s = 0.0  # what the latest task is expected to take
        self.depth = 2  # tasks to keep queued for a worker
        self.indivisible = tail.in_turn  # samples cannot leave the worker that loads them
        self._tail, self._workers = tail, workers
        self._layout: bytes | None = None
        self._doubt = -1  # samples that must still agree before the layout is used; -1 before the first

    @property
    def layout(self) -> bytes | None:
        """The layout to give the next batch its rows by. Shapes that keep changing get none."""
        return self._layout if self._doubt == 0 else None

    def observe(self, reply: m.Reply, samples: int, loose: int) -> None:
        seconds = reply.busy_s / samples
        self.seconds = seconds if self.seconds is None else self.seconds + (seconds - self.seconds) / 8
        (self.loose if loose else self.plain).observe(reply.sample_bytes)
        if not (loose and self._tail.stacks):
            return
        if self._doubt < 0:
            self._layout, self._doubt = reply.layout, 0
        elif _same(reply.layout, self._layout):
            self._doubt = max(0, self._doubt - samples)
        else:
            self._layout, self._doubt = reply.layout, _SETTLED_BATCHES * self._tail.batch_size

    def chunk(self, size: int, window: int, loose: bool) -> int:
        """How many samples of a batch of ``size`` the next task gets."""
        grain = self._tail.grain
        if self.indivisible or self.seconds is None:
            return size if self.indivisible else grain
        seconds = max(self.seconds, 1e-7)
        shared = max(window * size / (2 * self._workers), _SHORTEST_TASK_S / seconds)
        most = min(_TASK_S / seconds, shared)
        if loose:
            most = min(most, _LOOSE_TASK_BYTES / max(1, self.loose.value or 0))
        even = math.ceil(size / math.ceil(size / max(1, int(most))))
        self.task_s = even * seconds
        self.depth = max(2, min(DEEPEST_QUEUE, int(_QUEUE_S / self.task_s)))
        return math.ceil(even / grain) * grain


def _same(one: bytes | None, other: bytes | None) -> bool:
    # Equal layouts can pickle differently.
    return one == other or bool(one and other and rows.layout(one).root == rows.layout(other).root)
