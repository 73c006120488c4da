"""A plan with no workers. It gives the same batches, and leaves the caller's generators as they were."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import Accelerator
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Tally
from torchdata_ext._plan import branch, pipes
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.seeding import Draws, Epoch
from torchdata_ext._plan.tail import StageError, TailRunner
from torchdata_ext._system import heap


class Inline:
    def __init__(self, plan: Plan, settings: Settings, device: Accelerator | None) -> None:
        source = plan.head or plan.replica
        assert source is not None
        self._plan, self._settings, self._device = plan, settings, device
        with Draws(0):
            self._source = branch.BranchRunner(source)
        self._tail = TailRunner(plan.tail) if plan.tail else None
        self._source_draws = Draws(0, self._source.generators)
        self._tail_draws = Draws(0, self._tail.owned.generators if self._tail else ())
        self._results: Iterator[Any] | None = None
        self._index = 0
        self._tally = Tally(0)

    def begin(self, epoch: Epoch, skip: int, tally: Tally) -> None:
        with self._source_draws:
            results = self._source.begin(epoch)
        if self._tail is not None:
            with self._tail_draws:
                self._tail.begin(epoch)
            results = branch.groups(results, self._tail.tail.batch_size, self._tail.tail.drop_last)
        self._results, self._index, self._tally = itertools.islice(results, skip, None), skip, tally

    def next(self) -> Any:
        assert self._results is not None
        started = time.perf_counter()
        with self._source_draws:
            result = next(self._results)
        if self._tail is not None:
            result = self._finish(self._tail, result)
        self._tally.wait_seconds += time.perf_counter() - started
        return self._device.pin(result) if self._device else result

    def _finish(self, runner: TailRunner, items: list[Any]) -> Any:
        index, self._index = self._index, self._index + 1
        if self._plan.head_is_cheap:  # a worker would get copies
            items = list(map(pipes.copied, items))
        try:
            with self._tail_draws:
                return runner.join(list(runner.samples(items, index * runner.tail.batch_size)), index)
        except StageError as failure:
            error, where = failure.__cause__, str(failure)
        assert error is not None
        if isinstance(error, StopIteration):
            raise RuntimeError(f"StopIteration was raised {where}") from error
        if hasattr(error, "add_note"):
            error.add_note(f"Raised {where}")
        raise error

    def end(self, wait: bool) -> Exception | None:
        results, self._results = self._results, None
        if results is None:
            return None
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
