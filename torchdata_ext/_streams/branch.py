"""A part of a graph that is iterated from its start: a head, a replica, or what stays with the caller."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._rng.policy import SEEDS_ALL, Policy
from torchdata_ext._samples.tail import Concurrency
from torchdata_ext._samples.worker_setup import WorkerSetup
from torchdata_ext._state.epoch import Rank


@dataclasses.dataclass
class Branch:
    """A part of a graph that is iterated as it stands. A plan owns it, and a ``BranchRunner`` runs it."""

    root: Pipe
    copies: int | None = None  # how many workers run a shard of it; None if it runs once
    init_fn: Callable[..., Pipe] | None = None
    reset_fn: Callable[..., Pipe] | None = None
    is_cheap: bool = False  # it is a head that only orders what it holds, so any thread can run it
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
    policy: Policy = SEEDS_ALL
    followed: list[tuple[int, Any]] = dataclasses.field(default_factory=list)  # for ``set_epoch_updates``
    looks_ahead: bool = True  # a worker makes its next result before it is asked for it
    is_borrowed: bool = False  # its pipes are the caller's own, and run in the calling process

    @property
    def is_shard(self) -> bool:
        return self.shards is not None

    def roots(self) -> list[Any]:
        return [self.root, self.init_fn, self.reset_fn]
