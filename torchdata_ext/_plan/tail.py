"""The stateless ending of a graph, which any worker can run for any item."""

from __future__ import annotations

import dataclasses
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data import DataChunk

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._plan import graph, splitting
from torchdata_ext._plan.graph import Pipe
from torchdata_ext._plan.object_scan import UserObjectScan
from torchdata_ext._plan.pipes import GETITEMS_CHUNK, PerItem
from torchdata_ext._rng import seeding
from torchdata_ext._rng.twister import Twisters
from torchdata_ext._stages.hooks import Hooks
from torchdata_ext._stages.meter import Meter, Timer
from torchdata_ext._stages.randomness import OwnedGenerators

_WIDEST_BATCH = 1 << 28
_OVERSIZE = 1 << 62  # the positions of batches that are longer than the stride start here


class Stage(NamedTuple):
    name: str
    fn: Callable[[Any], Any]
    many: Callable[[list[Any]], Sequence[Any]] | None = None

    def apply(self, value: Any) -> Any:
        return _apply([self], value, "input", value)


class StageError(Exception):
    """Says where the exception that is its cause was raised."""


@dataclasses.dataclass
class Tail:
    item_stages: list[Stage]
    batcher: str | None = None  # the batch pipe's name; without one each item is delivered alone
    batch_size: int = 1
    drop_last: bool = False
    wrapper: Callable[[list[Any]], Any] = DataChunk
    stacks: bool = False  # default collation follows the batch pipe
    batch_stages: list[Stage] = dataclasses.field(default_factory=list)
    rank: tuple[int, int] | None = None  # (index, count) at the sharding point, if there is one
    sizes_vary: bool = False  # then batch_size is only typical
    in_turn: bool = False  # batch n is made whole, by worker n modulo their count
    setup: Callable[[int], object] | None = None  # called with its number in each worker that starts
    splits_anything: bool = True  # or else workers share a batch only if its samples are plain data
    whole_because: str | None = None  # why one worker makes each batch, although the plan is pooled

    @property
    def stride(self) -> int:
        """Positions from one batch's first item to the next's."""
        return _WIDEST_BATCH if self.sizes_vary else self.batch_size

    def start_of(self, batch: int, size: int) -> int:
        """The position of a batch's first item. A sampler's batches can outgrow their first size."""
        return batch * self.stride if size <= self.stride else _OVERSIZE + batch * _WIDEST_BATCH

    def locate(self, position: int) -> tuple[int, int]:
        """The batch and the row of a position."""
        if position >= _OVERSIZE:
            return divmod(position - _OVERSIZE, _WIDEST_BATCH)
        return divmod(position, self.stride)

    @property
    def grain(self) -> int:
        """Tasks start at multiples of this row."""
        return min(self.batch_size, GETITEMS_CHUNK) if self.item_stages and self.item_stages[0].many else 1

    @property
    def only_joins(self) -> bool:
        """Whether the samples become a batch without user code."""
        return self.batcher is not None and not self.batch_stages and self.wrapper is DataChunk

    def flow(self) -> list[str]:
        middle = [self.batcher] if self.batcher else []
        middle += ["collate(default_collate)"] if self.stacks else []
        return [s.name for s in self.item_stages] + middle + [s.name for s in self.batch_stages]

    def loading(self) -> list[Any]:
        return [stage.fn for stage in self.item_stages]

    def collating(self) -> list[Any]:
        return [*(stage.fn for stage in self.batch_stages), self.wrapper]

    def roots(self) -> list[Any]:
        """All of the user's that this runs."""
        return [*self.loading(), *self.collating(), self.setup]

    def split_only_unseen(self) -> None:
        """Let several workers load one batch only where the user's code cannot tell."""
        self.splits_anything = self.batcher is None or (self.only_joins and not self.stacks)
        if self.batcher is None or self.only_joins:
            return
        if shared := splitting.shared_state(self.loading(), self.collating()):
            self.in_turn, self.whole_because = True, f"collating it can reach {shared}, and so can loading"


def split(root: Pipe) -> tuple[Pipe, Tail]:
    """Cut the longest stateless ending off ``root``. Return what is left, and the ending."""
    after: list[Stage] = []
    before: list[Stage] = []
    batcher = None
    while True:
        kind = pipes_compat.kind(root)
        stages = after if batcher is None else before
        if kind in ("map", "collate"):
            stages.insert(0, Stage(graph.name(root), pipes_compat.map_function(root)))
            root = root.datapipe
        elif isinstance(root, PerItem):
            stages.insert(0, Stage(graph.name(root), root._function(), root._many()))
            root = root.source
        elif kind == "batch" and batcher is None:
            batcher, root = root, root.datapipe
        elif kind == "prefetch" or getattr(type(root), "_prefetches", False):
            (root,) = graph.inputs(root)  # the service prefetches, within its budget
        else:
            break
    if batcher is None:
        return root, Tail(after)
    stacks = (
        bool(after) and torch_compat.is_default_collate(after[0].fn) and batcher.wrapper_class is DataChunk
    )
    return root, Tail(
        before,
        graph.name(batcher),
        batcher.batch_size,
        batcher.drop_last,
        batcher.wrapper_class,
        stacks,
        after[stacks:],
    )


def describe_item(item: Any) -> str:
    short = reprlib.Repr()
    short.maxstring = short.maxother = 200
    return short.repr(item)


