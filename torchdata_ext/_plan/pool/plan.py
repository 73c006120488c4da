"""The plan of a pool."""

import dataclasses
import math
from collections.abc import Sequence

from torchdata_ext._engine.order import Order
from torchdata_ext._engine.plan_interface import Job
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.worker_log import WorkerLog
from torchdata_ext._engine.settings import Settings
from torchdata_ext._pipes.user_streams import UserStreams
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.pool.bundles import BundlingScheduler
from torchdata_ext._plan.pool.pooled_handler import PooledHandler
from torchdata_ext._plan.pool.task_sizer import TaskSizer
from torchdata_ext._samples.tail import Tail

_IN_ROWS = "Samples of one shape are written straight into the rows of shared batches."
_WHOLE = (
    "One worker loads and collates each batch, because {}. "
    "mode='pooled' lets workers share a batch all the same."
)


@dataclasses.dataclass(kw_only=True)
class PooledPlan(Plan):
    """A plan whose head gives items in order, and whose workers share the loading of each batch."""

    job: Tail
    mode: str = "pooled"
    interchangeable: bool = True

    def worker_job(self) -> Job:
        return Job(self.job, PooledHandler, UserStreams())

    def measurements(self, earlier: object, settings: Settings) -> TaskSizer:
        sizer = TaskSizer(self.job, self.workers, settings.timeout is not None, not settings.limits_budget)
        sizer.learn_from(earlier if isinstance(earlier, TaskSizer) else sizer)
        return sizer

    def scheduler(
        self,
        context: SchedulerContext,
        order: Order | None,
        logs: Sequence[WorkerLog],
        measurements: TaskSizer,
    ) -> BundlingScheduler:
        assert order is not None
        return BundlingScheduler(context, order, measurements)

    @property
    def batches_for_all_workers(self) -> int:
        tail = self.job
        if tail.concurrency is not None:
            each = tail.queued_samples / tail.batch_size
            return math.ceil(max(1, self.workers) * (math.ceil(each) if tail.whole_because else each))
        tasks = 1 if tail.whole_because else math.ceil(tail.batch_size / tail.grain)
        return math.ceil(self.workers / tasks)

    def _describe_workers(self) -> tuple[str, Sequence[str], str | None]:
        tail, remark = self.job, _IN_ROWS if self.job.stacks else None
        where = (
            "whichever worker is free" if self.is_resized else f"whichever of {self.workers} workers is free"
        )
        return where, tail.flow(), _WHOLE.format(tail.whole_because) if tail.whole_because else remark
