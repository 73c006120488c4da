"""A plan with no workers. It gives the same batches, and leaves the caller's generators as they were."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torchdata_ext._compat.pipes_compat import Raised
from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.consumer.runner import Runner
from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import FailedBatch, raised_here
from torchdata_ext._engine.ledger import LeftOut, Receipt
from torchdata_ext._engine.replay import REPLAY_DIFFERS, DigestingIterator
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Usage
from torchdata_ext._plan import pipes
from torchdata_ext._plan.parts import Branch, HeadProcess
from torchdata_ext._plan.plan import Plan, PooledPlan, ReplicaPlan
from torchdata_ext._plan.tail import StageError
from torchdata_ext._rng.generators import PrivateRandomState
from torchdata_ext._stages.branch_runner import BranchRunner
from torchdata_ext._stages.failures import FAILED
from torchdata_ext._stages.tail_runner import TailRunner
from torchdata_ext._system import heap
from torchdata_ext._system.usage import ProcessCounters
from torchdata_ext._transport.items import all_ints

_ACCOUNT_EVERY = 16  # batches
_END: Any = object()


class InlineRunner(Runner):
    """Runs a plan on the consumer's thread, with generators of its own that it swaps in for each step."""

    _tail_runner: type[TailRunner] = TailRunner

    def __init__(
        self, plan: Plan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        super().__init__(plan, settings, deferred, device)
        source = plan.replica if isinstance(plan, ReplicaPlan) else plan.head_branch
        with PrivateRandomState(0):
            self._source = BranchRunner(source or Branch(pipes.Elements((), False)))
        self._tail = self._tail_runner(plan.tail) if isinstance(plan, PooledPlan) else None
        self._source_draws = PrivateRandomState(0, self._source.generators)
        self._tail_draws = PrivateRandomState(0)
        self._runs_user_code = isinstance(plan, ReplicaPlan) or isinstance(plan.head, HeadProcess)
        self._group_size = self._tail.tail.batch_size if self._tail else 1
        self._results: Any = None  # the source's iterator, during an epoch

    def begin(self, start: EpochStart) -> None:
        super().begin(start)
        epoch, self._counters, ledger, self._sampler = start
        self._index, self._cpu_s = ledger.skipped, 0.0
        skipped = self._index * self._group_size if self._tail else 0
        self._to_replay = skipped if self._runs_user_code else 0
        with self._source_draws:
            results = self._source.begin(epoch, skipped - self._to_replay)
        if self._tail is not None:
            with self._tail_draws:
                self._tail.begin(epoch)
        self._results = DigestingIterator(results) if self._runs_user_code else results

    def _next(self, opened: bool = True) -> Any:
        started, cpu_before = time.perf_counter(), time.thread_time()
        try:
            if self._to_replay:
                self._replay_head()
            result = self._next_of_stream() if self._tail is None else self._next_batch(self._tail)
        except StageError as error:
            result = Raised(error)
        receipt = self._receipt()
        self._count(receipt, result is not FAILED)
        if result is FAILED:
            return LeftOut(self._counters.latest, receipt)
        if type(result) is Raised:
            return self._failed(raised_here(result.take()))
        self._counters.note_wait(time.perf_counter() - started)
        self._cpu_s += time.thread_time() - cpu_before
        if self._counters.batches % _ACCOUNT_EVERY == 0:
            self._account()
        return self._device.pin(result) if self._device and opened else result

    def _receipt(self) -> Receipt:
        failures = self._tail.take_failures() if self._tail else None
        return Receipt(self._results.value if self._runs_user_code else 0, failures=failures)

    def _failed(self, error: BaseException) -> FailedBatch:
        if self._plan.survives_errors and isinstance(error, Exception):
            return FailedBatch(error, self._counters.latest)
        try:
            raise error
        finally:
            del error  # or the error's traceback would hold the error, and with it the loader

    def _replay_head(self) -> None:
        count, self._to_replay = self._to_replay, 0
        with self._source_draws:
            for _ in itertools.islice(self._results, count):
                pass
        if self._start.ledger.start.digest not in (None, self._results.value):
            self._deferred.warn_once("replay", REPLAY_DIFFERS.format("The stream"))
            self._deferred.flush()

    def _next_of_stream(self) -> Any:
        with self._source_draws:
            return next(self._results)

    def _head_items(self, count: int) -> Iterator[Any]:
        """Each is made only when the last has gone through the maps, since a source may reuse its memory."""
        for _ in range(count):
            with self._source_draws:
                item = next(self._results, _END)
            if item is _END:
                return
            yield item

    def _next_batch(self, runner: TailRunner) -> Any:
        tail, count = runner.tail, runner.tail.batch_size
        items: Iterable[Any]
        if self._sampler is not None:
            while isinstance(group := self._sampler.take(), m.Group) and not group.items:
                self._index += 1
            if not isinstance(group, (m.Group, Exception)):
                raise StopIteration
            if isinstance(group, Exception):
                self._counters.latest, self._index = self._index, self._index + 1
                return Raised(group)
            items, count = group.items, len(group.items)
        elif self._runs_user_code:
            items = self._head_items(count)
        else:  # they are copied, as they would be on their way to a worker
            items = list(itertools.islice(self._results, count))
            items = items if all_ints(items) else list(map(pipes.copied, items))
            if len(items) < (count if tail.drop_last else 1):
                raise StopIteration
        others = list(map(pipes.copied, items)) if tail.replaces_within_batch else []
        items = list(map(pipes.copied, others)) if others else items
        self._counters.latest, self._index = self._index, self._index + 1
        with self._tail_draws if runner.may_draw(items) else contextlib.nullcontext():
            try:
                if (selection := runner.select(items)) is not None:
                    return runner.transform(selection.batch(), self._counters.latest)
                position = tail.start_of(self._counters.latest, count)
                samples = runner.all_samples(items, position, count, others)
                if len(samples) < (count if tail.drop_last else 1):
                    raise StopIteration
                if tail.on_error != "raise":
                    samples = [sample for sample in samples if sample is not FAILED]
                return runner.join(samples, self._counters.latest) if samples else FAILED
            finally:
                runner.randomness.restore()

    def _account(self) -> None:
        self._source.look_at_buffers()
        parts, counters = self._counters.local_parts, ProcessCounters(self._cpu_s)
        parts["source"] = Usage(self._source.meter.read(), self._counters.wait_seconds, counters=counters)
        if self._tail is not None:
            parts["tail"] = Usage(self._tail.meter.read())

    def end(self, wait: bool) -> Exception | None:
        results, self._results = self._results, None
        if results is None:
            return None
        self._account()
        keep = self._settings.between_epochs == "keep"
        try:
            with self._source_draws:
                self._source.end(release=not keep)
            if self._tail is not None and not keep:
                with self._tail_draws:
                    self._tail.release()
        except Exception as error:
            return error
        if not keep:
            heap.trim_after(self._cpu_s)
            if self._device is not None:
                self._device.release()
        return None
