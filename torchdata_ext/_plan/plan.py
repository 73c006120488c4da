"""The two kinds of plan, lanes and a pool. Each says what runs where, and why."""

import abc
import dataclasses
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from torchdata_ext._plan import graph, pipes, sharding
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.parts import Branch, CheapHead, Concurrency, HeadProcess, Policy, Rank, SamplerHead
from torchdata_ext._plan.tail import Tail, collates

Job = Tail | Branch | HeadProcess  # what one process is given to run
_HERE = "the calling process"
_IN_ROWS = "Samples of one shape are written straight into the rows of shared batches."
_IN_TURN = (
    "One worker loads and collates each batch. If a sample depends only on its index and its random draws, "
    "mode='pooled' lets workers share a batch."
)
_WHOLE = (
    "One worker loads and collates each batch, because {}. "
    "mode='pooled' lets workers share a batch all the same."
)


@dataclasses.dataclass(kw_only=True)
class Plan(abc.ABC):
    """What both kinds have in common. An ``Engine`` owns one."""

    reason: str
    workers: int
    job: Tail | Branch  # what each worker runs
    mode: str  # as ``stats()`` and ``explain()`` name it
    head: SamplerHead | CheapHead | HeadProcess | None = None  # what runs once, and feeds the workers
    warnings: list[str] = dataclasses.field(default_factory=list)
    caches: bool = False  # the graph holds memory on purpose
    rank: Rank = dataclasses.field(default_factory=Rank)  # whose share it gives
    in_order: bool = True
    survives_errors: bool = False  # a batch's exception does not end the epoch
    num_shards: int | None = None
    is_resized: bool = False  # the count changes as it runs, and ``workers`` is the most
    overlap: list[str] = dataclasses.field(default_factory=list)  # which stages run for several samples

    mode_because: str | None = None  # a sentence on what has selected the loader's mode, if it was not passed
    renews_workers: bool = False  # a lane that keeps growing is replaced between epochs, unasked
    most_ahead: int | None = None  # batches, as the loader that this one replaces would read ahead
    loads_on_by: int = 0  # as under torch, each worker that stays loads so many batches after a ``break``
    interchangeable = False  # any worker can do any other's work

    @abc.abstractmethod
    def _describe_workers(self) -> tuple[str, Sequence[str], str | None]:
        """Where the job runs, its stages, and a remark."""

    @property
    def tail(self) -> Tail | None:
        """The workers' job, if the head gives them their items."""
        return self.job if isinstance(self.job, Tail) else None

    @property
    def replica(self) -> Branch | None:
        """The workers' job, if each reads a stream of its own."""
        return self.job if isinstance(self.job, Branch) else None

    @property
    def parts(self) -> list[Tail | Branch]:
        return [self.head_branch, self.job] if self.head_branch else [self.job]

    @property
    def branches(self) -> list[Branch]:
        return [part for part in self.parts if isinstance(part, Branch)]

    @property
    def policy(self) -> Policy:
        return self.job.policy

    @property
    @abc.abstractmethod
    def batches_for_all_workers(self) -> int:
        """How many batches must be in flight for every worker to have work."""

    @property
    def shards(self) -> range:
        """The copies of a stream that this rank runs. Worker n has every nth, and by default only its own."""
        return range(max(1, self.workers))

    @property
    def concurrency(self) -> Concurrency | None:
        """That of the tail."""
        return self.tail.concurrency if self.tail else None

    @property
    def stream_concurrency(self) -> Concurrency | None:
        """That of the maps in a replica or a head."""
        branch = self.replica or self.head_branch
        return branch.concurrency if branch else None

    @property
    def head_branch(self) -> Branch | None:
        return self.head.branch if isinstance(self.head, (CheapHead, HeadProcess)) else None

    def roots(self) -> list[Any]:
        """The user's objects that the plan runs, from which a ``UserObjectScan`` finds the rest."""
        return [root for part in self.parts for root in part.roots()]

    @property
    def survived_stages(self) -> list[str]:
        """The names of the stages whose failures ``on_error`` covers."""
        branches = (one for one in self.branches if one.skips_failures)
        names = [graph.name(pipe) for one in branches for pipe in reversed(sharding.droppable(one.root))]
        if isinstance(self.job, Tail) and self.job.on_error != "raise":
            names += [stage.name for stage in self.job.item_stages if not collates(stage.name)]
        return names

    def length(self, offset: int = 0) -> int:
        """How many batches an epoch has, without its first ``offset`` items."""
        if self.head_branch is None or self.tail is None:
            raise TypeError("Only the sampler knows how many batches this plan has")
        head = self.head_branch.root
        count = len(head)
        if offset:
            everything = len(head.source_datapipe) if self.rank.total > 1 else count
            count = len(range(offset + self.rank.number, everything, self.rank.total))
        whole, rest = divmod(count, self.tail.batch_size)
        return whole + bool(rest and not self.tail.drop_last)

    def describe(self, afterwards: Sequence[str] = ()) -> str:
        places: list[tuple[str, Sequence[str]]] = []
        if isinstance(self.head, SamplerHead):
            places.append((f"Once, in {_HERE}", [self.head.name]))
        elif self.head is not None:
            where = "a process of its own" if isinstance(self.head, HeadProcess) and self.workers else _HERE
            places.append((f"Once, in {where}", pipes.flow(self.head.branch.root)))
        where, stages, remark = self._describe_workers()
        places += [(f"In {where if self.workers else _HERE}", stages), (f"Then in {_HERE}", afterwards)]
        lines = [f"Plan: {self.mode}, because {self.reason}.", *filter(None, [self.mode_because])]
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

    job: Tail
    mode: str = "pooled"
    interchangeable = True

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


@dataclasses.dataclass(kw_only=True)
class LanePlan(Plan):
    """A plan whose workers make whole batches in turn: of a head's items, or of streams of their own.

    Streams have a head only if the graph dispatches.
    """

    def __post_init__(self) -> None:
        self.num_shards = self.replica.copies if self.replica and self.replica.is_shard else None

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
            if isinstance(pipe, pipes.Junction) and self.head_branch is not None:
                pipe.port = pipes.Port(pipe.port.label)
                pipe.port.length = range(index, len(self.head_branch.root), count).__len__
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
            return where, pipes.flow(self.job.root), remark
        remark += "The order of batches depends on the number of workers."
        return f"each of {self.workers} workers, on its own shard", pipes.flow(self.job.root), remark
