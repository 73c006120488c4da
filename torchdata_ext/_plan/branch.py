"""A part of a graph that is iterated as it stands: a head, a replica, or what stays with the caller."""

from __future__ import annotations

import dataclasses
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext import _compat
from torchdata_ext._plan import graph, rewrite, seeding
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.pipes import Junction, SharedDraws
from torchdata_ext._plan.scope import Scope


@dataclasses.dataclass
class Branch:
    root: Pipe
    copies: int | None = None  # how many workers run a shard of it; None if it runs once
    init_fn: Callable[..., Pipe] | None = None
    reset_fn: Callable[..., Pipe] | None = None


def shard(root: Pipe, count: int, index: int) -> None:
    for pipe in graph.pipes(root):
        if graph.has_method(pipe, "apply_sharding") and not _dispatched(pipe):
            # A filter that the user has sharded by hand takes no second group beside the default one.
            groups = getattr(pipe, "groups", {}) if _compat.kind(pipe) == "sharding_filter" else {}
            priorities = _compat.SHARDING_PRIORITIES
            if priorities.DEFAULT in groups and pipe.sharding_group_filter is None:
                pipe.groups = {priorities.DISTRIBUTED: groups[priorities.DEFAULT]}
            _compat.shard(pipe, count, index, priorities.MULTIPROCESSING)


def _dispatched(pipe: Pipe) -> bool:
    return any(isinstance(source, Junction) for source in graph.pipes(pipe))


def groups(items: Iterator[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    while len(group := list(itertools.islice(items, size))) == size:
        yield group
    if group and not drop_last:
        yield group


class BranchRunner:
    def __init__(self, branch: Branch, worker: int = 0) -> None:
        self._branch, self._worker = branch, worker
        self._items: Iterator[Any] | None = None
        self.root = branch.root
        if branch.copies is not None:
            shard(self.root, branch.copies, worker)
        if branch.init_fn is not None:
            self.root = _pipe_from(branch.init_fn(self.root, self._info()), "worker_init_fn")
        points = [pipe for pipe in graph.pipes(self.root) if graph.is_sharding_point(pipe)]
        for point in points if (branch.copies or 1) > 1 else ():
            if _compat.kind(point) == "sharding_filter" and not (
                rewrite.is_cheap(point) or _dispatched(point)
            ):
                self.root = graph.replace(self.root, point, SharedDraws(point))
        self._running = self.root
        self.scope = Scope([self.root])
        shared, local = graph.random_pipes(self.root)
        seeded = {id(value) for pipe in (*shared, *local) for value in vars(pipe).values()}
        early = {id(generator) for generator in Scope(points).generators}
        self.generators = [g for g in self.scope.generators if id(g) not in seeded]
        self._owned_early = seeding.Owned([g for g in self.generators if id(g) in early])
        self._owned_late = seeding.Owned([g for g in self.generators if id(g) not in early])
        self._sharded = bool(points)

    def _info(self) -> Any:
        return _compat.service_worker_info(self._branch.copies or 1, self._worker)

    def global_seed(self, epoch: seeding.Epoch) -> int:
        """The seed for the global generators of the process that runs this."""
        if self._branch.copies is None and self._sharded:
            return seeding.mix(epoch.shared[0], seeding.SHARED)
        return seeding.mix(seeding.mix(epoch.local[0], seeding.LOCAL), self._worker)

    def prepare(self, epoch: seeding.Epoch) -> None:
        """Seed the pipes and tell them the epoch. The global generators are not touched."""
        shared_seed = seeding.mix(epoch.shared[0], seeding.SHARED)
        for pipe in graph.pipes(self.root):
            if isinstance(pipe, SharedDraws):
                pipe.seed = shared_seed
        epoch.seed_pipes(*graph.random_pipes(self.root), self._worker or None)
        self.scope.call("set_epoch", epoch.number)

    def begin(self, epoch: seeding.Epoch) -> Iterator[Any]:
        seeding.seed_globals(self.global_seed(epoch))
        self._owned_early.seed(seeding.mix(epoch.shared[0], seeding.SHARED))
        self._owned_late.seed(self.global_seed(epoch))
        self.prepare(epoch)
        self._running = self.root
        if epoch.reset_fn is not None and self._branch.copies is not None:
            self._running = _pipe_from(pickle.loads(epoch.reset_fn)(self._running), "iter_reset_fn")
        if self._branch.reset_fn is not None:
            seeds = _compat.seed_generator(epoch.shared[0], self._worker)
            self._running = _pipe_from(
                self._branch.reset_fn(self._running, self._info(), seeds), "worker_reset_fn"
            )
        self._items = iter(self._running)
        return self._items

    def stop(self) -> None:
        items, self._items = self._items, None
        if items is not None and not graph.is_pipe(items) and hasattr(items, "close"):
            items.close()

    def release(self) -> None:
        self.stop()
        for pipe in graph.pipes(self._running):
            _compat.empty_pipe(pipe)
        self.scope.call("release")


def _pipe_from(value: Any, argument: str) -> Pipe:
    if not graph.is_pipe(value):
        raise TypeError(f"{argument} returned {type(value).__name__}. It must return the DataPipe to run.")
    return value
