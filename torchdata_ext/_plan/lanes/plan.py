"""The plan of lanes."""

import dataclasses
import math
from collections.abc import Sequence

from torchdata_ext._engine.order import Order
from torchdata_ext._engine.plan_interface import Job
from torchdata_ext._engine.scheduling.interfaces import SchedulerContext
from torchdata_ext._engine.scheduling.worker_log import WorkerLog
from torchdata_ext._engine.settings import Settings
from torchdata_ext._pipes import graph, pipes, sharding, user_streams
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.outline import outline
from torchdata_ext._pipes.user_streams import UserStreams
from torchdata_ext._plan.lanes.handlers import FedLaneHandler, StreamHandler
from torchdata_ext._plan.lanes.pacer import Pace
from torchdata_ext._plan.lanes.scheduler import LaneScheduler
from torchdata_ext._plan.plan import Plan
from torchdata_ext._samples.tail import Tail
from torchdata_ext._streams.branch import Branch

_IN_TURN = (
    "One worker loads and collates each batch. If a sample depends only on its index and its random draws, "
    "mode='pooled' lets workers share a batch."
)


@dataclasses.dataclass(kw_only=True)
class LanePlan(Plan):
    """A plan whose workers make whole batches in turn: of a head's items, or of streams of their own.

    Streams have a head only if the graph dispatches.
    """

    def __post_init__(self) -> None:
        self.num_shards = self.replica.copies if self.replica and self.replica.is_shard else None

    def worker_job(self) -> Job:
        if isinstance(self.job, Tail):
            return Job(self.job, FedLaneHandler, UserStreams())
        return Job(self.job, StreamHandler, user_streams.summary(self.job.root))

    def measurements(self, earlier: object, settings: Settings) -> Pace:
        is_asked_for = settings.fixed_prefetch() is not None and not settings.prefetch_each
        pace = earlier if isinstance(earlier, Pace) else Pace()
        return dataclasses.replace(pace, keeps_queue_full=is_asked_for)

    def scheduler(
        self, context: SchedulerContext, order: Order | None, logs: Sequence[WorkerLog], measurements: Pace
    ) -> LaneScheduler:
        looks_ahead = bool(self.replica and self.replica.looks_ahead)
        return LaneScheduler(context, logs, order, self.tail, looks_ahead, measurements)

    @property
    def shards(self) -> range:
        return (self.replica and self.replica.shards) or super().shards

    @property
    def batches_for_all_workers(self) -> int:
        if isinstance(self.job, Branch):
            return 1 if self.job.looks_ahead else self.workers
        return max(1, self.workers) * max(1, math.ceil(self.job.queued_samples / self.job.batch_size))

    def length(self, offset: int = 0) -> int:
        if self.replica is None:
            return super().length(offset)
        return sum(len(self._shard(self.replica, index)) for index in self.shards)

    def _shard(self, replica: Branch, index: int) -> Pipe:
        root, count = graph.clone(replica.root), replica.copies or 1
        for pipe in graph.pipes(root):
            if isinstance(pipe, pipes.Junction) and self.head is not None:
                pipe.port = pipes.Port(pipe.port.label)
                pipe.port.length = range(index, len(self.head.root), count).__len__
        sharding.by_worker(root, count, index, replica.rank)
        return root

    def _describe_workers(self) -> tuple[str, Sequence[str], str | None]:
        if isinstance(self.job, Tail):
            return f"{self.workers} workers, in turn", self.job.flow(), _IN_TURN
        remark = "Each worker also holds the batch that it is building, outside the budget. "
        if self.num_shards is not None:
            remark += "The order of batches depends on the number of shards, and not on that of workers."
            workers = "the workers" if self.is_resized else f"{self.workers} workers"
            where = f"{workers}, on {len(self.shards)} of {self.num_shards} shards"
            return where, outline(self.job.root), remark
        remark += "The order of batches depends on the number of workers."
        return f"each of {self.workers} workers, on its own shard", outline(self.job.root), remark
