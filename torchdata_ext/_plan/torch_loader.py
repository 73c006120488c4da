"""The plan for the arguments of a torch DataLoader."""

import dataclasses
import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._plan import graph, pipes, resumable, sharding
from torchdata_ext._plan.concurrent import choice
from torchdata_ext._plan.datasets import Divided, loads_many
from torchdata_ext._plan.parts import Branch, Rank, SamplerHead, TorchFetcher, WorkerSetup
from torchdata_ext._plan.pipes import PerItem
from torchdata_ext._plan.plan import Plan, PooledPlan, ReplicaPlan, TorchPlan
from torchdata_ext._plan.planner import Request, allow_resizing, in_shards, survive_failures
from torchdata_ext._plan.tail import Stage, Tail

_TYPICAL_BATCH = 32


class _Collate(PerItem):
    """The pipe that ends the replica of an ``IterableDataset``: it batches and collates as torch does."""

    _makes_no_samples = True

    def __init__(self, source: IterDataPipe, size: int | None, drop_last: bool, stage: Stage) -> None:
        super().__init__(source)
        self.size, self.drop_last, self.stage = size, drop_last, stage

    def _function(self) -> Callable[[Any], Any]:
        return self.stage.apply

    def __iter__(self) -> Iterator[Any]:
        return self._over(self.source.items() if type(self.source) is Divided else iter(self.source), deque())

    def _over(self, items: Iterator[Any], ready: deque[Any]) -> Iterator[Any]:
        batches = pipes.groups(items, self.size, self.drop_last) if self.size else items
        return map(self._timed or self._function(), batches)

    def _describe(self) -> str:
        return f"batch({self.size}), {self.stage.name}" if self.size else self.stage.name


class _LoaderMethod:
    """A subclass's own method, given as its collate function. A plan that held it would hold the loader."""

    def __init__(self, method: types.MethodType) -> None:
        self._method = weakref.WeakMethod(method)  # the loader's iterator keeps it alive
        self.__name__, self._code = method.__name__, method.__func__  # for reports, and for a scan

    def __call__(self, argument: Any) -> Any:
        return cast(Any, self._method())(argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._method(),), 0)


def _not_holding(loader: DataLoader, fn: Any) -> Any:
    return _LoaderMethod(fn) if type(fn) is types.MethodType and fn.__self__ is loader else fn


def dataset_of(loader: DataLoader) -> Any:
    return pipes_compat.unwrap_pipe(loader.dataset)


def fetches_whole_batches(loader: DataLoader) -> bool:
    """Whether each entry of the sampler goes to the dataset in one piece."""
    return not torch_compat.makes_batches(loader) or loads_many(dataset_of(loader), through_concat=False)


def require_mode(loader: DataLoader, mode: str) -> None:
    if mode == "pooled" and isinstance(dataset_of(loader), IterableDataset):
        raise ValueError(
            "mode='pooled' cannot run an IterableDataset, which has no indices. Use mode='auto'."
        )


def make_plan(loader: DataLoader, request: Request, base_seed: int) -> Plan:
    require_mode(loader, request.mode)
    if request.mode != "torch" and graph.is_pipe(loader.dataset):
        resumable.refuse_loaded_states(loader.dataset)
    plan = (
        _torch_plan(loader, request.rank)
        if request.mode == "torch"
        else _own_plan(loader, request, base_seed)
    )
    choice.add_to(plan, request.concurrency, request.budget_bytes)
    plan.in_order = isinstance(loader.dataset, IterableDataset) or getattr(loader, "in_order", True)
    plan.survives_errors = True
    survive_failures(plan, request)
    return allow_resizing(plan, request)


def _head(loader: DataLoader) -> SamplerHead:
    given_in_batches = torch_compat.makes_batches(loader) and not loader.batch_size
    return SamplerHead(type(loader.batch_sampler if given_in_batches else loader.sampler).__name__)


