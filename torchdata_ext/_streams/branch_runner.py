"""Runs a part of a graph as it stands: a head, a replica, or the pipes that stay with the caller."""

import itertools
import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torchdata_ext._compat import pipes_compat, torch_compat, torchdata_compat
from torchdata_ext._compat.pipes_compat import ErrorsAsResults, is_pipe
from torchdata_ext._objects.set_epoch_updates import UpdateReceiver
from torchdata_ext._pipes import graph, pipes, rewrite, savable, sharding
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.indices import items_from, open_head
from torchdata_ext._pipes.multiplexers import MultiplexerRandom
from torchdata_ext._pipes.pipes import PerItem
from torchdata_ext._pipes.traits import traits
from torchdata_ext._samples import hooks, worker_setup
from torchdata_ext._samples.hooks import Hooks
from torchdata_ext._samples.meter import Count, Meter
from torchdata_ext._samples.stages import Stage
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._state.failures import FailureLog
from torchdata_ext._state.snapshots import Snapshot
from torchdata_ext._streams import branch_seeds, guards
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.stream_state import StreamState


def _iterate_without_keeping(
    root: Pipe, iterate: Callable[[Pipe], Iterator[Any]]
) -> tuple[Iterator[Any], Iterator[Any]]:
    """Iterate a graph whose ending keeps no batch that it has passed on; return its source's iterator too."""
    kind = pipes_compat.kind(root)
    if kind == "batch":
        items, source = _iterate_without_keeping(root.datapipe, iterate)
        return map(root.wrapper_class, pipes.groups(items, root.batch_size, root.drop_last)), source
    if kind in ("map", "collate"):
        items, source = _iterate_without_keeping(root.datapipe, iterate)
        return map(Stage(graph.name(root), pipes_compat.map_function(root)).apply, items), source
    source = iterate(root)
    return source, source


