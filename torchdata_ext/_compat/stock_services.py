"""Torchdata's own reading services and loader: which is which, and their private fields.

Nothing here imports torchdata. Call it only once the program has.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

MULTIPROCESSING, IN_PROCESS = "MultiProcessingReadingService", "InProcessReadingService"
DISTRIBUTED, SEQUENTIAL = "DistributedReadingService", "SequentialReadingService"
METHODS = (
    "initialize",
    "initialize_iteration",
    "finalize_iteration",
    "finalize",
    "_pause",
    "_resume",
    "_limit",
)
_OF_WORKERS = "num_workers", "multiprocessing_context", "worker_init_fn", "worker_reset_fn"


def loader_class() -> type | None:
    """``DataLoader2``, once it is defined."""
    return getattr(sys.modules.get("torchdata.dataloader2.dataloader2"), "DataLoader2", None)


def _service_class(name: str) -> Any:
    return getattr(sys.modules["torchdata.dataloader2.reading_service"], name, None)


def without_workers() -> Any:
    """A new service. Torchdata 0.6.1 has only the second of these."""
    return (_service_class(IN_PROCESS) or _service_class(MULTIPROCESSING))()


def kind(service: object) -> str | None:
    """The name of torchdata's class whose behaviour this service has. A subclass may override none of it."""
    for name in (MULTIPROCESSING, IN_PROCESS, DISTRIBUTED, SEQUENTIAL):
        if (cls := _service_class(name)) is not None and isinstance(service, cls):
            own = (getattr(getattr(service, method, None), "__func__", None) for method in METHODS)
            return name if list(own) == [getattr(cls, method, None) for method in METHODS] else None
    return None


def chain_of(service: Any) -> list[Any]:
    """The services that do the work, in their order."""
    if kind(service) == SEQUENTIAL:
        return [one for inner in service.reading_services for one in chain_of(inner)]
    return [] if service is None else [service]


def arguments_of(service: Any) -> dict[str, Any]:
    """Those of a service that loads, under the names that ``MultiProcessingReadingService`` has for them."""
    if kind(service) == IN_PROCESS:  # it takes a ``reset_fn``, and never calls it
        return {"num_workers": 0, "worker_init_fn": service._init_fn}
    return {
        name: getattr(service, name) for name in (*_OF_WORKERS, "worker_prefetch_cnt", "main_prefetch_cnt")
    }


def begins_an_epoch(loader: Any) -> bool:
    """Whether ``iter(loader)`` would. It goes on with an epoch from which nothing has been taken."""
    return loader._reset_iter and loader.datapipe is not None and not loader._terminated


def has_started_its_service(loader: Any) -> bool:
    return loader._adapted


def wrap_batches(loader: Any, wrap: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Have the epoch that has just begun read ``wrap(its batches)``."""
    loader._datapipe_iter = wrap(loader._datapipe_iter)