def _torch_plan(loader: DataLoader, rank: Rank) -> TorchPlan:
    dataset, batches = loader.dataset, torch_compat.makes_batches(loader)
    collate_fn, init_fn = _not_holding(loader, loader.collate_fn), _not_holding(loader, loader.worker_init_fn)
    init_fn = torch_compat.with_pipe_sharding(dataset, init_fn, rank.total, rank.number)
    fetcher = TorchFetcher(dataset, batches, collate_fn, loader.drop_last, init_fn, loader.persistent_workers)
    reason, head = "mode='torch' asks for torch's own batches", None if fetcher.is_stream else _head(loader)
    return TorchPlan(reason=reason, workers=loader.num_workers, head=head, fetcher=fetcher)


def _own_plan(loader: DataLoader, request: Request, base_seed: int) -> Plan:
    mode, rank, deals = request.mode, request.rank, request.num_shards and request.deals_shards
    dataset, workers, fn = dataset_of(loader), loader.num_workers, loader.collate_fn
    dataset = graph.clone(dataset) if isinstance(dataset, IterDataPipe) else dataset
    copies = request.num_shards or workers
    setup = WorkerSetup(dataset, copies, base_seed, loader.worker_init_fn, not workers) if copies else None
    collate = Stage(f"collate({graph.function_name(fn)})", torch_compat.without_dev_shm(fn))
    if not isinstance(dataset, IterableDataset):
        if request.num_shards is not None:
            raise ValueError(
                f"num_shards is for streams, and {type(dataset).__name__} is a map-style dataset, whose "
                "batches do not depend on the number of workers anyway. Leave num_shards out."
            )
        tail = dataclasses.replace(_tail(loader, dataset, collate), setup=setup, in_turn=mode == "replicas")
        tail.on_error = request.on_error
        tail.spare_items = _all_indices(loader) if request.on_error == "replace" else None
        reason = "mode='replicas' asks for it" if tail.in_turn else "any worker can load any index"
        if mode == "auto" and workers:
            tail.split_only_if_safe()
        if mode != "pooled":
            tail.keep_state_of([dataset])
        return PooledPlan(reason=reason, workers=workers, head=_head(loader), tail=tail)
    if not isinstance(dataset, IterDataPipe):
        dataset, rank = Divided(dataset), Rank()
    elif any(map(graph.is_sharding_point, graph.pipes(dataset))) and not deals:
        dataset = sharding.by_rank(dataset, rank)
    else:
        rank = Rank()
    root = _Collate(sharding.free_streams_as_torch(dataset), loader.batch_size, loader.drop_last, collate)
    replica = Branch(root, max(1, workers), rank=rank, setup=setup, survives_errors=True)
    if request.num_shards is not None:
        plan = in_shards(replica, request if deals else dataclasses.replace(request, rank=Rank()))
        plan.rank = request.rank if deals else rank
        return plan
    return ReplicaPlan(reason="each worker iterates the dataset", workers=workers, replica=replica, rank=rank)


def _all_indices(loader: DataLoader) -> Any:
    """The indices that the sampler may give, if they are known. Any other might be meant for validation."""
    sampler = torch_compat.index_sampler(loader)
    if torch_compat.makes_batches(loader):
        sampler = sampler.sampler if type(sampler) is data.BatchSampler else None
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if type(sampler) is data.DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    return sampler if type(sampler) in (list, tuple, range) else None


def _tail(loader: DataLoader, dataset: Any, collate: Stage) -> Tail:
    name = type(dataset).__name__
    if torch_compat.makes_batches(loader) and fetches_whole_batches(loader):
        return Tail([Stage(f"{name}.__getitems__", dataset.__getitems__), collate], takes_batches=True)
    look_up = Stage(f"{name}[index]", dataset.__getitem__)
    if not torch_compat.makes_batches(loader):
        return Tail([look_up, collate])
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    size = size if type(size) is int and size > 0 else _TYPICAL_BATCH
    tail = Tail([look_up], f"batch({loader.batch_size or 'as sampled'})", size)
    tail.sizes_vary = loader.batch_size is None
    if collate.fn is torch_compat.collate:
        tail.stacks = True
    else:
        tail.wrapper, tail.batch_stages = list, [collate]
    return tail
