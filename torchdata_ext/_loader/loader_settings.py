"""The settings for a torch-style loader: its own arguments, and the options that torch's lacks."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from torchdata_ext._engine import executors
from torchdata_ext._engine.settings import NAMES, Settings, count
from torchdata_ext._loader import torch_loader

_OF_TORCH = "num_workers", "multiprocessing_context", "pin_memory", "timeout", "worker_init_fn"
_ONLY_FOR_GRAPHS = ("worker_reset_fn",)

# Every other setting, with its default. ``between_epochs`` by default follows ``persistent_workers``.
OPTIONS: dict[str, Any] = {
    name: getattr(Settings, name) for name in NAMES if name not in _OF_TORCH + _ONLY_FOR_GRAPHS
} | {"between_epochs": None}


def checked(
    loader: DataLoader,
    options: dict[str, Any],
    prefetch_factor: int | None,
    inherited_mode: str | None = None,
) -> Settings:
    if options["between_epochs"] is None:
        restarts = loader.num_workers and not loader.persistent_workers
        options = {**options, "between_epochs": "restart" if restarts else "release"}
    settings = Settings(
        num_workers=loader.num_workers,
        multiprocessing_context=loader.multiprocessing_context,
        pin_memory=bool(loader.pin_memory),
        timeout=loader.timeout or None,
        **options,
    )
    if (
        settings.mode == "torch"
        and settings.num_workers
        and settings.keeps_workers != bool(loader.persistent_workers)
    ):
        raise ValueError(
            f"between_epochs={settings.between_epochs!r} conflicts with persistent_workers="
            f"{loader.persistent_workers!r}, which decides the batches under mode='torch'. Make them agree."
        )
    if settings.executor is not None and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            f"{executors.name_of(settings.executor)} cannot run an IterableDataset, since a stream has no "
            "indices for any process to load. Use a map-style dataset, or leave executor out."
        )
    if settings.mode is None and torch_loader.awaits(loader):
        settings.select_auto("An async def")
    settings.inherit(inherited_mode)
    if settings.distributed and settings.num_shards is None:
        raise ValueError(
            "distributed=True deals a stream's shards to the ranks, so it needs num_shards. "
            "For a map-style dataset, use a DistributedSampler."
        )
    if prefetch_factor is not None:
        if settings.fixed_prefetch() is not None:
            raise ValueError(
                f"prefetch_batches={settings.prefetch_batches!r} conflicts with prefetch_factor="
                f"{prefetch_factor!r}, which sets the same limit for each worker. Give one of them."
            )
        count(prefetch_factor, "prefetch_factor", 0)
        settings.prefetch_batches = max(1, prefetch_factor * loader.num_workers)
        settings.prefetch_each = prefetch_factor
    return settings


def seeds_as_torch(settings: Settings) -> bool:
    return settings.policy(for_graphs=False).as_torch
