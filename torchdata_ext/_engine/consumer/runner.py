"""The interface between an engine and its two ways of running a plan."""

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.errors import too_many_failures
from torchdata_ext._engine.plan_interface import EpochStart, PlanInterface
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.settings import Settings
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._report.stats import Stats
from torchdata_ext._state.batch_cursor import BatchCursor
from torchdata_ext._state.failures import Failures
from torchdata_ext._state.ledger import Receipt

NOT_STARTED = "No epoch has been started. Iterate the loader, or call initialize_iteration()."
STOPPED = (
    "This epoch was ended early, by an error, an interrupt, finalize_iteration() or shutdown(). "
    "Call iter(loader) for a new one."
)

_pinning: "weakref.WeakSet[Runner]" = weakref.WeakSet()  # those that are in an epoch


class Runner(abc.ABC):
    """Runs a plan's epochs, with workers or without. An ``Engine`` owns it until ``close``."""

    def __init__(
        self, plan: PlanInterface, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        self._plan, self._settings, self._deferred, self._device = plan, settings, deferred, device
        self._is_fed = plan.is_fed

    def start(self) -> None:  # noqa: B027
        """Start the processes and threads. ``close`` works however far this has come."""

    def begin(self, start: EpochStart) -> None:
        if self._device is not None:
            _pinning.add(self)
        self._start, self._has_warned, self._has_run_out = start, False, False
        # Only a head can start after a number of batches. Streams need their places for that.
        self._must_replay = start.ledger.start.lacks_places and not self._is_fed
        self._show(start.ledger.start.failures)

    def next(self) -> Any:
        """The next batch, or a ``FailedBatch`` or a ``LeftOut`` in its place. It ends with StopIteration."""
        if self._must_replay:
            self.replay()
        if self._has_run_out:
            raise StopIteration
        return self._next()

    @abc.abstractmethod
    def _next(self, opened: bool = True) -> Any:
        """``opened`` is False for a batch that is only replayed."""

    def replay(self, around: Callable[[Callable[[], Any], int], Any] = lambda make, _: make()) -> None:
        """Make and drop the batches of a resumed epoch, if need be. ``around`` gets each one's number."""
        if not self._must_replay:
            return
        self._must_replay, ledger = False, self._start.ledger

        def next_batch() -> None:
            around(functools.partial(self._next, opened=False), ledger.now.batches)

        cursor = BatchCursor(next_batch, ledger, self._settings.exact_resume, self._deferred.warn_once)
        cursor.seek(self._start.epoch)
        self._has_run_out = ledger.now.batches < ledger.start.batches
        self._deferred.flush()

    def _count(self, receipt: Receipt, is_handed: bool = True) -> None:
        """Enter the receipt of what is about to be handed over, unless too many samples have failed."""
        ledger, most = self._start.ledger, self._settings.max_errors
        if receipt.failures is not None:
            self._show(failures := ledger.now.failures.plus(receipt.failures))
            if most is not None and failures.total > most:
                raise too_many_failures(failures, most)
            if not self._has_warned:
                self._has_warned, (item, stage, error) = True, receipt.failures.first[0]
                self._deferred.warn(
                    f"In epoch {self._start.epoch.number}, {stage} failed on item {item} with {error}. "
                    f"Loading goes on, because of on_error={self._settings.on_error!r}. "
                    "See failed_samples and failures in stats().epochs[-1]."
                )
                self._deferred.flush()
        ledger.note(receipt, self._is_fed, is_handed)

    def _show(self, failures: Failures) -> None:
        self._start.counters.failed_samples, self._start.counters.failures = failures.total, failures.first

    @abc.abstractmethod
    def end(self, wait: bool) -> Exception | None:
        """Stop the epoch, and return what releasing it has raised."""

    @property
    def is_loaded(self) -> bool:
        """Whether the workers have made all of the running epoch's batches."""
        return False

    @property
    def guess_has_failed(self) -> bool:
        """Whether the epoch that was started early has met an error or a death, which may not come again."""
        return False

    def take_states(self) -> None:  # noqa: B027
        """Put the states of this very moment into the ledger, if they can be had."""

    def begin_early(self, start: EpochStart) -> None:
        """Start the next epoch already. ``begin`` takes it over if it gets the same counters."""
        raise NotImplementedError

    def prepare_to_close(self) -> None:  # noqa: B027
        """Say that ``end`` and ``close`` come next."""

    def close(self) -> None:
        self._stop()
        if self._device is not None and self._leave_pinned_memory():
            self._device.release()

    def _leave_pinned_memory(self) -> bool:
        """Say whether the allocator's unused blocks may go. All loaders of the process share them."""
        _pinning.discard(self)
        return not _pinning

    def _stop(self) -> None:
        self.end(wait=True)

    def workers(self) -> list[WorkerHandle]:
        return []

    def stats(self) -> Stats:
        """What is in flight now."""
        return Stats()
