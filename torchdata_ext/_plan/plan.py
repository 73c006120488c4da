"""The three kinds of plan. Each says what runs where, and why."""

import abc
import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from torchdata_ext._plan import graph, pipes, sharding
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.parts import (
    Branch,
    CheapHead,
    Concurrency,
    HeadProcess,
    Rank,
    SamplerHead,
    TorchFetcher,
)
from torchdata_ext._plan.tail import Tail, collates

Job = Tail | Branch | HeadProcess | TorchFetcher  # what one process is given to run
_HERE = "the calling process"
_IN_ROWS = "Samples of one shape are written straight into the rows of shared batches."
_WHOLE = (
    "One worker loads and collates each batch, because {}. "
    "mode='pooled' lets workers share a batch all the same."
)


@dataclasses.dataclass(kw_only=True)
class Plan(abc.ABC):
    """What the three kinds have in common. An ``Engine`` owns one."""

    reason: str
    workers: int
    head: SamplerHead | CheapHead | HeadProcess | None = None  # what runs once, and feeds the workers
    warnings: list[str] = dataclasses.field(default_factory=list)
    caches: bool = False  # the graph holds memory on purpose
    rank: Rank = dataclasses.field(default_factory=Rank)  # whose share it gives
    in_order: bool = True
    survives_errors: bool = False  # a batch's exception does not end the epoch
    num_shards: int | None = None
    is_resized: bool = False  # the count changes as it runs, and ``workers`` is the most
    overlap: list[str] = dataclasses.field(default_factory=list)  # which stages run for several samples

    # Each kind sets these from its own fields.
    mode: str = dataclasses.field(init=False)
    job: Job = dataclasses.field(init=False)  # what each worker runs
    interchangeable = False  # any worker can do any other's work

    @abc.abstractmethod
    def _describe_workers(self) -> tuple[str, Sequence[str], str | None]:
        """Where the job runs, its stages, and a remark."""

    @property
    def batches_for_all_workers(self) -> int:
        """How many batches must be in flight for every worker to have work."""
        return self.workers

    @property
    def shards(self) -> range:
        """The copies of a stream that this rank runs. Worker n has every nth, and by default only its own."""
        return range(max(1, self.workers))

    @property
    def concurrency(self) -> Concurrency | None:
        """That of a pooled plan's tail."""
        return self.job.concurrency if isinstance(self.job, Tail) else None

    @property
    def stream_concurrency(self) -> Concurrency | None:
        """That of the maps in a replica or a head."""
        branch = self.job if isinstance(self.job, Branch) else self.head_branch
        return branch.concurrency if branch else None

    @property
    def head_branch(self) -> Branch | None:
        return self.head.branch if isinstance(self.head, (CheapHead, HeadProcess)) else None

    def roots(self) -> list[Any]:
        """The user's objects that the plan runs, from which a ``UserObjectScan`` finds the rest."""
        return [*(self.head_branch.roots() if self.head_branch else ()), *self.job.roots()]

    @property
    def survived_stages(self) -> list[str]:
        """The names of the stages whose failures ``on_error`` covers."""
        branches = (
            one for one in (self.head_branch, self.job) if isinstance(one, Branch) and one.skips_failures
        )
        names = [graph.name(pipe) for one in branches for pipe in reversed(sharding.droppable(one.root))]
        if isinstance(self.job, Tail) and self.job.on_error != "raise":
            names += [stage.name for stage in self.job.item_stages if not collates(stage.name)]
        return names

    def length(self, offset: int = 0) -> int:
        """How many batches an epoch has, without its first ``offset`` items."""
        raise TypeError("Only the sampler knows how many batches this plan has")

    def describe(self, afterwards: Sequence[str] = ()) -> str:
        places: list[tuple[str, Sequence[str]]] = []
        if isinstance(self.head, SamplerHead):
            places.append((f"Once, in {_HERE}", [self.head.name]))
        elif self.head is not None:
            where = "a process of its own" if isinstance(self.head, HeadProcess) and self.workers else _HERE
            places.append((f"Once, in {where}", pipes.flow(self.head.branch.root)))
        where, stages, remark = self._describe_workers()
        places += [(f"In {where if self.workers else _HERE}", stages), (f"Then in {_HERE}", afterwards)]
        lines = [f"Plan: {self.mode}, because {self.reason}."]
        for place, names in places:
            lines += [f"{place}:", *(f"    {name}" for name in names)] if names else []
        if self.workers and remark:
            lines.append(remark)
        lines += self.overlap
        if survived := self.survived_stages:
            lines.append(f"on_error covers {', '.join(survived)}.")
        lines += [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


@dataclasses.dataclass(kw_only=True)
class PooledPlan(Plan):
    """A plan whose head gives items in order, and whose workers share the loading of each batch."""

    head: SamplerHead | CheapHead | HeadProcess
    tail: Tail

    def __post_init__(self) -> None:
        self.job, self.interchangeable = self.tail, not self.tail.in_turn
        self.mode = "replicas" if self.tail.in_turn and not self.tail.whole_because else "pooled"

    @property
    def batches_for_all_workers(self) -> int:
        if self.concurrency is not None:
            each = self.tail.queued_samples / self.tail.batch_size
            return math.ceil(max(1, self.workers) * (math.ceil(each) if self.tail.whole_because else each))
        tasks = 1 if self.tail.whole_because else math.ceil(self.tail.batch_size / self.tail.grain)
        return math.ceil(self.workers / tasks)

    def length(self, offset: int = 0) -> int:
        if isinstance(self.head, SamplerHead):
            return super().length()
        head = self.head.branch.root
        count = len(head)
        if offset:
            everything = len(head.source_datapipe) if self.rank.total > 1 else count
            count = len(range(offset + self.rank.number, everything, self.rank.total))
        whole, rest = divmod(count, self.tail.batch_size)
        return whole + bool(rest and not self.tail.drop_last)

    def _describe_workers(self) -> tuple[str, Sequence[str], str | None]:
        tail, remark = self.tail, _IN_ROWS if self.tail.stacks else None
        where = "{} workers, in turn" if tail.in_turn else "whichever of {} workers is free"
        where = "whichever worker is free" if self.is_resized else where
        remark = _WHOLE.format(tail.whole_because) if tail.whole_because else remark
        return where.format(self.workers), tail.flow(), remark


@dataclasses.dataclass(kw_only=True)
class ReplicaPlan(Plan):
    """A plan whose workers each run a shard of the graph. It has a head only if the graph dispatches."""

    head: HeadProcess | None = None
    replica: Branch

    def __post_init__(self) -> None:
        self.mode, self.job = "replicas", self.replica
        self.num_shards = self.replica.copies if self.replica.is_shard else None

    @property
    def shards(self) -> range:
        return self.replica.shards or super().shards

    @property
    def batches_for_all_workers(self) -> int:
        return 1  # each worker makes its next batch unasked

    def length(self, offset: int = 0) -> int:
        return sum(len(self._shard(index)) for index in self.shards)

    def _shard(self, index: int) -> Pipe:
        root, count = graph.clone(self.replica.root), self.replica.copies or 1
        for pipe in graph.pipes(root):
            if isinstance(pipe, pipes.Junction) and self.head is not None:
                pipe.port = pipes.Port(pipe.port.label)
                pipe.port.length = range(index, len(self.head.branch.root), count).__len__
        sharding.by_worker(root, count, index, self.replica.rank)
        return root

    def _describe_workers(self) -> tuple[str, Sequence[str], str]:
        remark = "Each worker also holds the batch that it is building, outside the budget. "
        if self.num_shards is not None:
            remark += "The order of batches depends on the number of shards, and not on that of workers."
            workers = "the workers" if self.is_resized else f"{self.workers} workers"
            where = f"{workers}, on {len(self.shards)} of {self.num_shards} shards"
            return where, pipes.flow(self.replica.root), remark
        remark += "The order of batches depends on the number of workers."
        return f"each of {self.workers} workers, on its own shard", pipes.flow(self.replica.root), remark


@dataclasses.dataclass(kw_only=True)
class TorchPlan(Plan):
    """The plan of ``mode="torch"``, whose workers run torch's own fetcher on the sampler's entries."""

    fetcher: TorchFetcher

    def __post_init__(self) -> None:
        self.mode, self.job = "torch", self.fetcher

    def _describe_workers(self) -> tuple[str, Sequence[str], None]:
        return f"{self.workers} workers, in turn", self.fetcher.flow(), None
