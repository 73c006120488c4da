"""The epochs of a graph under the service: its seeds, the pipes that stay with the caller, and its ranks."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchdata_ext._compat import pipes_compat, torchdata_compat
from torchdata_ext._compat.torchdata_compat import SeedGenerator, SeedGeneratorState
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.consumer.runner import NOT_STARTED
from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import ranks
from torchdata_ext._epochs.epochs import Epochs, TrainerProgress
from torchdata_ext._epochs.passes import Pass
from torchdata_ext._graph import planner, seed_chain
from torchdata_ext._graph.caller_batches import AskedFor, CallerBatches
from torchdata_ext._graph.planner import GraphPlanner
from torchdata_ext._graph.seed_chain import SeedChain
from torchdata_ext._objects.set_epoch_updates import UpdateSender
from torchdata_ext._pipes import graph, runs, sharding
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._pipes.outline import outline
from torchdata_ext._pipes.pipes import Junction
from torchdata_ext._pipes.signature import passes_on, signature
from torchdata_ext._plan.choice import Request
from torchdata_ext._plan.plan import Plan
from torchdata_ext._report.stats import Usage
from torchdata_ext._state import checkpoint
from torchdata_ext._state.checkpoint import Fields, GraphCheckpoint, GraphPosition
from torchdata_ext._state.epoch import Epoch, Rank
from torchdata_ext._state.ledger import Delivered, Ledger
from torchdata_ext._streams import stock_seeds
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.branch_runner import BranchRunner

_CANNOT_POOL = "the items before the sharding point cannot be pickled"
_WERE_REPLICAS = "the run that is resumed gave each worker a shard"


class GraphEpochs(Epochs[GraphPosition, GraphCheckpoint]):
    """Plans one graph, and runs all its epochs on one engine."""

    def __init__(
        self, root: Pipe, settings: Settings, seeds: SeedChain, inherited_mode: str | None = None
    ) -> None:
        """Plan ``root``, which is left as it is. Nothing starts before the first epoch."""
        super().__init__()
        given, root = root, graph.clone(planner.as_iterable(root))
        self._signature, self.seeds = signature(root), seeds
        self.inherited_mode, self._awaits = inherited_mode, runs.any_awaits(root)
        self._resolve_mode(settings)
        self._seed_counts = [max(1, len(pipes)) for pipes in graph.random_pipes(root)]
        # With no sharding point, one is added for several ranks. The order must not depend on that.
        self._undivided = not (sharding.filters(root) or any(map(graph.is_sharding_point, graph.pipes(root))))
        self._own_shares = bool(sharding.own_sharders(root))
        # torchdata's distributed service has told such a pipe its rank, which cannot be read back from it.
        self._after_distributed = torchdata_compat.after_distributed_service()
        self._by_rank = settings.distributed or (self._own_shares and self._after_distributed)
        inner = Junction("batches")
        caller, rest, self._divisible = planner.split_off_caller(root, inner)
        self._caller_branch = Branch(caller, policy=settings.policy(for_graphs=True))
        self._caller = BranchRunner(self._caller_branch)
        self._caller_pipes = [pipe for pipe in graph.pipes(caller) if pipe is not inner]
        self._synced = any(pipes_compat.kind(pipe) == "fullsync" for pipe in self._caller_pipes)
        self._one_to_one = all(map(passes_on, self._caller_pipes))
        self._planner = GraphPlanner(rest, Request(**self._request_fields(settings)))
        plan, replicas = self._planner.plan, functools.partial(self._planner.without_tail, _CANNOT_POOL)
        self.engine = Engine(plan, settings, self._deferred, self.history, self._caller_branch, replicas)
        self.engine.sender = UpdateSender()
        self.engine.is_last_stage = not self._caller_pipes
        engine = weakref.proxy(self.engine)  # the engine can reach this pipe, and must not be in a cycle
        inner.port.open, inner.port.length = lambda: engine.batches(), lambda: engine.plan.length()
        if settings.num_workers and not self._divisible:
            self._deferred.warn(
                "A pipe that cannot be replicated does not read exactly one replicable input, so the graph "
                "runs in the calling process. Move that pipe to the end of the graph."
            )
        if self._after_distributed and plan.policy.as_stock and plan.workers:
            # That service draws a seed for each random pipe of its graph, which stock cuts its part out of.
            planner.split_off_caller(given, Junction("batches"))
        self._ranks: ranks.Ranks | None = None
        self._caller_is_running = self._has_started = False

    def _resolve_mode(self, settings: Settings) -> None:
        if self._awaits:
            settings.select_auto("An async def")
        settings.inherit(self.inherited_mode)

    def _request_fields(self, settings: Settings) -> dict[str, Any]:
        workers = settings.num_workers if self._divisible else 0
        return {"settings": settings, "policy": settings.policy(for_graphs=True), "workers": workers}

    def _replan(self, **changes: Any) -> None:
        if (plan := self._planner.replan(**changes)) is not self.engine.plan:
            self.engine.configure(plan, self.engine.settings)

    def update(self, settings: Settings) -> None:
        """Take arguments that were changed before the first epoch."""
        self._resolve_mode(settings)
        if not self.history and settings != self.engine.settings:
            self._caller_branch.policy = settings.policy(for_graphs=True)
            self._caller = BranchRunner(self._caller_branch)
            self.engine.configure(self._planner.replan(**self._request_fields(settings)), settings)

    def _shard(self) -> None:
        """Plan for this rank. The process group may have come up after the loader was made."""
        if self._by_rank and (rank := ranks.current()) is not None:
            self._replan(rank=rank)

    def output(self) -> Junction:
        """The pipe that gives each epoch's batches."""
        pipe = Junction("batches")
        pipe.port.open, pipe.port.length = self._open, self._length
        return pipe

    def _open(self) -> Iterator[Any]:
        if self._current is None or not self._has_started:
            raise RuntimeError(NOT_STARTED)
        return map(self._current.on_device, self._current)

    def _length(self) -> int:
        self._shard()
        length, request = len(self._caller.root), self._planner.request
        if (rank := request.rank).total > 1 and self.engine.settings.even_ranks and self._one_to_one:
            # A filter gives out items from the first rank on, so the last has the fewest.
            for number in range(
                0 if self._own_shares or request.settings.num_shards else rank.total - 1, rank.total
            ):
                other = dataclasses.replace(request, rank=rank._replace(number=number))
                length = min(length, planner.make_plan(self._planner.root, other).length())
        return self.note_length(length) if self._one_to_one else length

    # ---- epochs

    def start(self, generator: SeedGenerator, reset_fn: bytes | None) -> None:
        engine = self.engine
        self._end(engine.finish_last)
        devices.require(engine.settings.device)
        if engine.settings.distributed:
            ranks.require_group()
        self._shard()
        if reset_fn is not None:
            self._replan(chained=True)
        position, self._has_started = self._next_position(generator), False
        self._count_epoch()
        self._keep_stream_epochs(position, engine)
        ledger = self._ledger_for(position, engine)
        if not self._one_to_one:  # all is replayed through the caller's pipes
            ledger = Ledger(Delivered(position.batches, position.digest))
        current = Pass(engine, position, ledger, self._begin_early)
        self._current, self.pending = current, None
        lengths = self._agree(position, generator)
        epoch = self._count.numbered(engine.settings.hooks, position.shared, position.local)
        epoch = epoch._replace(
            reset_fn=reset_fn, offset=position.offset, unchecked=position.unchecked, digests=position.digests
        )
        epoch = self._on_this_rank(engine.with_updates(epoch))
        if position.stock_seeds is not None:
            epoch = epoch._replace(stock_seeds=self._seed_as_stock(position.stock_seeds, generator))
        self._caller.prepare(epoch)
        self._caller_is_running = True
        # If the caller's pipes make other batches of the engine's, a resumed epoch replays through them.
        current.start = engine.begin(epoch, ledger if self._one_to_one else Ledger())
        counters = current.start.counters
        self._pass_on_length()
        batches = iter(self._caller.root) if self._caller_pipes else engine.batches()
        if self._caller_pipes and engine.plan.workers:
            batches = AskedFor(batches, counters)
        if not self._one_to_one:
            batches = CallerBatches(batches, ledger, epoch, engine.settings.exact_resume, self._deferred)
        if lengths is not None and self._ranks is not None and None in lengths:
            batches = ranks.PolledSteps(batches, self._ranks, counters, warns=self._shards() is not None)
        elif lengths is not None:
            own, done = lengths[self._planner.request.rank.number], position.batches
            batches = ranks.CountedSteps(batches, own - done, min(lengths) - done, counters)
        current.batches, self._has_started = batches, True

    def _seed_as_stock(self, state: SeedGeneratorState, generator: SeedGenerator) -> SeedGeneratorState:
        """Draw what stock draws in the calling process, and return what its workers get."""
        plan = self.engine.plan
        torchdata_compat.set_generator_state(generator, state)
        if self.engine.settings.distributed and plan.rank.total > 1:
            generator.spawn(plan.rank.number, inplace=True)
        elif self._after_distributed and plan.rank.total > 1:
            torchdata_compat.move_to_rank(generator, plan.rank.number)
        stock_seeds.seed_pipes(self._caller.root, generator)
        for_workers = torchdata_compat.generator_state(generator)
        if plan.replica is not None and not plan.workers:
            stock_seeds.seed_pipes(plan.replica.root, generator)
        self.seeds.state = torchdata_compat.generator_state(generator)
        return for_workers

    def _begin_early(self, current: Pass[GraphPosition]) -> None:
        engine, (shared, local) = self.engine, self.seeds.guess(*self._seed_counts)
        epoch = self._count.following().numbered(
            engine.settings.hooks, local if self._undivided else shared, local
        )
        epoch = epoch._replace(reset_fn=engine.current.epoch.reset_fn if engine.current else None)
        engine.begin_early(self._on_this_rank(epoch))

    def _on_this_rank(self, epoch: Epoch) -> Epoch:
        """So that any rank's checkpoint serves all. A shard has the same seeds on whichever rank it runs."""
        plan = self.engine.plan
        if self._shards() is not None:
            return epoch.on_rank(0)
        return epoch.on_rank(plan.rank.number) if plan.rank.total > 1 else epoch

    def _shards(self) -> range | None:
        """Those that this rank is dealt. An earlier service that has given it a share deals none."""
        plan = self.engine.plan
        return plan.shards if plan.num_shards and plan.rank == self._planner.request.rank else None

    def _next_position(self, generator: SeedGenerator) -> GraphPosition:
        (number, total), position = self.engine.plan.rank, self._resumed_position(self.engine.settings)
        as_stock = self.engine.plan.policy.as_stock
        if position is None:
            state = torchdata_compat.generator_state(generator) if as_stock else None
            # Stock takes nothing from either generator here, so the seeds for ``rng()`` come from a copy.
            shared, local = (
                seed_chain.draw_from(state, 1, 1) if state else self.seeds.draw(generator, *self._seed_counts)
            )
            shared = local if self._undivided else shared
            return GraphPosition(
                shared=shared,
                local=local,
                ranks=total,
                rank=number,
                unchecked=False,
                digests="whole",
                stock_seeds=state,
            )
        if not as_stock:
            self.seeds.resume(generator)
            position.stock_seeds = None
        return position

    def _share(self, settings: Settings) -> tuple[Rank, range | None]:
        return self.engine.plan.rank, self._shards()

    def _knows_share(self, settings: Settings) -> bool:
        return ranks.current() is not None or not self._by_rank

    def _with_other_world_size(self, saved: GraphPosition, problem: str) -> GraphPosition:
        """Skip as many of the head's items as all the saved run's ranks have used, and deal the rest anew."""
        plan, offset = self.engine.plan, 0
        if saved.batches or saved.offset:
            head = plan.head and plan.head.root
            if not (plan.tail and sharding.filters(head) in ([], [head]) and self._one_to_one):
                raise ValueError(
                    f"{problem} Only a graph that ends in maps and batching after one sharding_filter() "
                    "resumes with another in mid-epoch."
                )
            offset = saved.offset + (saved.batches + saved.left_out) * plan.tail.batch_size * saved.ranks
        return dataclasses.replace(
            saved, offset=offset, batches=0, left_out=0, digest=None, streams=None, datasets=None
        )

    def _agree(self, position: GraphPosition, generator: SeedGenerator) -> Sequence[Any] | None:
        """Take the first rank's seeds. If the ranks are to end together, return each one's length or None."""
        plan, settings = self.engine.plan, self.engine.settings
        follows_first = self._synced and (self._after_distributed or not plan.policy.as_stock)
        if plan.rank.total == 1 or not (settings.distributed or follows_first):
            return None
        self._ranks = self._ranks or ranks.Ranks()
        even, length = settings.distributed and settings.even_ranks and not self._synced, None
        with contextlib.suppress(TypeError, NotImplementedError, RecursionError):
            is_known = self._one_to_one and settings.on_error == "raise" and plan.num_shards is None
            length = plan.length(position.offset) if even and is_known else None
        place = self._count.epoch, position.offset, position.batches if even else 0
        own_seeds = position.shared, position.local, position.stock_seeds or self.seeds.state
        seeds, lengths = self._ranks.agree(own_seeds, place, length)
        position.shared, position.local, self.seeds.state = seeds
        position.stock_seeds = position.stock_seeds and self.seeds.state
        torchdata_compat.set_generator_state(generator, seeds[2])
        return lengths if even else None

    def _end(self, end_engine: Callable[[], None]) -> None:
        """End the engine's epoch, and then release the caller's pipes."""
        try:
            end_engine()
        finally:
            if self._caller_is_running and not self.engine.detached:
                self._caller_is_running = False
                for counters in self.history[-1:]:
                    counters.local_parts["caller"] = Usage(self._caller.meter.read())
                if self._current is not None and self.engine.current is not None:
                    # This drops the pipes' iterators, and raises if it is used.
                    self._current.batches = self.engine.batches()
                self._caller.end(release=self.engine.settings.between_epochs != "keep")

    def end(self) -> None:
        self._end(self.engine.end)

    def close(self) -> None:
        try:
            self._end(self.engine.shut_down)
        finally:
            if self._ranks is not None and not self.engine.detached:
                self._ranks.close()
                self._ranks = None

    def each_caller_pipe(self, method: str, *, sources_first: bool) -> None:
        for pipe in reversed(self._caller_pipes) if sources_first else self._caller_pipes:
            if graph.has_method(pipe, method):
                getattr(pipe, method)()

    # ---- checkpoints and reports

    def save(self, progress: TrainerProgress) -> Fields:
        plan = self.engine.plan
        if self._current is not None:  # only now, since an epoch may move to replicas at its first batch
            self._current.is_replayed = not (self._one_to_one and plan.head and plan.head.is_cheap)
        saved = self.pending or GraphCheckpoint(
            graph=self._signature,
            plan=_stored_name(plan),
            workers=plan.workers,
            seeds=self.seeds.saved(),
            mode=self.engine.settings.mode,
            shards=plan.num_shards,
            **self._common_fields(progress, plan.policy),
        )
        return dataclasses.asdict(saved)

    def load(self, every: list[GraphCheckpoint]) -> None:
        """There is one, or one for each rank."""
        self._shard()
        self.seeds.state = self._load(every, self._signature, self.engine.settings).seeds
        self.engine.watch_objects()

    def _adapted(self, saved: GraphCheckpoint, settings: Settings) -> tuple[GraphCheckpoint, str | None]:
        if saved.plan == "replicas" and (plan := self._planner.without_tail(_WERE_REPLICAS)):
            self.engine.configure(plan, settings)
        plan, conflict = self.engine.plan, None
        if saved.plan != _stored_name(plan):
            conflict = checkpoint.other_value("mode", saved.plan, _stored_name(plan))
            if settings.passed_mode:
                raise ValueError(f"{conflict} Leave mode out, and the state selects its own.")
        elif not (plan.tail or plan.num_shards):
            conflict = checkpoint.other_workers(saved, plan.workers, plan.policy)
        if conflict:
            self._deferred.warn(f"{conflict} Later epochs will differ from those of the saved run.")
        workers = saved.workers if saved.carried or not conflict else plan.workers
        return dataclasses.replace(saved, plan=_stored_name(plan), workers=workers), conflict

    def explain(self) -> str:
        self._shard()
        plan, group = self.engine.plan, ranks.current()
        first, *after = outline(self._caller.root)
        text = plan.describe(after if first == "batches" else [first, *after])
        if plan.rank.total > 1:
            text += f"\nThis is share {plan.rank.number} of {plan.rank.total}, one for each rank."
        elif group is not None and group.total > 1:
            text += (
                f"\nA process group of {group.total} ranks is up, but nothing shards by rank, so each "
                "reads the whole graph. Pass distributed=True, unless each rank has data of its own."
            )
        return text + self.engine.describe_limits()


def _stored_name(plan: Plan) -> str:
    """A head's items make the same batches in a pool and in lanes."""
    return "pooled" if plan.tail else "replicas"
