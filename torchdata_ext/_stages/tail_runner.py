"""Runs a tail: the look-up and maps of each sample, then the collation and maps of each batch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from torchdata_ext._compat import torch_compat
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.tail import Stage, StageError, Tail, apply_stages, collates, stage_error
from torchdata_ext._rng import generators, seeding
from torchdata_ext._stages import draw_analysis, tables, worker_setup
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.failures import FAILED, Failures
from torchdata_ext._stages.hooks import Hooks
from torchdata_ext._stages.meter import Meter, Timer
from torchdata_ext._stages.randomness import SampleRandomness
from torchdata_ext._stages.rescue import Failed, Rescue
from torchdata_ext._stages.stream_state import DatasetStates
from torchdata_ext._transport.items import all_ints


class TailRunner:
    """Runs a tail for a worker, or for the consumer's thread. The same position gives the same sample."""

    def __init__(self, tail: Tail, worker: int | None = None) -> None:
        """``worker`` is None in the calling process."""
        self.tail, self.meter, self._worker = tail, Meter(), worker
        if tail.setup is not None and worker is not None:
            worker_setup.set_up(tail.setup, worker)
        self.randomness = SampleRandomness(tail, in_caller=worker is None)
        self._scan_objects()
        self._hooks = Hooks(self.scan)
        self._many, stages = None, tail.item_stages
        if stages and stages[0].many:
            self._many = self._timed([Stage(stages[0].name, stages[0].many)])
            stages = stages[1:]
        # ``samples`` times these itself, since calling a Timer takes a fifth as long as a tiny sample does.
        self._item_stages = [
            (s.name, s.fn if isinstance(s.fn, Timer) else Timer(s.fn)) for s in self._timed(stages)
        ]
        joiner = [Stage(tail.batcher or "", tail.wrapper)]
        if tail.stacks:
            joiner = self._timed([Stage("collate(default_collate)", torch_compat.collate)])
        self._batch_stages = joiner + self._timed(tail.batch_stages)
        only_looks_up = tail.stacks and len(tail.item_stages) == len(stages) == 1
        self._table = tables.dataset_of(stages[0].fn) if only_looks_up else None
        self._samples_draw = self._batches_draw = True
        self.datasets = DatasetStates(tail.stateful)
        self._rescue = None if tail.on_error == "raise" else Rescue(tail)

    def _scan_objects(self) -> None:
        self.scan = UserObjectScan(self.tail.roots())
        self.randomness.find_generators(self.scan)
        self.scan.let_go_of_data()

    def _timed(self, stages: list[Stage]) -> list[Stage]:
        return [Stage(stage.name, self.meter.timed(stage.name, stage.fn)) for stage in stages]

    def begin(self, epoch: Epoch) -> None:
        self.meter.reset()
        self.take_failures()
        self.randomness.begin(epoch, bool(self.scan.with_epochs))
        try:
            called = self._hooks.set_epoch(epoch.number, epoch.hooks)
        finally:
            self.randomness.restore()
        if called:
            self._scan_objects()  # a hook may have made generators, or exchanged a dataset's parts
        known = self._many is not None or self.randomness.has_owned
        self._samples_draw = known or draw_analysis.may_draw(self.tail.loading())
        if not self._samples_draw and self._worker is not None:  # should the proof be wrong, workers differ
            generators.seed_globals(seeding.mix(epoch.local[0], self._worker))
        self._batches_draw = self.tail.batcher is not None and not self.tail.only_joins

    def may_draw(self, items: Iterable[Any]) -> bool:
        """Whether making a batch of these items may draw a random number."""
        return self._batches_draw or not self._needs_no_seeds(items)

    def _needs_no_seeds(self, items: Iterable[Any]) -> bool:
        return not self._samples_draw and type(items) is list and all_ints(items)

    def select(self, items: Iterable[Any]) -> tables.Selection | None:
        """These items' rows, if the dataset is only tensors and default collation follows."""
        return tables.select(self._table, items) if self._table is not None and type(items) is list else None

    def release(self) -> None:
        self.randomness.release()
        self._hooks.release()

    def take_failures(self) -> Failures | None:
        """Those of the samples since the last call."""
        return self._rescue.log.take() if self._rescue else None

    def samples(
        self, items: Iterable[Any], position: int, count: int, batch: Sequence[Any] = ()
    ) -> Iterator[Any]:
        """Load up to ``count`` items, each as it is reached. The first has this position in the epoch.

        One that ``on_error`` skips gives ``FAILED``. ``batch`` has the boxed items that may replace one.
        """
        if self._many is None:
            items, values = itertools.tee(items) if isinstance(items, Iterator) else (items, items)
        else:
            values = self._fetched(self._many, items := list(items), position)
        stages, randomness = self._item_stages, self.randomness
        if not stages and self._rescue is None:
            yield from values
            return
        seeds: Iterable[int] = randomness.in_turn(position, count)
        has_owned = randomness.has_owned
        if self._needs_no_seeds(items):
            seeds = range(count)
        for at, item, value, seed in zip(itertools.count(position), items, values, seeds):
            if has_owned:
                randomness.seed_owned(item, seed)
            for name, timer in stages if type(value) is not Failed else ():
                started = perf_counter()
                try:
                    value = timer.func(value)
                except (Exception, SystemExit) as error:
                    if self._rescue is None or not isinstance(error, Exception) or collates(name):
                        raise stage_error(name, "item", item) from error
                    value = Failed(item, name, error)
                    break
                timer.seconds += perf_counter() - started
            if type(value) is Failed and self._rescue is not None:
                failed, value = value, FAILED  # the error's traceback holds this frame
                try:
                    value = self._rescue.stand_in(failed, randomness.seed_at(at), batch, self._load_alone)
                finally:
                    del failed
            yield value

    def _load_alone(self, item: Any, seed: int) -> Any:
        """One sample, outside the epoch's order."""
        if not self._needs_no_seeds([item]):
            generators.seed_globals(seed)
        if self.randomness.has_owned:
            self.randomness.seed_owned(item, seed)
        value = item if self._many is None else apply_stages(self._many, [item], "item", item)[0]
        return apply_stages([Stage(*stage) for stage in self._item_stages], value, "item", item)

    def all_samples(
        self, items: Iterable[Any], position: int, count: int, batch: Sequence[Any] = ()
    ) -> list[Any]:
        """As ``samples``, in a plainer loop where there is one stage and nothing to seed."""
        if len(self._item_stages) != 1 or self._rescue is not None or not self._needs_no_seeds(items):
            return list(self.samples(items, position, count, batch))
        ((name, timer),), started, samples = self._item_stages, perf_counter(), []
        function = timer.func
        for item in items:
            try:
                samples.append(function(item))
            except (Exception, SystemExit) as error:
                raise stage_error(name, "item", item) from error
        timer.seconds += perf_counter() - started
        return samples

    def _fetched(self, many: list[Stage], items: list[Any], position: int) -> Iterator[Any]:
        grain = self.tail.grain
        for start in range(0, len(items), grain):
            chunk = items[start : start + grain]
            self.randomness.seed_chunk(chunk, position + start)
            try:
                values = apply_stages(many, chunk, "items", chunk)
            except StageError:
                if self._rescue is None:
                    raise
                values = None
            yield from [_fetched_alone(many[0], item) for item in chunk] if values is None else values

    def join(self, samples: list[Any], index: int) -> Any:
        """Make batch number ``index`` of its samples."""
        if self.tail.batcher is None:
            return samples[0]
        if self._batches_draw:
            self.randomness.seed_batch(index)
        return apply_stages(self._batch_stages, samples, "batch", index)

    def transform(self, collated: Any, index: int) -> Any:
        """As ``join``, for a batch that is collated already."""
        if self._batches_draw:
            self.randomness.seed_batch(index)
        return apply_stages(self._batch_stages[1:], collated, "batch", index)


def _fetched_alone(many: Stage, item: Any) -> Any:
    try:
        return many.fn([item])[0]
    except Exception as error:
        return Failed(item, many.name, error)
