"""How a loader was set up, so that advice names only what its user has and can change."""

import dataclasses
from typing import Literal

from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import ranks
from torchdata_ext._loader import torch_loader
from torchdata_ext._loader.loader_settings import seeds_as_torch
from torchdata_ext._pipes import graph, runs
from torchdata_ext._plan.plan import Plan
from torchdata_ext._state.snapshots import has_state


@dataclasses.dataclass(frozen=True)
class LoaderTraits:
    """Plain data about one loader, which holds none of the user's objects. A log may keep it."""

    # "installed" is torch's own loader under ``install()``, which takes our options.
    front: Literal["service", "DataLoader", "installed"] = "service"
    data: Literal["pipe", "indexed", "stream"] = "pipe"
    mode: str | None = None  # the plan's
    keeps_workers: bool = True
    asks_for_restarts: bool = False  # it was given between_epochs="restart"
    refuses_workers: bool = False  # a pipe in the graph keeps it in the calling process
    fixed_depth: int | None = None
    has_prefetch_factor: bool = False  # that argument has fixed the depth
    cacheable: frozenset[str] = frozenset()  # the map that gets the same items in every epoch
    num_shards: int | None = None
    shard_ranks: int = 1  # the ranks among which those shards are dealt
    auto_workers: bool = False
    concurrency: int | None = None
    overlappable: tuple[str, ...] = ()  # how the names of the stages begin that ``concurrency`` reaches

    @property
    def workers_read_streams(self) -> bool:
        return self.data != "indexed" and self.mode in ("replicas", "torch")


def of_loader(loader: DataLoader, settings: Settings, is_ours: bool) -> LoaderTraits:
    dataset = torch_loader.dataset_of(loader)
    is_stream, depth = isinstance(dataset, IterableDataset), settings.fixed_prefetch()
    told_to_restart = loader.persistent_workers or (
        is_ours and vars(loader).get("between_epochs") == "restart"
    )
    by_factor = depth == (loader.prefetch_factor or 0) * loader.num_workers and (
        is_ours or loader.prefetch_factor != 2  # install() takes torch's default for "auto"
    )
    rank = ranks.current() if settings.distributed else None
    return LoaderTraits(
        "DataLoader" if is_ours else "installed",
        "pipe" if isinstance(dataset, IterDataPipe) else "stream" if is_stream else "indexed",
        "torch" if seeds_as_torch(settings) else "replicas" if is_stream else "pooled",
        settings.keeps_workers,
        asks_for_restarts=settings.between_epochs == "restart" and bool(told_to_restart),
        fixed_depth=depth,
        has_prefetch_factor=by_factor,
        num_shards=settings.num_shards,
        shard_ranks=rank.total if rank else 1,
        auto_workers=settings.auto_workers,
        concurrency=settings.concurrency,
        overlappable=_maps_of(dataset) if is_stream else () if has_state(dataset) else ("",),
    )


def of_service(plan: Plan, settings: Settings) -> LoaderTraits:
    return LoaderTraits(
        mode=plan.mode,
        keeps_workers=settings.keeps_workers,
        asks_for_restarts=settings.between_epochs == "restart",
        refuses_workers=bool(settings.num_workers and not (plan.workers or plan.remote_calls)),
        fixed_depth=settings.fixed_prefetch(),
        cacheable=_cacheable(plan),
        num_shards=plan.num_shards,
        shard_ranks=plan.num_shards // len(plan.shards) if plan.num_shards else 1,
        auto_workers=settings.auto_workers,
        concurrency=settings.concurrency,
        overlappable=_overlappable(plan),
    )


def _maps_of(root: object) -> tuple[str, ...]:
    found = runs.find(root, True) if isinstance(root, IterDataPipe) else []
    return tuple(graph.name(pipe) for run in found for pipe in run)


def _overlappable(plan: Plan) -> tuple[str, ...]:
    if plan.tail is not None:
        return () if plan.tail.stateful else tuple(stage.name for stage in plan.tail.item_stages)
    return _maps_of(plan.replica.root) if plan.replica else ()


def _cacheable(plan: Plan) -> frozenset[str]:
    """After any other head, or after another map, a map may get new items in each epoch."""
    stages = plan.tail.item_stages if plan.tail and plan.head and plan.head.is_cheap else []
    return frozenset([stage.name for stage in stages if stage.name.startswith("map(")][:1])