class TailRunner:
    """Runs a tail. Random numbers depend on the epoch and the position alone, so any worker gets the same."""

    def __init__(self, tail: Tail, worker: int | None = None) -> None:
        """``worker`` is None in the calling process, whose generators ``owned.restore()`` puts back."""
        self.tail, self._in_caller = tail, worker is None
        if tail.setup is not None and worker is not None:
            tail.setup(worker)
        self._rescan()
        self._hooks = Hooks(self.scan)
        self.meter, self._twisters = Meter(), Twisters()
        self._many = None
        item_stages = tail.item_stages
        if item_stages and item_stages[0].many:
            self._many, item_stages = (
                self._timed([Stage(item_stages[0].name, item_stages[0].many)]),
                item_stages[1:],
            )
        # Timed in the loop itself: a call for that takes a fifth as long as a tiny sample does.
        self._item_stages = [
            (name, fn if isinstance(fn, Timer) else Timer(fn)) for name, fn, _ in self._timed(item_stages)
        ]
        joiner = (
            Stage("collate(default_collate)", torch_compat.collate)
            if tail.stacks
            else Stage(tail.batcher or "", tail.wrapper)
        )
        self._batch_stages = [
            *(self._timed([joiner]) if tail.stacks else [joiner]),
            *self._timed(tail.batch_stages),
        ]
        self._rank, self._ranks = tail.rank or (0, 1)
        self._sample_seed = self._batch_seed = self._first = 0

    def _rescan(self) -> None:
        tail, self.scan = self.tail, UserObjectScan(self.tail.roots())
        self.owned = OwnedGenerators(self.scan, tail.loading(), tail.collating(), self._in_caller)
        self.scan.let_go_of_data()

    def new_generators(self) -> list[Any]:
        """Those that the user's code has made while it loaded, and that nothing reseeds."""
        return [
            generator
            for generator in UserObjectScan(self.tail.roots()).generators
            if not self.owned.knows(generator)
        ]

    def _timed(self, stages: list[Stage]) -> list[Stage]:
        return [Stage(stage.name, self.meter.timed(stage.name, stage.fn)) for stage in stages]

    def begin(self, epoch: seeding.Epoch) -> None:
        seed = (epoch.shared if self.tail.rank else epoch.local)[0]
        self._sample_seed = seeding.mix(seed, seeding.SAMPLES)
        self._batch_seed = seeding.mix(seed, seeding.BATCHES)
        self.meter.reset()
        self._first = epoch.offset + self._rank
        seed = self._seed_globals(self._batch_seed, -1)
        self.owned.seed_all(seed)
        try:
            called = self._hooks.set_epoch(epoch.number, epoch.hooks)
        finally:
            self.owned.restore()
        if called:
            self._rescan()  # a hook may have made generators, or exchanged a dataset's parts

    def release(self) -> None:
        self._twisters = Twisters()
        self._hooks.release()

    def _seed_globals(self, stream: int, position: int) -> int:
        seed = seeding.mix(stream, self._first + position * self._ranks)
        seeding.seed_globals(seed)
        return seed

    def samples(self, items: Iterable[Any], position: int, count: int) -> Iterator[Any]:
        """Load up to ``count`` items, each as it is reached. The first has this position in the epoch."""
        if self._many is None:
            items, values = itertools.tee(items) if isinstance(items, Iterator) else (items, items)
        else:
            values = self._fetched(self._many, items := list(items), position)
        stages, owned, first = self._item_stages, self.owned, self._first + position * self._ranks
        if not stages:
            yield from values
            return
        positions = range(first, first + count * self._ranks, self._ranks)
        seeds = seeding.seeded_in_turn(self._twisters, self._sample_seed, positions)
        for item, value, seed in zip(items, values, seeds):  # noqa: B905
            if owned.any:
                owned.seed_sample(item, seed)
            for name, timer in stages:
                started = perf_counter()
                try:
                    value = timer.func(value)
                except (Exception, SystemExit) as error:
                    raise _failure(name, "item", item) from error
                timer.seconds += perf_counter() - started
            yield value

    def _fetched(self, many: list[Stage], items: list[Any], position: int) -> Iterator[Any]:
        grain = self.tail.grain
        for start in range(0, len(items), grain):
            chunk = items[start : start + grain]
            seed = self._seed_globals(~self._sample_seed, position + start)
            for item in chunk if self.owned.any else ():
                self.owned.seed_sample(item, seed)
            yield from _apply(many, chunk, "items", chunk)

    def join(self, samples: list[Any], index: int) -> Any:
        """Make batch number ``index`` of its samples."""
        tail = self.tail
        if tail.batcher is None:
            return samples[0]
        self.owned.seed_batch(self._seed_globals(self._batch_seed, index))
        return _apply(self._batch_stages, samples, "batch", index)

    def transform(self, collated: Any, index: int) -> Any:
        """As ``join``, for a batch that is collated already."""
        self.owned.seed_batch(self._seed_globals(self._batch_seed, index))
        return _apply(self._batch_stages[1:], collated, "batch", index)


def _apply(stages: list[Stage], value: Any, noun: str, subject: Any) -> Any:
    for stage in stages:
        try:
            value = stage.fn(value)
        except (Exception, SystemExit) as error:
            raise _failure(stage.name, noun, subject) from error
    return value


def _failure(stage: str, noun: str, subject: Any) -> StageError:
    return StageError(f"in {stage}, on {noun} {describe_item(subject)}")
