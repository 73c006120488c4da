"""The interface between an engine and its two ways of running a plan."""

import abc
from typing import Any

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.coordinator.shared_epoch import EpochStart
from torchdata_ext._engine.deferred_warnings import DeferredWarnings
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Stats
from torchdata_ext._plan.plan import Plan

NOT_STARTED = "No epoch has been started. Iterate the loader, or call initialize_iteration()."
STOPPED = (
    "This epoch was ended early, by an error, an interrupt, finalize_iteration() or shutdown(). "
    "Call iter(loader) for a new one."
)


class Runner(abc.ABC):
    """Runs a plan's epochs, with workers or without. An ``Engine`` owns it until ``close``."""

    def __init__(
        self, plan: Plan, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> None:
        self._plan, self._settings, self._deferred, self._device = plan, settings, deferred, device

    @abc.abstractmethod
    def begin(self, start: EpochStart) -> None: ...

    @abc.abstractmethod
    def next(self) -> Any:
        """The next batch, or a ``FailedBatch`` if the plan survives errors. It ends with StopIteration."""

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

    def begin_early(self, start: EpochStart) -> None:
        """Start the next epoch already. ``begin`` takes it over if it gets the same counters."""
        raise NotImplementedError

    def prepare_to_close(self) -> None:  # noqa: B027
        """Say that ``end`` and ``close`` come next."""

    def close(self) -> None:
        self._stop()
        if self._device is not None:
            self._device.release()

    def _stop(self) -> None:
        self.end(wait=True)

    def workers(self) -> list[WorkerHandle]:
        return []

    def stats(self) -> Stats:
        """What is in flight now."""
        return Stats()
