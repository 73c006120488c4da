"""The plan for the arguments of a torch DataLoader."""

import dataclasses
import operator
import types
import weakref
from typing import Any, cast

from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._compat.datapipe_types import IterDataPipe
from torchdata_ext._compat.pipes_compat import is_pipe
from torchdata_ext._graph import rank_shares
from torchdata_ext._pipes import coroutines, graph, multiplexers, resumable, runs, sharding
from torchdata_ext._pipes.datasets import Divided, loads_many
from torchdata_ext._plan import choice
from torchdata_ext._plan.choice import Request
from torchdata_ext._plan.lanes.plan import LanePlan
from torchdata_ext._plan.plan import TORCH_PREFETCH, Plan
from torchdata_ext._samples.stages import Stage
from torchdata_ext._samples.tail import Tail
from torchdata_ext._samples.worker_setup import WorkerSetup
from torchdata_ext._state.epoch import Rank
from torchdata_ext._streams.branch import Branch
from torchdata_ext._streams.collate import Collate

_TYPICAL_BATCH = 32


class _LoaderMethod:
    """A subclass's own method, given as its collate function. A plan that held it would hold the loader."""

    def __init__(self, method: types.MethodType) -> None:
        self._method = weakref.WeakMethod(method)  # the loader's iterator keeps it alive
        self.__name__, self._code = method.__name__, method.__func__  # for reports, and for a scan

    def __call__(self, argument: Any) -> Any:
        return cast(Any, self._method())(argument)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._method(),), 0)


def not_holding(loader: DataLoader, fn: Any) -> Any:
    return _LoaderMethod(fn) if type(fn) is types.MethodType and fn.__self__ is loader else fn


def dataset_of(loader: DataLoader) -> Any:
    return pipes_compat.unwrap_pipe(loader.dataset)


def fetches_whole_batches(loader: DataLoader) -> bool:
    """Whether each entry of the sampler goes to the dataset in one piece."""
    return not torch_compat.makes_batches(loader) or loads_many(dataset_of(loader), through_concat=False)


def require_mode(loader: DataLoader, mode: str | None) -> None:
    if mode == "pooled" and isinstance(dataset_of(loader), IterableDataset):
        raise ValueError(
            "mode='pooled' cannot run an IterableDataset, which has no indices. Use mode='auto'."
        )


def awaits(loader: DataLoader) -> bool:
    """Whether the dataset's look-up, or a map of its pipes, is an ``async def``."""
    dataset = dataset_of(loader)
    if isinstance(dataset, IterableDataset):
        return isinstance(dataset, IterDataPipe) and runs.any_awaits(dataset)
    return coroutines.has_async(dataset, torch_compat.makes_batches(loader) and fetches_whole_batches(loader))


def make_plan(loader: DataLoader, request: Request, base_seed: int, pipe_seed: int = 0) -> Plan:
    """The seeds are those of the workers' first epoch."""
    require_mode(loader, request.settings.mode)
    dataset, workers, as_torch = dataset_of(loader), loader.num_workers, not request.policy.seeds_globals
    if is_pipe(dataset) and not as_torch:
        resumable.refuse_loaded_states(dataset)
    # Torch runs the caller's own pipes, and in a worker they are a copy anyway.
    if isinstance(dataset, IterDataPipe) and not (
        as_torch and (workers or request.settings.on_error == "raise")
    ):
        dataset = graph.clone(dataset)
    collate_fn, init_fn = not_holding(loader, loader.collate_fn), not_holding(loader, loader.worker_init_fn)
    if as_torch:
        init_fn = torch_compat.with_pipe_sharding(dataset, init_fn, request.rank.total, request.rank.number)
    copies = request.settings.num_shards or workers
    setup = WorkerSetup(dataset, copies, base_seed, init_fn, not workers, pipe_seed) if copies else None
    collate = Stage(f"collate({graph.function_name(collate_fn)})", torch_compat.without_dev_shm(collate_fn))
    make = _of_stream if isinstance(dataset, IterableDataset) else _of_indexed
    plan = make(loader, dataset, collate, setup, request)
    plan.survives_errors = True
    if workers and not (request.settings.is_declared or request.settings.num_shards):
        plan.read_ahead_as_torch(loader.prefetch_factor or TORCH_PREFETCH)
    return choice.completed(plan, request)


def _name_of_sampler(loader: DataLoader) -> str:
    given_in_batches = torch_compat.makes_batches(loader) and not loader.batch_size
    return type(loader.batch_sampler if given_in_batches else loader.sampler).__name__


def _of_indexed(
    loader: DataLoader, dataset: Any, collate: Stage, setup: WorkerSetup | None, request: Request
) -> Plan:
    if request.settings.num_shards is not None:
        raise ValueError(
            f"num_shards is for streams, and {type(dataset).__name__} is a map-style dataset, whose "
            "batches do not depend on the number of workers anyway. Leave num_shards out."
        )
    tail = dataclasses.replace(_tail(loader, dataset, collate), setup=setup)
    tail.spare_items = _all_indices(loader) if request.settings.on_error == "replace" else None
    plan = choice.with_tail(tail, [dataset], "any worker can load any index", request)
    plan.sampler, plan.in_order = _name_of_sampler(loader), getattr(loader, "in_order", True)
    return plan


def _of_stream(
    loader: DataLoader, dataset: Any, collate: Stage, setup: WorkerSetup | None, request: Request
) -> Plan:
    workers, rank = loader.num_workers, Rank()
    deals = request.settings.num_shards and request.settings.distributed
    is_borrowed = not workers and dataset is dataset_of(loader) and isinstance(dataset, IterDataPipe)
    if not isinstance(dataset, IterDataPipe):
        dataset = Divided(dataset)
        dataset.opens_at_once = not (workers or request.policy.seeds_globals)
    elif request.policy.seeds_globals:
        if any(map(graph.is_sharding_point, graph.pipes(dataset))) and not deals:
            dataset, rank = rank_shares.by_rank(dataset, request.rank), request.rank
        multiplexers.take_over(dataset, seeded_too=False)
        dataset = sharding.free_streams_as_torch(dataset)
    root = Collate(dataset, loader.batch_size, loader.drop_last, collate)
    replica = Branch(
        root, max(1, workers), rank=rank, setup=setup, survives_errors=True, is_borrowed=is_borrowed
    )
    if request.settings.num_shards is not None:
        plan = choice.in_shards(replica, request if deals else dataclasses.replace(request, rank=Rank()))
        plan.rank = request.rank if deals else rank
        return plan
    reason = "each worker iterates the dataset"
    return LanePlan(reason=reason, workers=workers, job=replica, rank=rank, mode="replicas")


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
