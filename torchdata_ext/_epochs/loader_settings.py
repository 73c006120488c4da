"""The settings for a torch-style loader: its own arguments, and the options that torch's lacks."""

from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._engine.settings import Settings

OPTIONS: dict[str, Any] = {  # with their defaults
    "memory_budget": "auto",
    "prefetch_batches": "auto",
    "between_epochs": None,
    "worker_memory_limit": "auto",
    "mode": "auto",
    "max_restarts": 3,
    "hooks": None,
    "device": None,
    "num_shards": None,
    "distributed": False,
    "even_ranks": True,
    "on_error": "raise",
    "max_errors": 100,
    "concurrency": None,
}


def checked(loader: DataLoader, options: dict[str, Any], prefetch_factor: int | None) -> Settings:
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
    if settings.mode == "torch":
        _refuse_what_torch_cannot_do(settings, loader.persistent_workers)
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


def _refuse_what_torch_cannot_do(settings: Settings, persistent: bool) -> None:
    if settings.auto_workers:
        raise ValueError(
            "num_workers='auto' conflicts with mode='torch', whose batches depend on the number of workers. "
            "Give num_workers a number, or leave mode out; a stream then needs num_shards."
        )
    if settings.hooks:
        raise ValueError("hooks=True conflicts with mode='torch', which calls no hooks. Give one of them.")
    if settings.on_error != "raise":
        raise ValueError(
            f"on_error={settings.on_error!r} conflicts with mode='torch', which gives torch's batches and "
            "errors. Give one of them."
        )
    if settings.concurrency is not None:
        raise ValueError(
            f"concurrency={settings.concurrency} conflicts with mode='torch', whose samples draw from the "
            "global generators one after another. Pass mode='auto'."
        )
    if settings.between_epochs == "prefetch":
        raise ValueError(
            "between_epochs='prefetch' conflicts with mode='torch', whose workers cannot take back a "
            "wrong guess. Give one of them."
        )
    if settings.num_workers and settings.keeps_workers != bool(persistent):
        raise ValueError(
            f"between_epochs={settings.between_epochs!r} conflicts with persistent_workers="
            f"{persistent!r}, which decides the batches under mode='torch'. Make them agree."
        )
