"""The settings for a torch-style loader: its own arguments, and the options that torch's lacks."""

from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._engine.settings import Settings
from torchdata_ext._plan import torch_loader
from torchdata_ext._rng.seeding import Seeding

OPTIONS: dict[str, Any] = {  # with their defaults
    "memory_budget": "auto",
    "prefetch_batches": "auto",
    "between_epochs": None,
    "worker_memory_limit": "auto",
    "mode": None,
    "max_restarts": 3,
    "hooks": None,
    "device": None,
    "num_shards": None,
    "distributed": False,
    "even_ranks": True,
    "on_error": "raise",
    "max_errors": 100,
    "concurrency": None,
    "exact_resume": True,
}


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
        settings.prefetch_batches = max(1, prefetch_factor * loader.num_workers)
        settings.prefetch_each = prefetch_factor
    return settings


def seeds_as_torch(settings: Settings) -> bool:
    return settings.policy(for_graphs=False).seeding is Seeding.TORCH
