"""Loads one of several samples in flight: its seed, its stages, and what ``on_error`` does for it."""

import dataclasses
from collections import deque
from collections.abc import Awaitable, Sequence
from typing import Any

from torchdata_ext._calls.pool import CallPool
from torchdata_ext._plan.tail import Stage, StageError, Tail, collates
from torchdata_ext._stages.concurrent.steps import Step, in_bulk, run
from torchdata_ext._stages.failures import Failures
from torchdata_ext._stages.randomness import SampleSeeds
from torchdata_ext._stages.rescue import Failed, Rescue
from torchdata_ext._transport.items import unbox_all


class SampleLoader:
    """The part of one epoch that runs on the threads or in the tasks. It changes nothing of its own."""

    def __init__(self, tail: Tail, steps: list[Step], seeds: SampleSeeds, pool: CallPool) -> None:
        self.pool, self._seeds = pool, seeds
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
            self._seeds.use(seed := self._seeds.of_sample(at))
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
            if collates(error.stage):
                raise
            return Failed(item, error.stage, error.__cause__)

    async def _fetch(self, many: Step, items: list[Any], position: int) -> list[Any]:
        """If the call fails, ``on_error`` has each item tried alone."""
        self._seeds.use(self._seeds.of_chunk(position))
        if type(values := await self._survive(in_bulk(self.pool, many, items), items)) is not Failed:
            return values
        del values
        alone = [await self._survive(in_bulk(self.pool, many, [item]), item) for item in items]
        return [one if type(one) is Failed else one[0] for one in alone]

    async def _sample(self, item: Any, seed: int) -> Any:
        self._seeds.use(seed)
        value = item if self._many is None else (await in_bulk(self.pool, self._many, [item]))[0]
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
