"""Runs a tail: the look-up and maps of each sample, then the collation and maps of each batch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

from torch.utils.data import default_collate

from torchdata_ext._compat import torch_compat
from torchdata_ext._plan.set_epoch_updates import Receiver
from torchdata_ext._plan.tail import Stage, StageError, Tail, apply_stages, collates, stage_error
from torchdata_ext._rng import generators
from torchdata_ext._stages import hooks, tables, worker_setup
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.failures import FAILED, Failures
from torchdata_ext._stages.hooks import Hooks
from torchdata_ext._stages.meter import Meter, Timer
from torchdata_ext._stages.randomness import SampleRandomness
from torchdata_ext._stages.rescue import Failed, Rescue
from torchdata_ext._stages.stream_state import DatasetStates


class TailRunner:
    """Runs a tail for a worker, or for the consumer's thread. The same position gives the same sample."""

    def __init__(self, tail: Tail, worker: int | None = None) -> None:
        """``worker`` is None in the calling process."""
        self.tail, self.meter, self._worker = tail, Meter(), worker
        with (receiver := Receiver(tail.followed)).watching_set_up():
            if tail.setup is not None and worker is not None:
                worker_setup.set_up(tail.setup, worker, tail.policy)
        self.randomness = SampleRandomness(tail, in_caller=worker is None)
        self._scan_objects()
        self._hooks = Hooks(self.scan, tail, receiver)
        self._many, stages = None, tail.item_stages
        if stages and stages[0].many:
            self._many = self._timed([Stage(stages[0].name, stages[0].many)])
            stages = stages[1:]
        # ``samples`` times these itself, since calling a Timer takes a fifth as long as a tiny sample does.
        self._item_stages = [
            (s.name, s.fn if isinstance(s.fn, Timer) else Timer(s.fn)) for s in self._timed(stages)
        ]
        joiner = [Stage(tail.batcher or "", tail.wrapper)]
        # A ``worker_init_fn`` may have changed how default collation treats tensors.
        self.stacks = tail.stacks and torch_compat.is_default_collate(default_collate)
        if tail.stacks:
            joiner = self._timed(
                [Stage("collate(default_collate)", torch_compat.without_dev_shm(default_collate))]
            )
        self._batch_stages = joiner + self._timed(tail.batch_stages)
        only_looks_up = self.stacks and len(tail.item_stages) == len(stages) == 1
        self._table = tables.dataset_of(stages[0].fn) if only_looks_up else None
        self.datasets = DatasetStates(tail.stateful)
        self._rescue = None if tail.on_error == "raise" else Rescue(tail)

    def _scan_objects(self) -> None:
        is_needed = self.tail.policy.seeding.is_ours or self.tail.policy.hooks
        self.scan = hooks.scan_for(self.tail, self.tail.roots() if is_needed else [])
        self.randomness.find_generators(self.scan)
        self.scan.let_go_of_data()

    def _timed(self, stages: list[Stage]) -> list[Stage]:
        return [Stage(stage.name, self.meter.timed(stage.name, stage.fn)) for stage in stages]

    def begin(self, epoch: Epoch) -> None:
        self._epoch = epoch
        self.meter.reset()
        self.take_failures()
        self._prepare_objects(again=False)

    def _prepare_objects(self, again: bool) -> None:
        self.randomness.begin(self._epoch, bool(self.scan.with_epochs and self.tail.policy.hooks))
        try:
            has_changed = self._hooks.begin(self._epoch, again)
        finally:
            self.randomness.restore()
        if has_changed:
            self._scan_objects()  # there may be new generators, or other parts of a dataset

    def load_datasets(self, data: bytes | None, is_of_last_epoch: bool) -> None:
        """A state from the last epoch must not undo the ``set_epoch`` of this one."""
        if data:
            self.datasets.load(data)
        if data and is_of_last_epoch:
            self._prepare_objects(again=True)

    def begin_batch(self, index: int) -> None:
        if self.tail.policy.seeds_rng_by_batch:
            workers = self.tail.setup.workers if self.tail.setup else 1
            generators.seed_rng(self._epoch.rng_seed_of_batch(index // workers, self._worker))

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
        if len(stages) == 1 and not (has_owned or self._rescue):
            yield from _in_plain_loop(*stages[0], items, values, seeds)
            return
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
            made = [value]
            del value  # so that whoever takes it can tell that nothing else refers to it
            yield made.pop()

    def _load_alone(self, item: Any, seed: int) -> Any:
        """One sample, outside the epoch's order."""
        generators.seed_globals(seed) if self.randomness.seeds_globals else generators.seed_rng(seed)
        if self.randomness.has_owned:
            self.randomness.seed_owned(item, seed)
        value = item if self._many is None else apply_stages(self._many, [item], "item", item)[0]
        return apply_stages([Stage(*stage) for stage in self._item_stages], value, "item", item)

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
        if self.tail.collates_itself:
            self.randomness.seed_batch(index)
        return apply_stages(self._batch_stages, samples, "batch", index)

    def transform(self, collated: Any, index: int) -> Any:
        """As ``join``, for a batch that is collated already."""
        if self.tail.collates_itself:
            self.randomness.seed_batch(index)
        return apply_stages(self._batch_stages[1:], collated, "batch", index)


def _in_plain_loop(
    name: str, timer: Timer, items: Iterable[Any], values: Iterable[Any], seeds: Iterable[int]
) -> Iterator[Any]:
    """The samples of a tail that has one stage, as most have."""
    function, started = timer.func, perf_counter()
    try:
        for item, value, _ in zip(items, values, seeds, strict=False):
            try:
                yield function(value)
            except (Exception, SystemExit) as error:
                raise stage_error(name, "item", item) from error
    finally:
        timer.seconds += perf_counter() - started


def _fetched_alone(many: Stage, item: Any) -> Any:
    try:
        return many.fn([item])[0]
    except Exception as error:
        return Failed(item, many.name, error)
