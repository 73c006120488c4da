"""How a loader was set up, so that advice names only what its user has and can change."""

import dataclasses
from typing import Any, Literal

from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from torchdata_ext._compat import datasets_compat, pipes_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._engine.settings import Settings
from torchdata_ext._epochs import ranks
from torchdata_ext._loader import torch_loader
from torchdata_ext._loader.loader_settings import seeds_as_torch
from torchdata_ext._objects.object_scan import has_hook, in_library
from torchdata_ext._pipes import graph, runs
from torchdata_ext._pipes.indices import Permutation
from torchdata_ext._plan.plan import Plan
from torchdata_ext._rng.blocks import Blocks
from torchdata_ext._state.snapshots import has_state
from torchdata_ext._transport.attributes import attributes

_SHUFFLING = RandomSampler, SubsetRandomSampler, WeightedRandomSampler

# The last three run under ``install()``, which takes our options for them: torch's own loader, a DataLoader2
# with one of torchdata's services, and one with no service.
Front = Literal["service", "DataLoader", "installed", "stock", "unserviced"]


@dataclasses.dataclass(frozen=True)
class LoaderTraits:
    """Plain data about one loader, which holds none of the user's objects. A log may keep it."""

    front: Front = "service"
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
    has_executor: bool = False
    may_be_remote: bool = False  # an executor could run it, since its items can be indexed
    keeps_faults: bool = False  # it runs under ``mode="torch"``
    shuffler: str | None = None  # the name of what should give each epoch another order
    sampler_path: str | None = None  # an expression for that, if it has a ``set_epoch``
    window: int | None = None  # that shuffle's, if it is one of blocks
    shuffles_indices: bool = False  # it is a plain one of all indices, which a block shuffle can replace
    with_set_epoch: str | None = None  # the name of a dataset that has one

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
        asks_for_restarts=settings.between_epochs == "restart" and bool(told_to_restart),
        has_prefetch_factor=by_factor,
        num_shards=settings.num_shards,
        shard_ranks=rank.total if rank else 1,
        overlappable=_maps_of(dataset) if is_stream else () if has_state(dataset) else ("",),
        may_be_remote=not (is_stream or has_state(dataset)),
        **_of_settings(settings),
        **_what_varies(loader, dataset),
    )


def _of_settings(settings: Settings) -> dict[str, Any]:
    return {
        "keeps_workers": settings.keeps_workers,
        "fixed_depth": settings.fixed_prefetch(),
        "auto_workers": settings.auto_workers,
        "concurrency": settings.concurrency,
        "keeps_faults": settings.mode == "torch",
        "has_executor": settings.executor is not None,
    }


def _what_varies(loader: DataLoader, dataset: Any) -> dict[str, Any]:
    if isinstance(dataset, IterDataPipe):
        return shuffle_in([dataset])
    hubs = datasets_compat.streams_in(dataset) if isinstance(dataset, IterableDataset) else []
    # Every stream of Hugging Face's has a ``set_epoch``, which only a shuffle heeds.
    is_heeded = not hubs or any(map(datasets_compat.shuffles_in_a_buffer, hubs))
    found = {"with_set_epoch": type(dataset).__name__} if is_heeded and has_hook(dataset, "set_epoch") else {}
    batcher = loader.batch_sampler
    inner = attributes(batcher).get("sampler")
    samplers = {"sampler": loader.sampler, "batch_sampler": batcher, "batch_sampler.sampler": inner}
    for path, sampler in samplers.items():
        has_epochs, window = has_hook(sampler, "set_epoch"), _window_of(sampler)
        is_users = not in_library(type(sampler).__module__)  # a trainer's wrapper always has a ``set_epoch``
        may_shuffle = isinstance(sampler, _SHUFFLING) or window is not None or (has_epochs and is_users)
        if attributes(sampler).get("shuffle", may_shuffle) is True:
            return found | {
                "shuffler": type(sampler).__name__,
                "sampler_path": f"loader.{path}" if has_epochs else None,
                "window": window,
                "shuffles_indices": type(sampler) in (RandomSampler, DistributedSampler),
            }
    return found


def shuffle_in(roots: list[Any]) -> dict[str, Any]:
    pipes = [pipe for root in roots for pipe in graph.pipes(root) if graph.has_method(pipe, "set_shuffle")]
    for pipe in filter(pipes_compat.is_shuffling, pipes):
        of_indices = type(pipe) is Permutation
        return {"shuffler": graph.name(pipe), "window": _window_of(pipe), "shuffles_indices": of_indices}
    return {}


def _window_of(shuffle: object) -> int | None:
    return next((value.window for value in attributes(shuffle).values() if type(value) is Blocks), None)


def of_service(plan: Plan, settings: Settings) -> LoaderTraits:
    return LoaderTraits(
        mode=plan.mode,
        asks_for_restarts=settings.between_epochs == "restart",
        refuses_workers=bool(settings.num_workers and not (plan.workers or plan.remote_calls)),
        cacheable=_cacheable(plan),
        num_shards=plan.num_shards,
        shard_ranks=plan.num_shards // len(plan.shards) if plan.num_shards else 1,
        overlappable=_overlappable(plan),
        may_be_remote=bool(plan.tail and not plan.tail.stateful and plan.head and plan.head.is_cheap),
        **_of_settings(settings),
        **shuffle_in([branch.root for branch in plan.branches]),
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
