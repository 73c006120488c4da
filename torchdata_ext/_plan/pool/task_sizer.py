"""What a pooled plan has learned of its samples, and the size of task that follows from it."""

from __future__ import annotations

import math

from torchdata_ext._engine.scheduling.budget import DEEPEST_QUEUE, SizeEstimate
from torchdata_ext._samples.tail import Tail
from torchdata_ext._transport import rows
from torchdata_ext._transport.buffers import COPY_BELOW_BYTES

_TASK_S = 0.008  # long enough that its messages cost little
_LONGEST_TASK_S = 0.032  # if even the slowest recent samples would fit
_SLOWEST_FADES = 1 - 1 / 128  # for each task, so that one slow sample is forgotten
_SHORTEST_TASK_S = 0.001  # not worth splitting, even for an idle worker
_QUEUE_S = 0.016  # of work to keep queued for each worker
_LOOSE_TASK_BYTES = 4 << 20  # samples outside rows wait in the worker's heap until the task ends
_SETTLED_BATCHES = 4  # of one shape, after which a layout that has changed is used again


class TaskSizer:
    """Sizes a pooled plan's tasks by the time and bytes of its samples. The scheduler's thread owns it."""

    def __init__(self, tail: Tail, workers: int, timed: bool = False, starts_all: bool = False) -> None:
        self.starts_all = starts_all  # workers begin later batches before the first has shown its size
        self.seconds: float | None = None  # for one sample
        self.loose = SizeEstimate()  # bytes of a whole sample
        self.plain = SizeEstimate()  # bytes of what does not go into rows
        self.task_s = 0.0  # what the latest task is expected to take
        self.depth = 2  # tasks to keep queued for a worker
        self.indivisible = tail.whole_because is not None  # samples cannot leave the worker that loads them
        self.tail, self._workers = tail, workers
        # A timeout must come after every batch before the one that hangs, and a bundle would hold some back.
        regular = not tail.sizes_vary and tail.batch_size % tail.grain == 0
        self._can_bundle = tail.only_joins and regular and not timed and not tail.concurrency
        self._slowest_s = 1e-7
        self._layout: bytes | None = None
        self._unconfirmed = -1  # samples that must still agree before the layout is used; -1 before the first

    def set_workers(self, workers: int) -> None:
        self._workers = workers

    def learn_from(self, earlier: TaskSizer) -> None:
        """Start from what was measured on an earlier epoch's workers."""
        if earlier.tail.flow() == self.tail.flow() and earlier.tail.batch_size == self.tail.batch_size:
            self.seconds, self.loose, self.plain = earlier.seconds, earlier.loose, earlier.plain
            self._slowest_s, self._layout = earlier._slowest_s, earlier._layout
            self._unconfirmed = earlier._unconfirmed

    @property
    def layout(self) -> bytes | None:
        """The layout to give the next batch its rows by. Shapes that keep changing get none."""
        return self._layout if self._unconfirmed == 0 else None

    def observe(
        self, busy_s: float, samples: int, sample_bytes: int, loose: bool, layout: bytes | None
    ) -> None:
        """Learn from a task that has loaded so many samples. ``loose`` says that some are not in rows."""
        seconds = busy_s / samples
        self.seconds = seconds if self.seconds is None else self.seconds + (seconds - self.seconds) / 8
        self._slowest_s = max(seconds, self._slowest_s * _SLOWEST_FADES, 1e-7)
        (self.loose if loose else self.plain).observe(sample_bytes)
        if not (loose and self.tail.stacks):
            return
        if self._unconfirmed < 0:
            self._layout, self._unconfirmed = layout, 0
        elif _same(layout, self._layout):
            self._unconfirmed = max(0, self._unconfirmed - samples)
        else:
            self._layout, self._unconfirmed = layout, _SETTLED_BATCHES * self.tail.batch_size

    def chunk(self, size: int, prefetch_depth: int, loose: bool) -> int:
        """How many samples of a batch of ``size`` the next task gets."""
        if self.tail.concurrency is None:
            return self._chunk(size, prefetch_depth, loose)
        count = self._chunk(size, prefetch_depth, loose, self.tail.concurrency.limit * self.tail.grain)
        self.depth = math.ceil(self.tail.queued_samples / min(count, size)) + 1
        return count

    def _chunk(self, size: int, prefetch_depth: int, loose: bool, at_once: int = 0) -> int:
        grain = self.tail.grain
        if self.indivisible or self.seconds is None:
            return size if self.indivisible else max(grain, at_once)
        seconds = max(self.seconds, 1e-7)
        shared = max(prefetch_depth * size / (2 * self._workers), _SHORTEST_TASK_S / seconds)
        most = max(at_once, min(max(_TASK_S / seconds, _LONGEST_TASK_S / self._slowest_s), shared))
        if loose:
            most = min(most, _LOOSE_TASK_BYTES / max(1, self.loose.value or 0))
        even = math.ceil(size / math.ceil(size / max(1, int(most))))
        self._expect(even * seconds)
        return math.ceil(even / grain) * grain

    def bundle(self, prefetch_depth: int) -> int:
        """How many batches the next task may get, if they go into rows. Each counts as a task of its own."""
        tail, plain = self.tail, self.plain.value
        if self.seconds is None or plain is None or self.indivisible or not self._can_bundle:
            return 1
        batch_s = max(self.seconds, 1e-7) * tail.batch_size
        count = min(int(_TASK_S / batch_s), DEEPEST_QUEUE // 2, prefetch_depth // (4 * self._workers))
        if count < 2 or plain * tail.batch_size >= COPY_BELOW_BYTES:
            return 1
        self._expect(batch_s)
        return count

    def _expect(self, task_s: float) -> None:
        self.task_s, self.depth = task_s, max(2, min(DEEPEST_QUEUE, int(_QUEUE_S / task_s)))


def _same(one: bytes | None, other: bytes | None) -> bool:
    # Equal layouts can pickle differently.
    return one == other or bool(one and other and rows.layout(one).root == rows.layout(other).root)
