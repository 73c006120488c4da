"""One plan's life: its epochs and its end. Every method is safe in any order."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.inline import InlineRunner
from torchdata_ext._engine.consumer.parallel import STOPPED, ParallelRunner
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.errors import CannotPool, FailedBatch
from torchdata_ext._engine.processes.handle import Link
from torchdata_ext._engine.replay import DeliveredDigests
from torchdata_ext._engine.scheduling.feeds import SamplerFeed
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import EpochCounters, Stats
from torchdata_ext._plan.object_scan import NotUserData
from torchdata_ext._plan.plan import Plan
from torchdata_ext._rng.seeding import Epoch
from torchdata_ext._stages.hooks import HookPolicy
from torchdata_ext._system.sizes import format_size


class Engine(NotUserData):
    def __init__(self, plan: Plan, settings: Settings, deferred: DeferredWarnings | None = None) -> None:
        self.plan, self.settings, self._deferred = plan, settings, deferred or DeferredWarnings()
        self.history: list[EpochCounters] = []
        self.delivered = DeliveredDigests()  # in the latest epoch
        self._pid = os.getpid()
        self._runner: ParallelRunner | InlineRunner | None = None
        self._current: _Batches | None = None
        self._interrupted = False
        self._watch_hooks()

    def _roots(self) -> list[Any]:
        return self.plan.roots()

    def _watch_hooks(self) -> None:
        """Call this again for a new plan. The caller's own calls of ``set_epoch`` are seen from here on."""
        policy = False if self.plan.fetching else self.settings.hooks
        self._hook_policy = HookPolicy(self._roots(), policy)

    def with_hooks(self, epoch: Epoch) -> Epoch:
        """Decide which hooks the epoch calls."""
        orders = self._hook_policy.orders(epoch.number, self.settings.between_epochs != "keep")
        if epoch.number:
            self._warn_of_hooks()
        return epoch._replace(hooks=orders)

    def _warn_of_hooks(self) -> None:
        if (text := self._hook_policy.warning()) is not None:
            self._deferred.warn_once("hooks", text)

    @property
    def _detached(self) -> bool:
        """Whether this is a forked child's copy, or the interpreter is past its exit handlers."""
        return self._pid != os.getpid() or sys.is_finalizing()

    # ---- for a subclass that has more than a plan

    def _stop_pooling(self) -> bool:
        """Move to replicas if that is possible, and say whether it was."""
        return False

    def _release_caller(self) -> None:
        """Release what runs after the plan, in the calling process."""

    def _describe(self) -> str:
        return self.plan.describe()

    # ---- epochs

    def finish_last(self) -> None:
        self._check_process()
        self._interrupted = False
        self.end()

    def begin(
        self, epoch: Epoch, skip: int = 0, supply: SamplerFeed | None = None, digest: int | None = None
    ) -> None:
        """Start an epoch, without its first ``skip`` batches, whose ``digest`` a replay is checked against.

        A plan with no head needs a ``supply``.
        """
        self.finish_last()
        self.history.append(EpochCounters(epoch.number, self.plan.workers))
        self._current = _Batches(self, epoch, skip, supply, self.history[-1])
        self.delivered = DeliveredDigests(skip, digest)
        try:
            self._start(self._current)
        except BaseException as error:
            self._abort(error)
            raise

    def _check_process(self) -> None:
        if self._pid != os.getpid() and self._runner is not None and self.plan.workers:
            raise RuntimeError("This loader was started in another process. Make a new one in this process.")
        self._pid = os.getpid()

    def _start(self, batches: _Batches) -> None:
        if self._runner is None:
            for warning in self.plan.warnings:
                self._deferred.warn_once(warning, warning)
            device = self._device()
            if self.plan.workers:
                self._runner = ParallelRunner(self.plan, self.settings, self._deferred, device)
            else:
                self._runner = InlineRunner(self.plan, self.settings, self._deferred, device)
        self._runner.begin(batches.epoch, batches.skip, batches.supply, batches.counters, self.delivered)
        self._deferred.flush()

    def _device(self) -> Accelerator | None:
        device = Accelerator.current() if self.settings.pin_memory else None
        if self.settings.pin_memory and device is None and self.plan.fetching is None:  # torch says it there
            self._deferred.warn_once(
                "pin", "pin_memory=True, but no accelerator was found, so nothing is pinned."
            )
        return device

    def batches(self) -> Iterator[Any]:
        if self._current is None:
            raise RuntimeError(
                "No epoch has been started. Iterate the loader, or call initialize_iteration()."
            )
        return self._current

    def _next(self, batches: _Batches) -> Any:
        runner = self._runner
        if batches is not self._current or runner is None or batches.counters.ended is not None:
            raise RuntimeError(STOPPED)
        self._check_process()
        try:
            try:
                return runner.next()
            except CannotPool:
                untouched = not batches.skip and not any(counters.batches for counters in self.history)
                if not (self.settings.mode == "auto" and untouched and self._stop_pooling()):
                    raise
            self._start(batches)
            return self._next(batches)
        except StopIteration:
            raise
        except BaseException as error:
            if batches is self._current:
                self._abort(error)
            raise

    def _abort(self, error: BaseException) -> None:
        """A batch may have been lost, so the epoch cannot go on. An interrupt waits for nothing."""
        self._interrupted = self._interrupted or not isinstance(error, Exception)
        assert self._current is not None
        self._current.counters.note_end()
        if self._runner is not None and self.plan.workers:
            self._runner.end(wait=False)

    def end(self) -> None:
        """End the epoch, if there is one, and release what it held."""
        batches = self._current
        if batches is None or self._detached:
            return
        counters = batches.counters
        counters.note_end()
        error = self._runner.end(wait=not self._interrupted) if self._runner else None
        if not batches.released:
            batches.released = True
            self._release_caller()
            if not counters.only_peeked:  # the caller may yet set the epoch
                self._warn_of_hooks()
        if error is not None and not counters.complete:
            self._deferred.warn(f"Releasing an epoch failed: {error}")
        self._deferred.flush()
        if error is not None and counters.complete:
            raise error

    def close(self) -> None:
        """Stop every process and thread. A later epoch starts new ones."""
        if self._detached:
            return
        try:
            self.end()
        finally:
            self._close_runner()

    def _close_runner(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    # ---- reports

    @property
    def running(self) -> bool:
        return self._runner is not None

    def worker_links(self) -> list[Link]:
        return self._runner.worker_links() if self._runner else []

    def stats(self) -> Stats:
        gauges = self._runner.gauges() if self._runner else {}
        gauges["memory_budget"] = self.history[-1].budget_bytes if self.history else 0
        return Stats(self.plan.mode, epochs=tuple(counters.freeze() for counters in self.history), **gauges)

    def explain(self) -> str:
        text, settings = self._describe(), self.settings
        if not self.plan.workers:
            return text
        stats, window = self.stats(), settings.fixed_window()
        batches = f"{window} batches" if window else "the fewest batches that keep the consumer fed"
        return (
            f"{text}\nIn flight: at most {format_size(stats.memory_budget or settings.budget_bytes())} "
            f"and {batches}.\nBetween epochs: {settings.between_epochs}."
        )


class _Batches:
    """One epoch's iterator."""

    def __init__(
        self, engine: Engine, epoch: Epoch, skip: int, supply: SamplerFeed | None, counters: EpochCounters
    ) -> None:
        self._next: Callable[[_Batches], Any] = engine._next
        self.epoch, self.skip, self.supply, self.counters = epoch, skip, supply, counters
        self.released = False

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> Any:
        if self.counters.complete:
            raise StopIteration
        try:
            batch = self._next(self)
        except StopIteration:
            self.counters.complete = True
            raise
        self.counters.batches += type(batch) is not FailedBatch
        return batch