class BranchRunner:
    """Seeds, iterates and releases one branch. The process or thread that runs the branch owns it."""

    def __init__(
        self, branch: Branch, worker: int = 0, state: StreamState | None = None, in_caller: bool = True
    ) -> None:
        """``worker`` is the number of its shard. With ``state``, the state protocol is followed."""
        self._branch, self._worker, self._state = branch, worker, state
        self.seeds = branch_seeds.seeds_for(branch, worker, in_caller)
        self.failures = FailureLog(branch.max_errors)
        self._items: Iterator[Any] | None = None
        self.root = branch.root
        if branch.copies is not None and not branch.policy.as_torch:
            sharding.by_worker(self.root, branch.copies, worker, branch.rank)
        with (receiver := UpdateReceiver(branch.followed)).watching_set_up():
            by_init_fn = worker_setup.set_up(branch.setup, worker, branch.policy) if branch.setup else []
            if branch.init_fn is not None:
                self.root = _pipe_from(branch.init_fn(self.root, self._info()), "worker_init_fn")
        if branch.init_fn is not None and branch.policy.seeds_globals and not branch.keeps_pipes:
            self.root = rewrite.simplify(self.root)
        self.root = self.seeds.rewrite(self.root)
        if not branch.is_borrowed:
            sharding.end_empty_cycles(self.root)
        if branch.skips_failures:
            self.root = guards.guard(self.root, self.failures)
        self._running = self.root
        self.scan = hooks.scan_for(branch.policy, [self.root])
        self.hooks = Hooks(self.scan, branch.policy, receiver, is_stream=True)
        seeded = {
            id(value)
            for pipe in itertools.chain(*graph.random_pipes(self.root))
            for value in vars(pipe).values()
        }
        self.generators = [
            g for g in self.scan.generators if id(g) not in seeded and type(g) is not MultiplexerRandom
        ]
        self.seeds.find_generators(self.root, self.generators, by_init_fn)
        self.meter = Meter()
        self._attach_meter(set(graph.up_to(self.root, graph.shards)))

    def _attach_meter(self, unsharded: set[int]) -> None:
        self._shuffles = []
        for pipe in reversed(graph.pipes(self.root)):
            name, kind = graph.name(pipe), pipes_compat.kind(pipe)
            early = id(pipe) in unsharded or self._branch.copies is None
            count = traits(pipe)._count
            if self._branch.is_borrowed and pipe is not self.root:  # it must stay as the caller has made it
                if count is not None:
                    self.meter.watch(count)
            elif count is not None:
                pipe._count = Count(count.name)  # copies of the graph share the first
                self.meter.watch(pipe._count)
            elif isinstance(pipe, PerItem):
                pipe._timed = self.meter.timed(name, pipe._many() or pipe._function(), early)
            elif kind in ("map", "collate") and not self._branch.keeps_pipes:
                pipe.fn = self.meter.timed(name, torch_compat.without_dev_shm(pipe.fn), early)
            elif kind == "shuffle":
                self._shuffles.append(pipe)

    def look_at_buffers(self) -> None:
        for pipe in self._shuffles:
            self.meter.note_shuffle(pipes_compat.shuffle_buffer(pipe))

    def _info(self) -> Any:
        return torchdata_compat.service_worker_info(self._branch.copies or 1, self._worker)

    def prepare(self, epoch: Epoch) -> None:
        """Seed the pipes and tell them the epoch. The global generators are not touched."""
        self._share_limits(self.root, self._branch.copies or 1)
        self.seeds.seed_pipes(self._running, epoch)
        self.meter.reset()
        self.hooks.begin(epoch)

    def _share_limits(self, root: Pipe, copies: int | None) -> None:
        for pipe in graph.pipes(root):
            traits(pipe)._share(copies)

    def begin(self, epoch: Epoch, start: Snapshot | None, in_place: bool) -> Iterator[Any]:
        """Seed everything, and return the items after ``start``, as ``StreamState.open`` does."""
        self.failures.take()
        self.seeds.seed_generators(epoch, partial(self._own_generators, epoch))
        if self._branch.policy.seeds_globals:  # stock keeps what the functions below have made of the graph
            self._running = self.root
        self.prepare(epoch)
        seeds = self.seeds.for_reset_fn(epoch) if epoch.reset_fn or self._branch.reset_fn else None
        if seeds is not None and epoch.reset_fn is not None and self._branch.copies is not None:
            self._running = _pipe_from(pickle.loads(epoch.reset_fn)(self._running), "iter_reset_fn")
        if seeds is not None and (reset_fn := self._branch.reset_fn) is not None:
            self._running = _pipe_from(reset_fn(self._running, self._info(), seeds), "worker_reset_fn")
        if self._branch.keeps_pipes:  # those functions may have added some
            self._share_limits(self._running, self._branch.copies or 1)
        is_head, state = self._branch.copies is None, self._state
        has_state = state is not None and state.begin(self._running, self.generators)

        def iterate(pipe: Pipe) -> Iterator[Any]:
            if state is None or not has_state:
                return iter(pipe)
            open_at = partial(open_head, pipe, epoch.offset) if is_head else partial(savable.open_pipe, pipe)
            return state.open(open_at, start, in_place, partial(self.hooks.begin, epoch, again=True))

        if not has_state and start is not None and start.at:
            raise ValueError(
                f"The loader's state has a place in {graph.name(self.root)}, which this graph cannot take. "
                "Build the same graph and dataset, or start without the loader's state."
            )
        if is_head and not has_state:
            return items_from(self._running, 0, epoch.offset)
        if is_head:
            self._items = iterate(self._running)
            return self._items
        items, self._items = _iterate_without_keeping(self._running, iterate)
        return ErrorsAsResults(items) if self._branch.survives_errors else items

    def _own_generators(self, epoch: Epoch) -> set[int]:
        return set(map(id, self.scan.indirect_generators)) if epoch.unchecked else self.hooks.own_generators()

    def end(self, release: bool) -> None:
        """Close the source's iterator. With ``release``, also empty the pipes and call the hooks."""
        items, self._items = self._items, None
        if self._state is not None:
            self._state.end()
        if items is not None and not is_pipe(items) and hasattr(items, "close"):
            items.close()
        if self._branch.is_borrowed:
            self._share_limits(self.root, None)
        if release:
            for pipe in graph.pipes(self._running):
                pipes_compat.empty_pipe(pipe, only_known=not self._branch.policy.seeds_globals)
            self.hooks.release()


def _pipe_from(value: Any, argument: str) -> Pipe:
    if not is_pipe(value):
        raise TypeError(f"{argument} returned {type(value).__name__}. It must return the DataPipe to run.")
    return value
