"""The plan of a pool that runs on an executor."""

import dataclasses
from collections.abc import Sequence

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.runner import Runner
from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan.pool.plan import PooledPlan
from torchdata_ext._plan.remote.runner import RemoteRunner
from torchdata_ext._report.deferred_warnings import DeferredWarnings


@dataclasses.dataclass(kw_only=True)
class RemotePlan(PooledPlan):
    """It has no workers of its own, so its head runs in the calling process."""

    workers: int = 0

    def inline_runner(
        self, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> Runner:
        return RemoteRunner(self, self.stream, self.job, settings, deferred, device)

    @property
    def overlaps_samples(self) -> bool:
        return True

    def _describe_workers(self) -> tuple[str, Sequence[str], str | None]:
        where = f"the executor's processes, with one call for each batch and {self.remote_calls} at once"
        return where, self.job.flow(), None
