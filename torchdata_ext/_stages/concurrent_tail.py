"""Runs a tail under ``concurrency``: samples are started ahead and load at once, and are taken in order.

A sample's ``rng()`` gets the seed that it has without ``concurrency``. The global generators are never set
for a sample, since the others in flight would see that. Batches are made as ever, on the owner's thread.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from torchdata_ext._calls.pool import Call, CallPool
from torchdata_ext._plan.tail import Stage, StageError, Tail
from torchdata_ext._rng import generators
from torchdata_ext._rng.draw_watch import DrawWatch
from torchdata_ext._stages.concurrent_stages import Step, run, step_of
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.failures import Failures
from torchdata_ext._stages.randomness import SampleRandomness
from torchdata_ext._stages.rescue import Failed, Rescue
from torchdata_ext._stages.tail_runner import TailRunner
from torchdata_ext._transport.items import unbox_all


class ConcurrentTailRunner(TailRunner):
    """A ``TailRunner`` whose owner calls ``start`` and ``take`` for samples, and ``stop`` after an epoch."""

    def __init__(
        self, tail: Tail, worker: int | None = None, wake: Callable[[], object] | None = None
    ) -> None:
        super().__init__(tail, worker)
        assert tail.concurrency is not None
        self._table = None
        self._make_pool = functools.partial(CallPool, tail.concurrency.limit, tail.concurrency.on_loop, wake)
        stages = [*(self._many or ()), *self._item_stages]
        self._steps = [step_of(name, fn, tail.concurrency) for name, fn, *_ in stages]
        self.pool: CallPool | None = None  # the latest epoch's

    def begin(self, epoch: Epoch) -> None:
        self.stop()
        super().begin(epoch)
        self.pool, self.draws = self._make_pool(), DrawWatch(self.scan.generators)
        self._loader = _SampleLoader(self.tail, self._steps, self.randomness, self.pool)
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

    def take(self, calls: deque[Call], sleep: Callable[[], None]) -> Iterator[Any]:
        """The samples that ``start`` has begun, each as soon as it is there."""
        while calls:
            samples, failures = self._loader.pool.result(calls.popleft(), sleep)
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

    def release(self) -> None:
        """No hook takes anything away from a call that is still running."""
        if self.pool is None or not self.pool.busy:
            super().release()


class _SampleLoader:
    """The part of one epoch that runs on the threads or in the tasks. It changes nothing of its own."""

    def __init__(self, tail: Tail, steps: list[Step], randomness: SampleRandomness, pool: CallPool) -> None:
        self.pool, self._randomness = pool, randomness
        self._many = steps[0] if tail.item_stages[0].many else None
        self._steps = steps[1:] if self._many else steps
        self._tail = tail

    async def load(
        self, boxed: list[Any], position: int, batch: Sequence[Any]
    ) -> tuple[deque[Any], Failures | None]:
        """One sample, or those of one call of ``__getitems__``."""
        items, samples = unbox_all(boxed), deque[Any]()
        values = deque(items if self._many is None else await self._fetch(self._many, items, position))
        rescue = None
        for at, item in enumerate(items, position):
            self._randomness.seed_running(seed := self._randomness.seed_at(at))
            if type(values[0]) is Failed:
                samples.append(values.popleft())
            else:
                samples.append(await self._survive(run(self.pool, self._steps, values.popleft(), item), item))
            if type(samples[-1]) is Failed:  # it is in no variable, since its traceback holds this frame
                rescue = rescue or self._new_rescue()
                samples.append(await self.pool.call(rescue.stand_in, samples.pop(), seed, batch, self._alone))
        return samples, rescue.log.take() if rescue else None

    async def _survive(self, loading: Awaitable[Any], item: Any) -> Any:
        try:
            return await loading
        except StageError as error:
            if self._tail.on_error == "raise" or not isinstance(error.__cause__, Exception):
                raise
            return Failed(item, error.stage, error.__cause__)

    async def _fetch(self, many: Step, items: list[Any], position: int) -> list[Any]:
        """If the call fails, ``on_error`` has each item tried alone."""
        self._randomness.seed_running(self._randomness.seed_of_chunk(position))
        if type(values := await self._survive(self._in_bulk(many, items), items)) is not Failed:
            return values
        del values
        alone = [await self._survive(self._in_bulk(many, [item]), item) for item in items]
        return [one if type(one) is Failed else one[0] for one in alone]

    async def _in_bulk(self, many: Step, items: list[Any]) -> list[Any]:
        values = await run(self.pool, [many], items, items, "items")
        # A part of a concatenation that has no ``__getitems__`` gives a coroutine for each of its samples.
        awaited = [Step(many.name, lambda value: value, many.timer, False)]
        for row, value in enumerate(values):
            if inspect.iscoroutine(value):
                values[row] = await run(self.pool, awaited, value, items[row])
        return values

    async def _sample(self, item: Any, seed: int) -> Any:
        self._randomness.seed_running(seed)
        value = item if self._many is None else (await self._in_bulk(self._many, [item]))[0]
        return await run(self.pool, self._steps, value, item)

    # ---- a ``Rescue`` blocks, so it runs on a thread

    def _new_rescue(self) -> Rescue:
        first = Stage(self._tail.item_stages[0].name, self._call_first)
        return Rescue(dataclasses.replace(self._tail, item_stages=[first]))

    def _alone(self, item: Any, seed: int) -> Any:
        return self.pool.block_on(self._sample(item, seed))

    def _call_first(self, item: Any) -> Any:
        try:
            return self.pool.block_on(run(self.pool, self._steps[:1], item, item))
        except StageError as error:
            raise error.__cause__ or error from None
