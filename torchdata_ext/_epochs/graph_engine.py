"""The engine for a graph of pipes: planning, the pipes that stay with the caller, ranks and resuming."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import pipes_compat, torchdata_compat
from torchdata_ext._engine import replay
from torchdata_ext._engine.consumer.engine import Engine
from torchdata_ext._engine.settings import Settings
from torchdata_ext._engine.stats import Usage
from torchdata_ext._epochs import checkpoint, ranks
from torchdata_ext._epochs.seed_chain import SeedChain
from torchdata_ext._integrations import lightning
from torchdata_ext._plan import graph, planner, sharding
from torchdata_ext._plan.branch import Branch, BranchRunner
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.pipes import Junction, flow
from torchdata_ext._plan.signature import passes_on, signature
from torchdata_ext._rng.seeding import Epoch


@dataclasses.dataclass
class _Position:
    """Where an unfinished epoch stands."""

    shared: Any
    local: Any
    ranks: int
    offset: int = 0  # items that another number of ranks has used
    batches: int = 0  # handed over since then
    digest: int | None = None  # of what a replay of those must give
    rank: int = 0  # whose digest that is
    unchecked: bool = True  # the epoch began in a run that saved no digest


class GraphEngine(Engine):
    def __init__(self, root: Pipe, settings: Settings, seeds: SeedChain) -> None:
        """Plan ``root``, which is left as it is. Nothing starts before the first epoch."""
        root = graph.clone(planner.as_iterable(root))
        self._signature, self._seeds = signature(root), seeds
        self._seed_counts = [max(1, len(pipes)) for pipes in graph.random_pipes(root)]
        # With no sharding point, one is added for several ranks. The order must not depend on that.
        self._undivided = not (sharding.filters(root) or any(map(graph.is_sharding_point, graph.pipes(root))))
        self._own_shares = bool(sharding.own_sharders(root))
        # That service has told such a pipe its rank, which cannot be read back from it.
        self._by_rank = settings.distributed or (
            self._own_shares and torchdata_compat.after_distributed_service()
        )
        inner = Junction("batches")
        inner.port.open, inner.port.length = self.batches, lambda: self.plan.length()
        caller, self._graph, self._divisible = planner.split_off_caller(root, inner)
        self._caller = BranchRunner(Branch(caller))
        self._caller_pipes = [pipe for pipe in graph.pipes(caller) if pipe is not inner]
        self._synced = any(pipes_compat.kind(pipe) == "fullsync" for pipe in self._caller_pipes)
        self.output = Junction("batches")
        self.output.port.open, self.output.port.length = self._open, self._length
        workers = settings.num_workers if self._divisible else 0
        self._request = planner.Request(
            workers, settings.mode, settings.worker_init_fn, settings.worker_reset_fn
        )
        super().__init__(planner.make_plan(self._graph, self._request), settings)
        if workers != settings.num_workers:
            self._deferred.warn(
                "A pipe that cannot be replicated does not read exactly one replicable input, so the graph "
                "runs in the calling process. Move that pipe to the end of the graph."
            )
        self._ranks: ranks.Ranks | None = None
        self._number = 0  # of the unfinished epoch, or else of the next
        self._looks = 0  # the earlier ones among them that took at most the first batch
        self._position: _Position | None = None
        self._resuming = False
        self._handover: _Handover | None = None
        self._made_here: replay.CheckedReplay | None = (
            None  # if the caller's pipes make other batches of the workers'
        )

    def _replan(self, **changes: Any) -> None:
        request = dataclasses.replace(self._request, **changes)
        if request != self._request:
            self.plan, self._request = planner.make_plan(self._graph, request), request
            self._close_runner()
            self._watch_hooks()

    def _roots(self) -> list[Any]:
        return [*super()._roots(), self._caller.root]

    def update(self, settings: Settings) -> None:
        """Take arguments that were changed before the first epoch."""
        if not self.history and settings != self.settings:
            workers = settings.num_workers if self._divisible else 0
            self._replan(
                workers=workers,
                mode=settings.mode,
                init_fn=settings.worker_init_fn,
                reset_fn=settings.worker_reset_fn,
            )
            self.settings = settings
            self._watch_hooks()

    def _stop_pooling(self) -> bool:
        if self.plan.tail is None:  # the items of a dispatcher, which replicas must be sent as well
            return False
        self._replan(obstacle="the items before the sharding point cannot be pickled")
        return True

    def _shard(self) -> None:
        """The process group may come up after the loader is made."""
        if self._by_rank and (rank := ranks.current()) is not None:
            self._replan(rank=rank)

    # ---- epochs

    def start(self, generator: Any, reset_fn: bytes | None) -> None:
        self.finish_last()
        if self.settings.distributed and ranks.current() is None:
            raise RuntimeError(
                "distributed=True needs a process group. Call torch.distributed.init_process_group() before "
                "iterating, or pass distributed=False."
            )
        self._shard()
        if reset_fn is not None:
            self._replan(chained=True)
        position = self._next_position(generator)
        one_to_one = all(map(passes_on, self._caller_pipes))
        lengths = self._agree(position, one_to_one, generator)
        counted = self._number - self._looks
        epoch = Epoch(
            self._number if self.settings.hooks else counted,
            tuple(position.shared),
            tuple(position.local),
            reset_fn,
            position.offset,
            stream_number=counted,
            unchecked=position.unchecked,
        )
        epoch = self.with_hooks(epoch)
        if self.plan.rank.total > 1:  # so that any rank's state serves all
            epoch = epoch.on_rank(self.plan.rank.number)
        self._caller.prepare(epoch)
        self._handover = None
        expected = position.digest if position.rank == self.plan.rank.number else None
        self.begin(epoch, position.batches if one_to_one else 0, None, expected if one_to_one else None)
        batches = iter(self._caller.root) if self._caller_pipes else self.batches()
        self._made_here = (
            None if one_to_one else replay.CheckedReplay(batches, position.batches, expected, self._deferred)
        )
        batches = self._made_here or batches
        if lengths is not None and self._ranks is not None:
            counters, own = self.history[-1], lengths[self._request.rank.number]
            if None in lengths:
                batches = ranks.Polled(batches, self._ranks, counters)
            else:
                batches = ranks.Counted(
                    batches, own - position.batches, min(lengths) - position.batches, counters
                )
        self._handover = _Handover(self, batches, position)

    def _next_position(self, generator: Any) -> _Position:
        position, count = self._position, self.plan.rank.total
        if position is None or not self._resuming:
            self._number += position is not None
            self._looks += position is not None and position.batches <= 1 and not position.offset
            shared, local = self._seeds.draw(generator, *self._seed_counts)
            position = _Position(local if self._undivided else shared, local, count, unchecked=False)
        else:
            if position.ranks != count:
                position = self._for_other_ranks(position)
            self._seeds.resume(generator)
        self._position, self._resuming = position, False
        return position

    def _for_other_ranks(self, position: _Position) -> _Position:
        plan, count = self.plan, self.plan.rank.total
        head = plan.head.root if plan.head else None
        used = 0
        if position.batches or position.offset:
            simple = plan.tail is not None and sharding.filters(head) in ([], [head])
            if plan.tail is None or not simple or not all(map(passes_on, self._caller_pipes)):
                raise ValueError(
                    f"{checkpoint.other_count('world size', position.ranks, count)} Only a pooled plan with "
                    "one sharding_filter() resumes with another in mid-epoch."
                )
            used = position.offset + position.batches * plan.tail.batch_size * position.ranks
        return _Position(position.shared, position.local, count, used, unchecked=position.unchecked)

    def _agree(self, position: _Position, one_to_one: bool, generator: Any) -> list[Any] | None:
        """Take the first rank's seeds. Return each rank's number of batches, if they are to end together."""
        if self.plan.rank.total == 1 or not (self.settings.distributed or self._synced):
            return None
        self._ranks = self._ranks or ranks.Ranks()
        even = self.settings.distributed and self.settings.even_ranks and not self._synced
        try:
            length = self.plan.length(position.offset) if even and one_to_one else None
        except (TypeError, NotImplementedError):
            length = None
        place = self._number, position.offset, position.batches if even else 0
        seeds, places, lengths = zip(
            *self._ranks.gather(((position.shared, position.local, self._seeds.state), place, length)),
            strict=True,
        )
        if any(other != places[0] for other in places):
            where = "; ".join(f"rank {r}: epoch {p[0]}, batch {p[2]}" for r, p in enumerate(places))
            raise RuntimeError(
                f"The ranks stand at different places ({where}). Load one state on all of them."
            )
        position.shared, position.local, self._seeds.state = seeds[0]
        torchdata_compat.set_generator_state(generator, self._seeds.state)
        return list(lengths) if even else None

    def _finished(self, position: _Position) -> None:
        if position is self._position:
            self._number, self._position = self._number + 1, None

    def _open(self) -> Iterator[Any]:
        if self._handover is None:
            raise RuntimeError(
                "No epoch has been started. Iterate the loader, or call initialize_iteration()."
            )
        return self._handover

    def _length(self) -> int:
        self._shard()
        length, rank = len(self._caller.root), self._request.rank
        if rank.total > 1 and self.settings.even_ranks and all(map(passes_on, self._caller_pipes)):
            # A filter deals from the first rank on, so the last has the fewest.
            for number in range(0 if self._own_shares else rank.total - 1, rank.total):
                other = dataclasses.replace(self._request, rank=rank._replace(number=number))
                length = min(length, planner.make_plan(self._graph, other).length())
        return length

    def _release_caller(self) -> None:
        self.history[-1].local_parts["caller"] = Usage(self._caller.meter.read())
        if self._handover is not None:
            if self._made_here is not None:
                self._made_here.close()
            self._handover.batches = self.batches()  # lets the caller's pipes go, and raises if it is used
        self._caller.stop() if self.settings.between_epochs == "keep" else self._caller.release()

    def close(self) -> None:
        try:
            super().close()
        finally:
            if self._ranks is not None and not self._detached:
                self._ranks.close()
                self._ranks = None

    def each_caller_pipe(self, method: str, *, sources_first: bool) -> None:
        for pipe in reversed(self._caller_pipes) if sources_first else self._caller_pipes:
            if graph.has_method(pipe, method):
                getattr(pipe, method)()

    # ---- checkpoints

    def save(self) -> dict[str, Any]:
        over = self._position is not None and not self._resuming and lightning.has_ended_epoch()
        position = None if over or self._position is None else dataclasses.asdict(self._position)
        if position and not self._resuming:
            position["batches"] = max(0, position["batches"] - lightning.unused_batches())
            position["digest"], position["rank"] = self._digest(position["batches"]), self.plan.rank.number
        return {
            "graph": self._signature,
            "mode": self.plan.mode,
            "workers": self.plan.workers,
            "epoch": self._number + over,
            "looks": self._looks,
            "position": position,
        }

    def _digest(self, batches: int) -> int | None:
        """That of the epoch's first batches. Pipes in this process may have read a few more."""
        if self.plan.head_is_cheap and self._made_here is None:
            return None
        return (self._made_here.delivered if self._made_here else self.delivered).digest_after(batches)

    def load(self, state: dict[str, Any]) -> None:
        if state["graph"] is None:  # saved before the loader had shown the service its graph
            return
        checkpoint.require_same("graph", state["graph"], self._signature)
        position = state["position"] and _Position(**state["position"])
        if state["mode"] == "replicas" and self.settings.mode == "auto" and self.plan.tail is not None:
            self._replan(obstacle="the run that is resumed used replicas")
        problem = None
        if state["mode"] != self.plan.mode:
            problem = checkpoint.other_count("mode", state["mode"], self.plan.mode)
        elif self.plan.tail is None and max(1, state["workers"]) != max(1, self.plan.workers):
            problem = checkpoint.other_count("num_workers", state["workers"], self.plan.workers)
        if problem and position:
            raise ValueError(f"{problem} Resume with the saved value.")
        if problem:
            self._deferred.warn(f"{problem} Later epochs will differ from those of the saved run.")
        self._number, self._position, self._resuming = state["epoch"], position, position is not None
        self._looks = state.get("looks", 0)

    # ---- reports

    def _describe(self) -> str:
        self._shard()
        text, group = self.plan.describe(flow(self._caller.root)[1:]), ranks.current()
        if self.plan.rank.total > 1:
            return (
                f"{text}\nThis is share {self.plan.rank.number} of {self.plan.rank.total}, one for each rank."
            )
        if group is not None and group.total > 1:
            return (
                f"{text}\nA process group of {group.total} ranks is up, but nothing shards by rank, so each "
                "reads the whole graph. Pass distributed=True, unless each rank has data of its own."
            )
        return text


class _Handover:
    """Counts the batches that reach the consumer."""

    def __init__(self, engine: GraphEngine, batches: Iterator[Any], position: _Position) -> None:
        self._engine, self.batches, self._position = engine, batches, position
        self._ended = False

    def __iter__(self) -> _Handover:
        return self

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        try:
            batch = next(self.batches)
        except StopIteration:
            self._ended = True
            self._engine._finished(self._position)
            raise
        self._position.batches += 1
        return batch
