"""The parts of a plan, each of which one process runs. ``tail`` has one more."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from torchdata_ext._plan.graph import Pipe
from torchdata_ext._rng.seeding import Seeding


class Rank(NamedTuple):
    """One of the training processes, whose share of the items a plan gives."""

    number: int = 0
    total: int = 1


class Concurrency(NamedTuple):
    """How many samples one process loads at once, and on what."""

    limit: int
    on_loop: bool  # a stage is an ``async def``
    asked: bool  # by the user, who thereby allows threads
    most_bytes: int = 0  # of the samples that one run of a stream's maps may have in flight

    @property
    def queued(self) -> int:
        """The calls to keep started, so that the next is at hand when one ends."""
        return 2 * self.limit


class Policy(NamedTuple):
    """What the arguments allow a loader to do to the user's code. Each part of a plan carries it."""

    seeding: Seeding = Seeding.ALL
    mends: bool = True  # the faults of torch and stock that ``mode="torch"`` keeps
    hooks: bool | None = None
    exact_resume: bool = True

    @property
    def seeds_rng_by_batch(self) -> bool:
        return self.seeding is Seeding.TORCH and not self.mends


@dataclasses.dataclass
class WorkerSetup:
    """What each worker of a DataLoader's plan does when it starts: ``get_worker_info()`` and ``init_fn``."""

    dataset: Any
    workers: int
    base_seed: int
    init_fn: Callable[[int], Any] | None
    in_caller: bool = False  # it is that of a shard in the calling process, which must stay as it is
    pipe_seed: int = 0  # under torch's seeding: that of a pipe's shuffles in the first epoch


@dataclasses.dataclass
class Branch:
    """A part of a graph that is iterated as it stands. A plan owns it, and a ``BranchRunner`` runs it."""

    root: Pipe
    copies: int | None = None  # how many workers run a shard of it; None if it runs once
    init_fn: Callable[..., Pipe] | None = None
    reset_fn: Callable[..., Pipe] | None = None
    keeps_pipes: bool = False  # a function that is called at each epoch may look for the user's pipes
    rank: Rank = dataclasses.field(default_factory=Rank)  # the share that ``distributed`` asks for
    setup: WorkerSetup | None = None
    survives_errors: bool = False  # an exception takes the place of one result, and later ones follow
    shards: range | None = None  # under ``num_shards``, those of the copies that this rank runs
    may_share_a_process: bool = False  # in a later epoch, so a shard that cannot be copied fails in the first
    skips_failures: bool = False  # ``on_error`` covers its maps
    max_errors: int | None = None
    replayed_because: str | None = None  # why a state of the user's would be of no use
    concurrency: Concurrency | None = None  # for its maps
    policy: Policy = dataclasses.field(default_factory=Policy)
    followed: list[tuple[int, Any]] = dataclasses.field(default_factory=list)  # for ``set_epoch_updates``
    looks_ahead: bool = True  # a worker makes its next result before it is asked for it
    is_borrowed: bool = False  # its pipes are the caller's own, and run in the calling process

    @property
    def is_shard(self) -> bool:
        return self.shards is not None

    def roots(self) -> list[Any]:
        return [self.root, self.init_fn, self.reset_fn]


class SamplerHead(NamedTuple):
    """A plan's head that is a DataLoader's sampler, which the consumer's thread reads."""

    name: str


class CheapHead(NamedTuple):
    """A plan's head that only orders what it holds, so the scheduler's thread can run it."""

    branch: Branch


class HeadProcess(NamedTuple):
    """A plan's head with the user's code in it. If there are workers, it gets a process of its own."""

    branch: Branch
    group_size: int = 1  # it sends its items in groups, one for each batch
    drop_last: bool = False

    def roots(self) -> list[Any]:
        return self.branch.roots()
