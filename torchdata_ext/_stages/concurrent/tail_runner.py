"""Runs a tail under ``concurrency``: samples are started ahead and load at once, and are taken in order.

A sample's ``rng()`` gets the seed that it has without ``concurrency``. The global generators are never set
for a sample, since the others in flight would see that. Batches are made as ever, on the owner's thread.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata_ext._calls.pool import Call, CallPool
from torchdata_ext._plan.tail import Tail
from torchdata_ext._rng import generators
from torchdata_ext._rng.draw_watch import DrawWatch
from torchdata_ext._stages.concurrent.sample_loader import SampleLoader
from torchdata_ext._stages.concurrent.steps import step_of
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.tail_runner import TailRunner


class ConcurrentTailRunner(TailRunner):
    """A ``TailRunner`` whose owner calls ``start`` and ``take`` for samples, and ``stop`` after an epoch."""

    def __init__(self, tail: Tail, worker: int | None = None) -> None:
        super().__init__(tail, worker)
        assert tail.concurrency is not None
        self._table = None
        self._make_pool = functools.partial(CallPool, tail.concurrency.limit, tail.concurrency.on_loop)
        stages = [*(self._many or ()), *self._item_stages]
        self._steps = [step_of(name, fn, tail.concurrency) for name, fn, *_ in stages]
        self.pool: CallPool | None = None  # the latest epoch's

    def begin(self, epoch: Epoch) -> None:
        self.stop()
        super().begin(epoch)
        self.pool, self.draws = self._make_pool(), DrawWatch(self.scan.generators)
        self._loader = SampleLoader(self.tail, self._steps, self.randomness.seeds(), self.pool)
        if self._worker is not None:
            self.randomness.seed_shared(self._worker)
            self._watch_on()

    def _watch_on(self) -> None:
        generators.seed_rng(None)  # a thread that a sample starts itself must not find another's
        self.draws.start()

    def start(self, items: list[Any], position: int, batch: Sequence[Any] = ()) -> deque[Call]:
        """Begin to load these items, which may be boxed. The arguments are those of ``samples``."""
        loader, grain = self._loader, self.tail.grain
        starts = range(0, len(items), grain)
        jobs = (functools.partial(loader.load, items[n : n + grain], position + n, batch) for n in starts)
        return loader.pool.start(jobs)

    def take(
        self, calls: deque[Call], sleep: Callable[[], None], wake: Callable[[], object]
    ) -> Iterator[Any]:
        """The samples that ``start`` has begun, each as soon as it is there."""
        while calls:
            samples, failures = self._loader.pool.result(calls.popleft(), sleep, wake)
            if failures is not None and self._rescue is not None:
                self._rescue.log.add(failures)
            while samples:
                yield samples.popleft()

    def join(self, samples: list[Any], index: int) -> Any:
        with self._unwatched():
            return super().join(samples, index)

    def transform(self, collated: Any, index: int) -> Any:
        with self._unwatched():
            return super().transform(collated, index)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """A batch's own draws are seeded. In a worker, the samples' are watched at all other times."""
        self.draws.look()
        try:
            yield
        finally:
            if self._worker is not None:
                self._watch_on()

    def stop(self) -> None:
        if self.pool is not None:
            self.pool.stop()

    @property
    def has_release_hooks(self) -> bool:
        return bool(self._hooks.to_release())
