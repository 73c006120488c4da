"""The plan for the arguments of a torch DataLoader."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._plan import branch, graph, sharding
from torchdata_ext._plan.datasets import Divided, loads_many
from torchdata_ext._plan.pipes import PerItem
from torchdata_ext._plan.plan import Plan
from torchdata_ext._plan.tail import Stage, Tail
from torchdata_ext._plan.torch_fetching import TorchFetcher
from torchdata_ext._rng import seeding
from torchdata_ext._rng.generators import GLOBALS

_TYPICAL_BATCH = 32


@dataclasses.dataclass
class WorkerSetup:
    """What torch does in a worker that starts."""

    dataset: Any
    workers: int
    base_seed: int
    init_fn: Callable[[int], Any] | None

    def __call__(self, worker: int) -> list[Any]:
        """Return the global generators that ``worker_init_fn`` has seeded."""
        seed = self.base_seed + worker
        seeding.seed_globals(seeding.mix(self.base_seed, worker))
        torch.default_generator.manual_seed(seed)
        torch_compat.set_worker_info(torch_compat.make_worker_info(worker, self.workers, seed, self.dataset))
        torch_compat.collate_privately()
        if self.init_fn is None:
            return []
        before = seeding.StreamGenerators(GLOBALS).salts
        self.init_fn(worker)
        after = seeding.StreamGenerators(GLOBALS).salts
        return [g for g, old, new in zip(GLOBALS, before, after, strict=True) if old != new]


class _Collate(PerItem):
    def __init__(self, source: IterDataPipe, size: int | None, drop_last: bool, stage: Stage) -> None:
        super().__init__(source)
        self.size, self.drop_last, self.stage = size, drop_last, stage

    def _function(self) -> Callable[[Any], Any]:
        return self.stage.apply

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.source)
        return map(
            self._timed or self._function(),
            branch.groups(items, self.size, self.drop_last) if self.size else items,
        )

    def _describe(self) -> str:
        return f"batch({self.size}), {self.stage.name}" if self.size else self.stage.name


def dataset_of(loader: DataLoader) -> Any:
    return pipes_compat.unwrap_pipe(loader.dataset)


def fetches_whole_batches(loader: DataLoader) -> bool:
    """Whether each entry of the sampler goes to the dataset in one piece."""
    return not torch_compat.makes_batches(loader) or loads_many(dataset_of(loader), through_concat=False)


def make_plan(loader: DataLoader, mode: str, base_seed: int, rank: sharding.Rank) -> Plan:
    if mode == "torch":
        fetching = TorchFetcher.of(loader, rank.total, rank.number)
        plan = Plan("mode='torch' asks for torch's own batches", loader.num_workers, fetching=fetching)
    else:
        plan = _own_plan(loader, mode, base_seed, rank)
    if not isinstance(loader.dataset, IterableDataset):
        sampler = (
            loader.sampler
            if loader.batch_size or not torch_compat.makes_batches(loader)
            else loader.batch_sampler
        )
        plan.source, plan.in_order = type(sampler).__name__, getattr(loader, "in_order", True)
    plan.survives_errors = True
    return plan


def _own_plan(loader: DataLoader, mode: str, base_seed: int, rank: sharding.Rank) -> Plan:
    dataset, workers, fn = dataset_of(loader), loader.num_workers, loader.collate_fn
    dataset = graph.clone(dataset) if isinstance(dataset, IterDataPipe) else dataset
    setup = WorkerSetup(dataset, workers, base_seed, loader.worker_init_fn) if workers else None
    collate = Stage(f"collate({graph.function_name(fn)})", torch_compat.without_dev_shm(fn))
    if not isinstance(dataset, IterableDataset):
        tail = dataclasses.replace(_tail(loader, dataset, collate), setup=setup, in_turn=mode == "replicas")
        reason = "mode='replicas' asks for it" if tail.in_turn else "any worker can load any index"
        if mode == "auto" and workers:
            tail.split_only_unseen()
        return Plan(reason, workers, tail=tail)
    if mode == "pooled":
        raise ValueError(
            "mode='pooled' cannot run an IterableDataset, which has no indices. Use mode='auto'."
        )
    if not isinstance(dataset, IterDataPipe):
        dataset, rank = Divided(dataset), sharding.Rank()
    elif any(map(graph.is_sharding_point, graph.pipes(dataset))):
        dataset = sharding.by_rank(dataset, rank)
    else:
        rank = sharding.Rank()
    dataset = sharding.free_streams_as_torch(dataset)
    root = _Collate(dataset, loader.batch_size, loader.drop_last, collate)
    replica = branch.Branch(root, max(1, workers), rank=rank, setup=setup, survives_errors=True)
    return Plan("each worker iterates the dataset", workers, replica=replica, rank=rank)


def _tail(loader: DataLoader, dataset: Any, collate: Stage) -> Tail:
    name = type(dataset).__name__
    if not torch_compat.makes_batches(loader):
        return Tail([Stage(f"{name}[index]", dataset.__getitem__), collate])
    if fetches_whole_batches(loader):
        return Tail([Stage(f"{name}.__getitems__", dataset.__getitems__), collate])
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    size = size if type(size) is int and size > 0 else _TYPICAL_BATCH
    tail = Tail(
        [Stage(f"{name}[index]", dataset.__getitem__)], f"batch({loader.batch_size or 'as sampled'})", size
    )
    tail.sizes_vary = loader.batch_size is None
    if collate.fn is torch_compat.collate:
        tail.stacks = True
    else:
        tail.wrapper, tail.batch_stages = list, [collate]
    return tail
