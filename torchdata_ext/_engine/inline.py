"""A plan with no workers. It gives the same batches, and leaves the caller's generators as they were."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import Accelerator
from torchdata_ext._engine import messages as m
from torchdata_ext._engine.feeds import Supply
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Tally, Usage
from torchdata_ext._plan import branch, pipes
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.seeding import Draws, Epoch
from torchdata_ext._plan.tail import StageError, TailRunner
from torchdata_ext._system import heap
from torchdata_ext._system.usage import Counters

_ACCOUNT_EVERY = 16  # batches


class Inline:
    def __init__(self, plan: Plan, settings: Settings, device: Accelerator | None) -> None:
        source = plan.head or plan.replica or branch.Branch(pipes.Elements((), False))
        self._plan, self._settings, self._device = plan, settings, device
        with Draws(0):
            self._source = branch.BranchRunner(source)
        self._tail = TailRunner(plan.tail) if plan.tail else None
        self._source_draws = Draws(0, self._source.generators)
        self._tail_draws = Draws(0, self._tail.owned.generators if self._tail else ())
        self._source_is_quiet = plan.replica is None and (plan.head is None or plan.head_is_cheap)
        self._results: Iterator[Any] | None = None
        self._index, self._cpu_s = 0, 0.0
        self._tally = Tally(0)

    def begin(self, epoch: Epoch, skip: int, supply: Supply | None, tally: Tally) -> None:
        tail = self._plan.tail
        with self._source_draws:
            results = self._source.begin(epoch, skip * (tail.batch_size if tail else 1))
        if self._tail is not None and tail is not None:
            with self._tail_draws:
                self._tail.begin(epoch)
            results = (
                self._supplied(supply) if supply else branch.groups(results, tail.batch_size, tail.drop_last)
            )
        self._results, self._index, self._tally, self._cpu_s = results, skip, tally, 0.0

    def _supplied(self, supply: Supply) -> Iterator[list[Any]]:
        while not isinstance(group := supply.take(), m.Exhausted):
            if isinstance(group, Exception):
                raise group
            assert group is not None
            if group.items:
                yield group.items
            else:
                self._index += 1

    def next(self) -> Any:
        assert self._results is not None
        started, cpu_before = time.perf_counter(), time.thread_time()
        try:
            with contextlib.nullcontext() if self._source_is_quiet else self._source_draws:
                result = next(self._results)
            if self._tail is not None:
                result = self._finish(self._tail, result)
        except StageError as failure:
            error, where = failure.__cause__, str(failure)
        else:
            self._tally.note_wait(time.perf_counter() - started)
            self._cpu_s += time.thread_time() - cpu_before
            if self._tally.batches % _ACCOUNT_EVERY == 0:
                self._account()
            return self._device.pin(result) if self._device else result
        assert error is not None
        if isinstance(error, StopIteration):
            raise RuntimeError(f"StopIteration was raised {where}") from error
        if hasattr(error, "add_note"):
            error.add_note(f"Raised {where}")
        raise error

    def _account(self) -> None:
        self._source.look_at_buffers()
        parts, counters = self._tally.local_parts, Counters(self._cpu_s)
        parts["source"] = Usage(self._source.meter.read(), self._tally.wait_seconds, counters=counters)
        if self._tail is not None:
            parts["tail"] = Usage(self._tail.meter.read())

    def _finish(self, runner: TailRunner, items: list[Any]) -> Any:
        index, self._index = self._index, self._index + 1
        self._tally.latest = index
        if self._plan.head_is_cheap:  # a worker would get copies
            items = list(map(pipes.copied, items))
        with self._tail_draws:
            return runner.join(list(runner.samples(items, index * runner.tail.stride)), index)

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

    def gauges(self) -> dict[str, Any]:
        return {}
