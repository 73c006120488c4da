"""Runs a part of a graph as it stands: a head, a replica, or the pipes that stay with the caller."""

import pickle
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe

from torchdata_ext._compat import pipes_compat, torch_compat, torchdata_compat
from torchdata_ext._compat.pipes_compat import ErrorsAsResults
from torchdata_ext._plan import cursors, graph, pipes, rewrite, sharding
from torchdata_ext._plan.datasets import Divided, Streamed
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.indices import items_from, open_head
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.parts import Branch
from torchdata_ext._plan.pipes import PerItem, SharedDraws
from torchdata_ext._plan.tail import Stage
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.generators import StreamGenerators
from torchdata_ext._stages import guards, worker_setup
from torchdata_ext._stages.epoch import Epoch
from torchdata_ext._stages.failures import FailureLog
from torchdata_ext._stages.hooks import Hooks
from torchdata_ext._stages.meter import Count, Meter
from torchdata_ext._stages.stream_state import Start, StreamState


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

    def __init__(self, branch: Branch, worker: int = 0, state: StreamState | None = None) -> None:
        """``worker`` is the number of its shard. With ``state``, the state protocol is followed."""
        self._branch, self._worker, self._state = branch, worker, state
        self.failures = FailureLog(branch.max_errors)
        self._items: Iterator[Any] | None = None
        self.root = branch.root
        if branch.copies is not None:
            sharding.by_worker(self.root, branch.copies, worker, branch.rank)
        chosen = worker_setup.set_up(branch.setup, worker) if branch.setup else []
        if branch.init_fn is not None:
            self.root = _pipe_from(branch.init_fn(self.root, self._info()), "worker_init_fn")
            self.root = self.root if branch.keeps_pipes else rewrite.simplify(self.root)
        if branch.copies is not None:
            self._share_draws()
        sharding.end_empty_cycles(self.root)
        if branch.skips_failures:
            self.root = guards.guard(self.root, self.failures)
        self._running = self.root
        self.scan = UserObjectScan([self.root])
        self._hooks = Hooks(self.scan)
        self._sort_generators(chosen)
        self.meter = Meter()
        self._attach_meter(set(graph.up_to(self.root, graph.shards)))

    def _share_draws(self) -> None:
        """Give the user's code before each sharding point the same random numbers in all workers."""
        for point in sharding.filters(self.root):
            if point.num_of_instances > 1 and not (rewrite.is_cheap(point) or sharding.dispatched(point)):
                self.root = graph.replace(self.root, point, SharedDraws(point))
        for point in sharding.own_sharders(self.root):
            for source in (pipe for pipe in graph.inputs(point) if isinstance(pipe, IterDataPipe)):
                if not (rewrite.is_cheap(source) or sharding.dispatched(source)):
                    self.root = graph.replace(self.root, source, SharedDraws(source))

    def _sort_generators(self, seeded_by_init_fn: list[generators.AnyGenerator]) -> None:
        """Group the generators that the user's code owns by the seed that they get in each epoch."""
        shared, local = graph.random_pipes(self.root)
        for pipe in (*shared, *local):
            if pipes_compat.kind(pipe) in ("shuffle", "index_shuffle"):
                pipes_compat.chain_seeds(pipe, seeding.following)
        seeded = {id(value) for pipe in (*shared, *local) for value in vars(pipe).values()}
        self.generators = [g for g in self.scan.generators if id(g) not in seeded]
        before_sharding = {
            id(g) for g in UserObjectScan(filter(graph.shards, graph.pipes(self.root))).generators
        }
        # A dataset that divides itself may count on a generator being alike in all workers and ranks, or on
        # its being different. Reseeding from its initial state and the epoch's number alone keeps both true.
        divided = UserObjectScan(p for p in graph.pipes(self.root) if isinstance(p, Divided)).generators
        self._by_epoch_number = StreamGenerators([*divided, *seeded_by_init_fn])
        rest = [g for g in self.generators if not any(g is other for other in divided)]
        self._by_shared_seed = StreamGenerators([g for g in rest if id(g) in before_sharding])
        self._by_worker_seed = StreamGenerators([g for g in rest if id(g) not in before_sharding])

    def _attach_meter(self, unsharded: set[int]) -> None:
        self._shuffles = []
        for pipe in reversed(graph.pipes(self.root)):
            name, kind = graph.name(pipe), pipes_compat.kind(pipe)
            early = id(pipe) in unsharded or self._branch.copies is None
            if isinstance(count := vars(pipe).get("_count"), Count):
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

    def global_seed(self, epoch: Epoch) -> int:
        """The seed for the global generators of the process that runs this."""
        if self._branch.copies is None:
            return seeding.mix(epoch.shared[0], seeding.SHARED)
        return seeding.mix(seeding.mix(epoch.local[0], seeding.LOCAL), self._worker)

    def prepare(self, epoch: Epoch) -> None:
        """Seed the pipes and tell them the epoch. The global generators are not touched."""
        shared_seed = seeding.mix(epoch.shared[0], seeding.SHARED)
        for pipe in graph.pipes(self.root):
            if isinstance(pipe, SharedDraws):
                pipe.seed = shared_seed
            elif isinstance(pipe, Streamed):
                pipe.seed = shared_seed >> 2
        self._share_limits(self.root)
        epoch.seed_pipes(*graph.random_pipes(self.root), self._worker or None)
        self.meter.reset()
        self._hooks.set_epoch(epoch.number, epoch.hooks, all_of_them=epoch.unchecked)

    def _share_limits(self, root: Pipe) -> None:
        for pipe in graph.pipes(root):
            if graph.has_method(pipe, "_share"):
                pipe._share(self._branch.copies or 1)

    def begin(self, epoch: Epoch, start: int | Start | None = None) -> Iterator[Any]:
        """Seed everything, and return the items after ``start``, which for a cheap head is a number."""
        self.failures.take()
        generators.seed_globals(self.global_seed(epoch))
        kept = self._hooks.own_generators(epoch.hooks)
        if epoch.unchecked:
            kept = set(map(id, self.scan.indirect_generators))
        self._by_shared_seed.seed(seeding.mix(epoch.shared[0], seeding.SHARED), kept)
        self._by_worker_seed.seed(self.global_seed(epoch), kept)
        self._by_epoch_number.seed(epoch.stream_number, kept)
        self.prepare(epoch)
        self._running = self.root
        if epoch.reset_fn is not None and self._branch.copies is not None:
            self._running = _pipe_from(pickle.loads(epoch.reset_fn)(self._running), "iter_reset_fn")
        if (reset_fn := self._branch.reset_fn) is not None:
            seeds = torchdata_compat.seed_generator(epoch.shared[0], self._worker)
            self._running = _pipe_from(reset_fn(self._running, self._info(), seeds), "worker_reset_fn")
        if self._branch.keeps_pipes:  # those functions may have added some
            self._share_limits(self._running)
        is_head, state, iterate = self._branch.copies is None, self._state, iter
        saved = start if isinstance(start, Start) else None
        if state is not None and state.begin(self._running, self.generators, self._branch.replayed_because):

            def iterate(pipe: Pipe) -> Iterator[Any]:  # type: ignore[misc]
                open_at = (
                    partial(open_head, pipe, epoch.offset) if is_head else partial(cursors.open_pipe, pipe)
                )
                return state.open(open_at, saved, epoch.hooks)

        elif saved is not None and saved.snapshot.at:
            raise ValueError(
                f"The loader's state has a place in {graph.name(self.root)}, which this graph cannot take. "
                "Build the same graph and dataset, or start without the loader's state."
            )
        elif is_head:
            return items_from(self._running, start if isinstance(start, int) else 0, epoch.offset)
        if is_head:
            self._items = iterate(self._running)
            return self._items
        items, self._items = _iterate_without_keeping(self._running, iterate)
        return ErrorsAsResults(items) if self._branch.survives_errors else items

    @property
    def has_release_hooks(self) -> bool:
        return bool(self._hooks.to_release())

    def end(self, release: bool) -> None:
        """Close the source's iterator. With ``release``, also empty the pipes and call the hooks."""
        items, self._items = self._items, None
        if self._state is not None:
            self._state.end()
        if items is not None and not graph.is_pipe(items) and hasattr(items, "close"):
            items.close()
        if release:
            for pipe in graph.pipes(self._running):
                pipes_compat.empty_pipe(pipe)
            self._hooks.release()


def _pipe_from(value: Any, argument: str) -> Pipe:
    if not graph.is_pipe(value):
        raise TypeError(f"{argument} returned {type(value).__name__}. It must return the DataPipe to run.")
    return value
