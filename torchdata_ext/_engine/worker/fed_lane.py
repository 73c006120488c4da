"""A lane that makes whole batches of the items that a head gives it, each exactly once and in order.

The user's code may keep state, so a batch that the budget has no room for is put off and never dropped.
"""

import dataclasses
import itertools
import pickle
from collections.abc import Iterator
from typing import Any, cast

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.lane import END, Lane
from torchdata_ext._engine.ledger import Place, Receipt
from torchdata_ext._engine.worker.handler import Host
from torchdata_ext._engine.worker.sample_starter import SampleStarter, Wanted
from torchdata_ext._plan.digest import digest
from torchdata_ext._plan.tail import Tail
from torchdata_ext._rng.seeding import mix
from torchdata_ext._stages.concurrent.tail_runner import ConcurrentTailRunner
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.failures import FAILED
from torchdata_ext._stages.tail_runner import TailRunner
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._transport import items, row_batch
from torchdata_ext._transport.payloads import BufferRange
from torchdata_ext._transport.row_batch import RowBatch


@dataclasses.dataclass
class PutOff:
    """A large batch that waits for room after its first sample. Its lane holds it until then."""

    first: list[Any]
    rest: Iterator[Any]
    nbytes: int


class FedLane(Lane):
    """Runs a tail in one worker. Its handler owns it."""

    noun = "The dataset"

    def __init__(self, host: Host, tail: Tail, slot: int) -> None:
        super().__init__(slot, tail.policy, host.warn)
        self._host, self._tail, self.name = host, tail, ["the source", *tail.flow()][-1]
        self.runner = (ConcurrentTailRunner if tail.concurrency else TailRunner)(tail, slot)
        is_concurrent = isinstance(self.runner, ConcurrentTailRunner)
        self._starter = SampleStarter(host, self.runner) if is_concurrent else None  # type: ignore[arg-type]
        self._digest = self._serial = 0
        self._put_off: PutOff | None = None
        self._follow_draws()

    @property
    def digest(self) -> int:
        return self._digest

    def _open(self, epoch: Epoch, place: Place, in_place: bool) -> None:
        snapshot = place.snapshot
        self.runner.begin(epoch)
        if snapshot and not in_place:
            self.runner.load_datasets(snapshot.data, is_of_last_epoch=not snapshot.at)
        self._digest, self._serial = snapshot.digest if snapshot else 0, 0

    def _again(self, place: Place, number: int) -> Any:
        if len(place.entries) < len(place.replayed):  # they were too large to keep
            return END
        result = self._next(place.entries[number - place.replayed.start], None, None)
        self.runner.take_failures()  # they have been counted
        return result

    def _leave(self) -> None:
        self._put_off = None
        if self._starter is not None:
            self._starter.close()

    def end(self, release: bool) -> None:
        self._leave()
        self.ended, self._behind = True, None
        if release:
            self.runner.release()

    def make(self, task: m.Emit) -> tuple[Any, Receipt] | PutOff:
        """The task's batch, which may be ``FAILED`` or a ``Raised``."""
        assert task.entry is not None
        self._serial = task.serial
        if type(result := self._next(task.entry, task.space, task.allowance)) is PutOff:
            return result
        self.results += 1
        snapshot = Snapshot(self.results, self._digest, self.runner.datasets.state(self._host.warn) or b"")
        return result, Receipt(
            self._digest, self.shard, snapshot, self.runner.take_failures(), draws=self._drawn()
        )

    def _next(self, entry: bytes, space: BufferRange | None, allowance: int | None) -> Any:
        wanted = self._wanted(entry)
        try:
            result = self._load(wanted, space, allowance)
        except Exception as error:
            result = Raised(error)
        if type(result) is not PutOff:
            self._digest = mix(self._digest, digest(result.values() if type(result) is RowBatch else result))
            if self._starter is not None:
                self._starter.finish(wanted.key)
        return result

    def _wanted(self, entry: bytes) -> Wanted:
        index, boxed = pickle.loads(entry)
        return Wanted(index, boxed, self._tail.start_of(index, len(boxed)), boxed)

    def _wanted_by(self, message: object) -> Wanted | None:
        if isinstance(message, m.Emit) and message.entry and message.serial == self._serial:
            return self._wanted(message.entry)
        return None

    def _samples(self, wanted: Wanted) -> Iterator[Any]:
        """Without those that ``on_error`` skips. The status page says which one is loading."""
        _, boxed, position, _ = wanted
        self._host.check(position)
        if self._starter is not None:
            samples = self._starter.samples(wanted, self._wanted_by)
        else:
            samples = self.runner.samples(items.unbox_all(boxed), position, len(boxed), boxed)
        checks = map(self._host.check, range(position, position + len(boxed)))
        samples = _interleaved(checks, samples)
        return samples if self._tail.on_error == "raise" else filter(_has_loaded, samples)

    def _load(self, wanted: Wanted, space: BufferRange | None, allowance: int | None) -> Any:
        runner, index, count = self.runner, cast(int, wanted.key), len(wanted.items)
        put_off, self._put_off = self._put_off, None
        if put_off is None:
            runner.begin_batch(index)
            if (selection := runner.select(wanted.items)) is not None:
                self._host.check(wanted.position)
                return runner.transform(selection.batch(), index)
            rest = self._samples(wanted)
            put_off = PutOff(list(itertools.islice(rest, 1)), rest, 0)
        samples, layout = put_off.first, None
        if samples and runner.stacks and self._tail.only_joins:
            layout, put_off.nbytes = row_batch.large_layout(samples[0], count)
        if layout is not None and allowance is not None and put_off.nbytes > allowance:
            self._put_off = put_off
            return put_off
        if layout is None:
            samples += put_off.rest
        else:
            batch = RowBatch(self._host.buffers, layout, count, space)
            if batch.fill(samples, put_off.rest):
                return batch
            samples = batch.samples()
        self._host.check(status.finishing(index))
        return runner.join(samples, index) if samples or not count else FAILED


def _has_loaded(sample: Any) -> bool:
    return sample is not FAILED


def _interleaved(checks: Iterator[None], samples: Iterator[Any]) -> Iterator[Any]:
    """Run a check before each sample is made. Unlike ``zip``, this keeps no reference to the last one."""
    for _ in checks:
        yield next(samples)
    next(samples, None)  # so that its time is counted
