"""What both kinds of plan have in common. A plan says what runs where and why."""

import abc
import dataclasses
import functools
import textwrap
from collections.abc import Sequence

from torchdata_ext._compat.torch_compat import Accelerator
from torchdata_ext._engine.consumer.runner import Runner
from torchdata_ext._engine.order import Order
from torchdata_ext._engine.plan_interface import GuessCheck, Job, PlanInterface
from torchdata_ext._engine.settings import Settings
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._pipes import graph, sharding, user_streams
from torchdata_ext._pipes.outline import outline
from torchdata_ext._plan import guess
from torchdata_ext._plan.head_orders import CheapOrder, boxed_entries
from torchdata_ext._plan.inline import InlineRunner
from torchdata_ext._plan.inline_tail import ConcurrentTailRunner, InlineTailRunner
from torchdata_ext._plan.lanes.handlers import StreamHandler
from torchdata_ext._report.deferred_warnings import DeferredWarnings
from torchdata_ext._samples.stages import collates
from torchdata_ext._samples.tail import Concurrency, Tail
from torchdata_ext._state.epoch import Rank
from torchdata_ext._streams.branch import Branch

TORCH_PREFETCH = 2  # batches for each worker, if no ``prefetch_factor`` is given
_HERE = "the calling process"


@dataclasses.dataclass(kw_only=True)
class Plan(PlanInterface):
    """The stages of a loader, divided among its processes."""

    reason: str
    job: Tail | Branch  # what each worker runs
    head: Branch | None = None  # the part of a graph that runs once, and feeds the workers
    sampler: str | None = None  # the name of a DataLoader's, which feeds them in a head's place
    rank: Rank = dataclasses.field(default_factory=Rank)  # whose share it gives
    mode_because: str | None = None  # a sentence on what has selected the loader's mode, if it was not passed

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
        return [self.head, self.job] if self.head else [self.job]

    @property
    def branches(self) -> list[Branch]:
        return [part for part in self.parts if isinstance(part, Branch)]

    @property
    def stream(self) -> Branch | None:
        """The user's code that is iterated from its start: the replica, or else a head that is not cheap."""
        return self.replica or (self.head if self.head and not self.head.is_cheap else None)

    @property
    def may_go_on(self) -> bool:
        """Whether that stream has a state, and may begin an epoch where the last was left."""
        return self.stream is not None and user_streams.summary(self.stream.root).may_go_on

    @property
    def stream_concurrency(self) -> Concurrency | None:
        return self.stream.concurrency if self.stream else None

    def read_ahead_as_torch(self, batches_each: int) -> None:
        """Read no further than so many batches for each worker, and just so far after a ``break``."""
        self.loads_on_by, self.most_ahead = batches_each, batches_each * self.workers
        if self.stream is not None:
            self.stream.looks_ahead = False

    # ---- for the engine

    @property
    def is_fed(self) -> bool:
        return self.tail is not None

    @property
    def overlaps_samples(self) -> bool:
        return self.tail is not None and self.tail.concurrency is not None

    def head_job(self) -> Job | None:
        if self.head is None or self.head.is_cheap:
            return None
        size, drop_last = (self.tail.batch_size, self.tail.drop_last) if self.tail else (1, False)
        group = functools.partial(
            boxed_entries,
            size=size,
            drop_last=drop_last,
            stage=graph.name(self.head.root),
            attaches=self.is_fed,
        )
        handler = functools.partial(StreamHandler, group=group)
        return Job(self.head, handler, user_streams.summary(self.head.root), is_head=True)

    def local_order(self) -> Order | None:
        if self.head is None or self.tail is None or not self.head.is_cheap:
            return None
        return CheapOrder(self.head, self.tail, for_workers=bool(self.workers or self.remote_calls))

    def inline_runner(
        self, settings: Settings, deferred: DeferredWarnings, device: Accelerator | None
    ) -> Runner:
        if self.tail is None:
            return InlineRunner(self, self.stream, settings, deferred, device)
        kind = ConcurrentTailRunner if self.tail.concurrency else InlineTailRunner
        return kind(self, self.stream, self.tail, settings, deferred, device)

    def check_for_guess(self) -> GuessCheck:
        scan = UserObjectScan(root for part in self.parts for root in part.roots())
        return guess.check(scan, self.branches, self.tail)

    # ---- for the user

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
        if self.head is None or self.tail is None:
            raise TypeError("Only the sampler knows how many batches this plan has")
        head = self.head.root
        count = len(head)
        if offset:
            everything = len(head.source_datapipe) if self.rank.total > 1 else count
            count = len(range(offset + self.rank.number, everything, self.rank.total))
        whole, rest = divmod(count, self.tail.batch_size)
        return whole + bool(rest and not self.tail.drop_last)

    def describe(self, afterwards: Sequence[str] = ()) -> str:
        places: list[tuple[str, Sequence[str]]] = []
        if self.sampler is not None:
            places.append((f"Once, in {_HERE}", [self.sampler]))
        elif self.head is not None:
            where = "a process of its own" if self.workers and not self.head.is_cheap else _HERE
            places.append((f"Once, in {where}", outline(self.head.root)))
        where, stages, remark = self._describe_workers()
        places += [
            (f"In {where if self.workers or self.remote_calls else _HERE}", stages),
            (f"Then in {_HERE}", afterwards),
        ]
        lines = [f"Plan: {self.mode}, because {self.reason}.", *filter(None, [self.mode_because])]
        for place, names in places:
            lines += [f"{place}:", *(f"    {name}" for name in names)] if names else []
        if self.workers and remark:
            lines.append(remark)
        lines += self.overlap
        if survived := self.survived_stages:
            lines.append(f"on_error covers {', '.join(survived)}.")
        lines += [f"Warning: {warning}" for warning in self.warnings]
        fill = functools.partial(textwrap.fill, width=100, subsequent_indent="  ")
        return "\n".join(line if line.startswith("    ") else fill(line) for line in lines)
