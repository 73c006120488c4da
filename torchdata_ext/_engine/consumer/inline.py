"""A plan with no workers. It gives the same batches, and leaves the caller's generators as they were."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import FailedBatch, raised_here
from torchdata_ext._engine.replay import DeliveredDigests, DigestingIterator
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import EpochCounters, Usage
from torchdata_ext._plan import branch, pipes
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.tail import StageError, TailRunner
from torchdata_ext._rng.seeding import Epoch, PrivateRandomState
from torchdata_ext._system import heap
from torchdata_ext._system.usage import ProcessCounters

_ACCOUNT_EVERY = 16  # batches
_END: Any = object()


class InlineRunner:
    """Runs a plan on the consumer's thread. The engine owns it."""

    def __init__(
        self, plan: Plan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        source = plan.head or plan.replica or branch.Branch(pipes.Elements((), False))
        self._plan, self._settings, self._deferred, self._device = plan, settings, deferred, device
        with PrivateRandomState(0):
            self._source = branch.BranchRunner(source)
        self._tail = TailRunner(plan.tail) if plan.tail else None
        self._source_draws, self._tail_draws = (
            PrivateRandomState(0, self._source.generators),
            PrivateRandomState(0),
        )
        self._runs_user_code = plan.replica is not None or (plan.head is not None and not plan.head_is_cheap)
        self._group_size = plan.tail.batch_size if plan.tail else 1
        self._results: Any = None
        self._supply: SamplerFeed | None = None
        self._index, self._to_replay, self._cpu_s = 0, 0, 0.0
        self._counters, self._delivered = EpochCounters(0), DeliveredDigests()

    def begin(
        self,
        epoch: Epoch,
        skip: int,
        supply: SamplerFeed | None,
        counters: EpochCounters,
        delivered: DeliveredDigests,
    ) -> None:
        start = skip * self._group_size
        self._to_replay = start if self._runs_user_code else 0
        with self._source_draws:
            results = self._source.begin(epoch, start - self._to_replay)
        if self._tail is not None:
            with self._tail_draws:
                self._tail.begin(epoch)
        self._results, self._supply = DigestingIterator(results) if self._runs_user_code else results, supply
        self._index, self._counters, self._delivered, self._cpu_s = skip, counters, delivered, 0.0

    def next(self) -> Any:
        started, cpu_before = time.perf_counter(), time.thread_time()
        try:
            if self._to_replay:
                self._replay()
            result = self._next_of_stream() if self._tail is None else self._next_batch(self._tail)
        except StageError as error:
            result = branch.Raised(error)
        if type(result) is branch.Raised:
            return self._failed(raised_here(result.error))
        self._counters.note_wait(time.perf_counter() - started)
        self._cpu_s += time.thread_time() - cpu_before
        if self._counters.batches % _ACCOUNT_EVERY == 0:
            self._account()
        return self._device.pin(result) if self._device else result

    def _failed(self, error: BaseException) -> FailedBatch:
        if self._plan.survives_errors and isinstance(error, Exception):
            return FailedBatch(error, self._counters.latest)
        raise error

    def _replay(self) -> None:
        count, self._to_replay = self._to_replay, 0
        self._delivered.start_replay()
        with self._source_draws:
            for _ in branch.groups(itertools.islice(self._results, count), self._group_size, False):
                self._note_digest()
        self._delivered.check_replay(self._deferred)

    def _note_digest(self) -> None:
        (self._delivered.note_head if self._tail else self._delivered.note_shard)(self._results.value)

    def _next_of_stream(self) -> Any:
        with self._source_draws:
            result = next(self._results)
        self._note_digest()
        return result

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
        if self._supply is not None:
            while isinstance(group := self._supply.take(), m.Group) and not group.items:
                self._index += 1
            if not isinstance(group, (m.Group, Exception)):
                raise StopIteration
            if isinstance(group, Exception):
                self._counters.latest, self._index = self._index, self._index + 1
                return branch.Raised(group)
            items, count = group.items, len(group.items)
        elif self._runs_user_code:
            items = self._head_items(count)
        else:  # a worker would get copies
            items = list(map(pipes.copied, itertools.islice(self._results, count)))
            if len(items) < (count if tail.drop_last else 1):
                raise StopIteration
        self._counters.latest, self._index = self._index, self._index + 1
        with self._tail_draws:
            try:
                samples = list(runner.samples(items, tail.start_of(self._counters.latest, count), count))
                if len(samples) < (count if tail.drop_last else 1):
                    raise StopIteration
                if self._runs_user_code:
                    self._note_digest()
                return runner.join(samples, self._counters.latest)
            finally:
                runner.owned.restore()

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
                self._source.stop() if keep else self._source.release()
            if self._tail is not None and not keep:
                with self._tail_draws:
                    self._tail.release()
        except Exception as error:
            return error
        if not keep:
            heap.trim()
        return None

    def close(self) -> None:
        self.end(wait=True)

    def worker_links(self) -> list[Any]:
        return []

    def gauges(self) -> dict[str, Any]:
        return {}
