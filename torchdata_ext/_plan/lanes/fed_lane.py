"""A lane that makes whole batches of the items that a head gives it, each exactly once and in order.

The user's code may keep state, so a batch that the budget has no room for is put off and never dropped.
"""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._engine import messages as m
from torchdata_ext._engine import status
from torchdata_ext._engine.worker.handler import Host
from torchdata_ext._objects.digest import digest
from torchdata_ext._plan.worker_tail import WorkerTail
from torchdata_ext._rng.seeding import mix
from torchdata_ext._samples.ordered_map import Work
from torchdata_ext._samples.tail import Tail
from torchdata_ext._state.cursor import END
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import FAILED
from torchdata_ext._state.ledger import Place, Receipt
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._streams.lane import Lane
from torchdata_ext._transport import row_batch
from torchdata_ext._transport.items import Sealed
from torchdata_ext._transport.row_batch import RowBatch

_UNLIMITED = m.Emit(0, 0, None, None)


@dataclasses.dataclass
class PutOff:
    """A batch that waits after its first samples, for room or for its turn. Its lane holds it until then."""

    first: list[Any]
    rest: Iterator[Any]
    nbytes: int = 0
    load_s: float = 0.0  # for all of it, as a trial suggests


class FedLane(Lane):
    """Runs a tail in one worker."""

    noun = "The dataset"

    def __init__(self, host: Host, tail: Tail, slot: int) -> None:
        super().__init__(slot, tail.policy, host.warn)
        self._host, self._tail, self._loader = host, tail, WorkerTail(host, tail, slot)
        self.runner = self._loader.runner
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
        result = self._result(place.entries[number - place.replayed.start], _UNLIMITED)
        self.runner.failures.take()  # they have been counted
        return result

    def _leave(self) -> None:
        self._put_off = None
        self._loader.close()

    def end(self, release: bool) -> None:
        self._leave()
        self.ended, self._behind = True, None
        if release:
            self.runner.release()

    def next(self, task: m.Emit) -> tuple[Any, Receipt] | PutOff:
        """The task's batch, which may be ``FAILED`` or a ``Raised``."""
        assert task.entry is not None
        self._serial = task.serial
        if type(result := self._result(task.entry, task)) is PutOff:
            return result
        self.results += 1
        snapshot = Snapshot(self.results, self._digest, self.runner.datasets.state(self._host.warn) or b"")
        return result, Receipt(
            self._digest, self.shard, snapshot, self.runner.failures.take(), draws=self._drawn()
        )

    def _result(self, entry: Sealed, task: m.Emit) -> Any:
        index, boxed = entry.open()
        try:
            result = self._load(index, boxed, task)
        except Exception as error:
            result = Raised(error)
        if type(result) is not PutOff:
            self._digest = mix(self._digest, digest(result.values() if type(result) is RowBatch else result))
            self._loader.finish(index)
        return result

    def _work(self, index: int, boxed: list[Any]) -> Work:
        return Work(boxed, self._tail.start_of(index, len(boxed)), len(boxed), boxed)

    def _work_of(self, message: object) -> tuple[int, Work] | None:
        if isinstance(message, m.Emit) and message.entry and message.serial == self._serial:
            index, boxed = message.entry.open()
            return index, self._work(index, boxed)
        return None

    def _samples(self, index: int, work: Work) -> Iterator[Any]:
        """Without those that ``on_error`` skips. The status page says which one is loading."""
        checks = map(self._host.check, range(work.position, work.position + work.length))
        samples = _interleaved(checks, self._loader.samples(index, work, self._work_of))
        return samples if self._tail.on_error == "raise" else filter(_has_loaded, samples)

    def _load(self, index: int, boxed: list[Any], task: m.Emit) -> Any:
        runner, count = self.runner, len(boxed)
        put_off, self._put_off = self._put_off, None
        if put_off is None:
            runner.begin_batch(index)
            work = self._work(index, boxed)
            self._host.check(work.position)
            if (selection := runner.select(boxed)) is not None:
                return runner.transform(selection.batch(), index)
            rest = self._samples(index, work)
            put_off = PutOff(list(itertools.islice(rest, 1)), rest)
        put_off.load_s = 0.0
        if task.is_trial:  # not the first sample, which may open files
            started = time.perf_counter()
            put_off.first += itertools.islice(put_off.rest, 1)
            put_off.load_s = count * (time.perf_counter() - started)
        samples, layout = put_off.first, None
        if samples and runner.stacks and self._tail.only_joins:
            layout, put_off.nbytes = row_batch.large_layout(samples[0], count)
        if put_off.load_s or (task.allowance is not None and put_off.nbytes > task.allowance):
            self._put_off = put_off
            return put_off
        if layout is None:
            samples += put_off.rest
        else:
            batch = RowBatch(self._host.buffers, layout, count, task.space)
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
