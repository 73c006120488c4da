"""Seeds a branch for each epoch, in the way that its policy names."""

import itertools
from collections.abc import Callable

from torchdata_ext._compat import pipes_compat, torch_compat, torchdata_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._compat.torchdata_compat import SeedGenerator
from torchdata_ext._objects.object_scan import UserObjectScan
from torchdata_ext._pipes import graph, multiplexers, rewrite, sharding
from torchdata_ext._pipes.datasets import Divided, Streamed
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.pipes import SharedDraws
from torchdata_ext._rng import generators, seeding
from torchdata_ext._rng.generators import AnyGenerator, StreamGenerators
from torchdata_ext._state.epoch import Epoch
from torchdata_ext._streams import stock_seeds
from torchdata_ext._streams.branch import Branch


class BranchSeeds:
    """What all ways have in common: ``rng()`` has one generator for each shard and epoch."""

    def __init__(self, branch: Branch, worker: int, in_caller: bool) -> None:
        self._branch, self._worker, self._in_caller = branch, worker, in_caller

    def rewrite(self, root: Pipe) -> Pipe:
        return root

    def find_generators(self, root: Pipe, owned: list[AnyGenerator], by_init_fn: list[AnyGenerator]) -> None:
        """``owned`` are the user's, and ``by_init_fn`` the global ones that ``worker_init_fn`` has seeded."""

    def global_seed(self, epoch: Epoch) -> int:
        if self._branch.copies is None:
            return seeding.mix(epoch.shared[0], seeding.SHARED)
        return seeding.mix(seeding.mix(epoch.local[0], seeding.LOCAL), self._worker)

    def seed_generators(self, epoch: Epoch, but: Callable[[], set[int]]) -> None:
        """``but`` gives the ids of the user's generators to leave as they are."""
        generators.seed_rng(self.global_seed(epoch))

    def seed_pipes(self, root: Pipe, epoch: Epoch) -> None:
        """The global generators are not touched."""

    def for_reset_fn(self, epoch: Epoch) -> SeedGenerator | None:
        """What ``worker_reset_fn`` is given, or None if it is not called."""
        return None


class TorchSeeds(BranchSeeds):
    """A worker's generators run on, and only a pipe's shuffles are seeded in each epoch."""

    def __init__(self, branch: Branch, worker: int, in_caller: bool) -> None:
        super().__init__(branch, worker, in_caller)
        self._is_seeded = True  # by the worker's set-up

    def seed_pipes(self, root: Pipe, epoch: Epoch) -> None:
        setup = self._branch.setup  # without workers, torch's own iterator has seeded them
        if setup is not None and not (self._is_seeded and epoch.pipe_seed == setup.pipe_seed):
            torch_compat.seed_pipes_as_torch(setup.dataset, epoch.pipe_seed)
        self._is_seeded = False


class StockSeeds(BranchSeeds):
    """In each epoch, a process draws all its seeds from its own copy of the loader's generator."""

    _generator: SeedGenerator | None = None  # the caller's own pipes are seeded from the loader's itself

    def seed_generators(self, epoch: Epoch, but: Callable[[], set[int]]) -> None:
        super().seed_generators(epoch, but)
        assert epoch.stock_seeds is not None
        self._generator = torchdata_compat.generator_at(epoch.stock_seeds)
        if not self._in_caller:
            self._generator = self._generator.spawn(self._worker)
            self._generator = self._generator.spawn(0) if self._is_dispatcher else self._generator
            torchdata_compat.seed_globals_as_stock(self._generator, shared=self._is_dispatcher)

    @property
    def _is_dispatcher(self) -> bool:
        return self._branch.copies is None

    def seed_pipes(self, root: Pipe, epoch: Epoch) -> None:
        if self._generator is not None:
            stock_seeds.seed_pipes(root, self._generator, all_shared=self._is_dispatcher)

    def for_reset_fn(self, epoch: Epoch) -> SeedGenerator | None:
        return None if self._in_caller else self._generator


class OwnSeeds(BranchSeeds):
    """All follows from the epoch's seeds, and what comes before a sharding point is alike everywhere."""

    def rewrite(self, root: Pipe) -> Pipe:
        """Give the user's code before each sharding point the same random numbers in all workers."""
        if self._branch.copies is None:
            return root
        points = (point for point in sharding.filters(root) if point.num_of_instances > 1)
        drawing = (point for point in points if not (rewrite.is_cheap(point) or sharding.dispatched(point)))
        root = graph.replace_all(root, {id(point): SharedDraws(point) for point in drawing})
        for point in sharding.own_sharders(root):
            for source in (pipe for pipe in graph.inputs(point) if isinstance(pipe, IterDataPipe)):
                if not (rewrite.is_cheap(source) or sharding.dispatched(source)):
                    root = graph.replace(root, source, SharedDraws(source))
        return root

    def find_generators(self, root: Pipe, owned: list[AnyGenerator], by_init_fn: list[AnyGenerator]) -> None:
        """Group them by the seed that they get in each epoch."""
        for pipe in itertools.chain(*graph.random_pipes(root)):
            if pipes_compat.kind(pipe) in ("shuffle", "index_shuffle"):
                pipes_compat.chain_seeds(pipe, seeding.following)
        pipes = graph.pipes(root) if self._branch.policy.seeds_owned else []
        before_sharding = set(map(id, UserObjectScan(filter(graph.shards, pipes)).generators))
        # A dataset that divides itself may count on a generator being alike in all workers and ranks, or on
        # its being different. Reseeding from its initial state and the epoch's number alone keeps both true.
        divided = UserObjectScan(pipe for pipe in pipes if isinstance(pipe, Divided)).generators
        self._by_epoch_number = StreamGenerators([*divided, *by_init_fn])
        rest = [g for g in owned if pipes and not any(g is other for other in divided)]
        self._by_shared_seed = StreamGenerators([g for g in rest if id(g) in before_sharding])
        self._by_worker_seed = StreamGenerators([g for g in rest if id(g) not in before_sharding])

    def seed_generators(self, epoch: Epoch, but: Callable[[], set[int]]) -> None:
        generators.seed_globals(self.global_seed(epoch))
        kept = but() if self._branch.policy.seeds_owned else set()
        self._by_shared_seed.seed(seeding.mix(epoch.shared[0], seeding.SHARED), kept)
        self._by_worker_seed.seed(self.global_seed(epoch), kept)
        self._by_epoch_number.seed(epoch.stream_number, kept)

    def seed_pipes(self, root: Pipe, epoch: Epoch) -> None:
        shared_seed = seeding.mix(epoch.shared[0], seeding.SHARED)
        for pipe in graph.pipes(root):
            if isinstance(pipe, SharedDraws):
                pipe.seed = shared_seed
            elif isinstance(pipe, Streamed):
                pipe.seed = shared_seed >> 2
        multiplexers.seed(root, shared_seed, epoch.stream_number)
        epoch.seed_pipes(*graph.random_pipes(root), self._worker or None)

    def for_reset_fn(self, epoch: Epoch) -> SeedGenerator | None:
        return torchdata_compat.seed_generator(epoch.shared[0], self._worker)


def seeds_for(branch: Branch, worker: int, in_caller: bool) -> BranchSeeds:
    kind = TorchSeeds if branch.policy.as_torch else StockSeeds if branch.policy.as_stock else OwnSeeds
    return kind(branch, worker, in_caller)
