"""Runs a tail: the look-up and maps of each sample, then the collation and maps of each batch."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import default_collate

from torchdata_ext._borrowing import Kept
from torchdata_ext._compat import torch_compat
from torchdata_ext._objects.set_epoch_updates import UpdateReceiver
from torchdata_ext._rng import generators
from torchdata_ext._rng.shared_draws import SharedDrawCheck
from torchdata_ext._samples import hooks, tables, worker_setup
from torchdata_ext._samples.concurrent_map import ConcurrentMap
from torchdata_ext._samples.dataset_states import DatasetStates
from torchdata_ext._samples.hooks import Hooks
from torchdata_ext._samples.meter import Meter
from torchdata_ext._samples.ordered_map import PlainMap, Samples, Waiter, Work
from torchdata_ext._samples.randomness import SampleRandomness
from torchdata_ext._samples.sample_function import SampleFunction, Step
from torchdata_ext._samples.stages import Stage, apply_stages, collates
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.cursor import Warn
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import FailureLog


class TailRunner:
    """Runs a tail for a worker, or for the consumer's thread. The same position gives the same sample."""

    def __init__(self, tail: Tail, warn: Warn, worker: int | None = None) -> None:
        """``worker`` is None in the calling process."""
        self.tail, self.meter, self._warn, self._worker = tail, Meter(), warn, worker
        with (receiver := UpdateReceiver(tail.followed)).watching_set_up():
            if tail.setup is not None and worker is not None:
                worker_setup.set_up(tail.setup, worker, tail.policy)
        self.randomness = SampleRandomness(tail, in_caller=worker is None)
        self._scan_objects()
        self.hooks = Hooks(self.scan, tail.policy, receiver, is_stream=False)
        self.ordered_map = (
            ConcurrentMap(tail.concurrency, worker is not None) if tail.concurrency else PlainMap()
        )
        self.failures = FailureLog()  # of the samples that have been taken
        self._shared_draws: SharedDrawCheck | None = None
        stages = tail.item_stages
        self._bulk = self._step(stages[0].name, stages[0].many) if stages and stages[0].many else None
        self._steps = [self._step(stage.name, stage.fn) for stage in stages[bool(self._bulk) :]]
        joiner = [Stage(tail.batcher or "", tail.wrapper)]
        # A ``worker_init_fn`` may have changed how default collation treats tensors.
        self.stacks = tail.stacks and torch_compat.is_default_collate(default_collate)
        if tail.stacks:
            joiner = self._timed(
                [Stage("collate(default_collate)", torch_compat.without_dev_shm(default_collate))]
            )
        self._batch_stages = joiner + self._timed(tail.batch_stages)
        only_looks_up = self.stacks and len(stages) == 1 and not (self._bulk or tail.concurrency)
        self._table = tables.dataset_of(stages[0].fn) if only_looks_up else None
        self.datasets = DatasetStates(tail.stateful)

    def _step(self, name: str, fn: Callable[[Any], Any]) -> Step:
        is_covered = self.tail.on_error != "raise" and not collates(name)
        return Step.of(name, self.meter.timed(name, fn), is_covered, self.tail.concurrency)

    def _scan_objects(self) -> None:
        is_needed = self.tail.policy.seeds_globals or self.tail.policy.hooks
        self.scan = hooks.scan_for(self.tail.policy, self.tail.roots() if is_needed else [], is_stream=False)
        self.randomness.find_generators(self.scan)
        self.scan.let_go_of_data()

    def _timed(self, stages: list[Stage]) -> list[Stage]:
        return [Stage(stage.name, self.meter.timed(stage.name, stage.fn)) for stage in stages]

    def begin(self, epoch: Epoch) -> None:
        self.ordered_map.stop()
        self._epoch, tail = epoch, self.tail
        self.meter.reset()
        self.failures.take()
        self._prepare_objects(again=False)
        self.ordered_map.begin()
        self._function = SampleFunction(
            self._bulk,
            self._steps,
            self.randomness.concurrent() if tail.concurrency else self.randomness,
            self.ordered_map.caller,
            tail.grain,
            replaces=tail.on_error == "replace",
            spare_items=tail.spare_items,
            takes_batches=tail.takes_batches,
        )
        self._shared_draws = SharedDrawCheck(self.scan.generators) if tail.concurrency else None
        if tail.concurrency and self._worker is not None:
            self.randomness.seed_shared(self._worker)
            self.watch_draws()

    def _prepare_objects(self, again: bool) -> None:
        with Kept(self.randomness.restore):
            self.randomness.begin(self._epoch, bool(self.scan.with_epochs and self.tail.policy.hooks))
            has_changed = self.hooks.begin(self._epoch, again)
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
        self.hooks.release()

    def samples(self, work: Work, waiter: Waiter | None = None) -> Samples:
        """Under ``concurrency`` they start to load now, and ``waiter`` is needed."""
        return self.ordered_map.map(self._function, work, self.failures, waiter)

    def watch_draws(self) -> None:
        """Under ``concurrency``, say that any draw until ``check_draws`` is a sample's."""
        if self._shared_draws is not None:
            if self._worker is not None:
                generators.seed_rng(None)  # a thread that a sample starts itself must not find another's
            self._shared_draws.start()

    def check_draws(self) -> None:
        if (check := self._shared_draws) is not None and check.warning is None:
            check.look()
            if check.warning is not None:
                self._warn("draws", check.warning)

    def join(self, samples: list[Any], index: int) -> Any:
        """Make batch number ``index`` of its samples."""
        return samples[0] if self.tail.batcher is None else self._finish(self._batch_stages, samples, index)

    def transform(self, collated: Any, index: int) -> Any:
        """As ``join``, for a batch that is collated already."""
        return self._finish(self._batch_stages[1:], collated, index)

    def _finish(self, stages: list[Stage], value: Any, index: int) -> Any:
        self.check_draws()  # a batch's own draws are seeded
        if self.tail.collates_itself:
            self.randomness.seed_batch(index)
        return apply_stages(stages, value, "batch", index)
