"""Makes torchdata's ``DataLoader2`` iterate on this engine, for as long as any ``install()`` is in force.

The loader keeps its reading service, so its type, its attributes and the loader's ``state_dict()`` stay as
they were. Only the methods of that one object become those of a service of ours, from its start to its end.
"""

import dataclasses
import functools
import importlib
from collections.abc import Iterator
from typing import Any

from torchdata_ext._compat import patches, stock_services
from torchdata_ext._compat.stock_services import DISTRIBUTED, MULTIPROCESSING
from torchdata_ext._engine.settings import Settings
from torchdata_ext._graph.planner import STOCK_PREFETCH
from torchdata_ext._integrations import in_place, loader_log, loader_traits
from torchdata_ext._integrations.loader_log import Attachment

_PREFETCH_COUNTS = "worker_prefetch_cnt", "main_prefetch_cnt"


def apply() -> None:
    patches.TORCHDATA_LOADER.apply(init=_init, iterate=_iterate)


def _our_service() -> Any:
    """Importing it imports torchdata, which takes seconds, and which may not be installed."""
    return importlib.import_module("torchdata_ext").MemoryAwareReadingService


def _init(original: Any, loader: Any, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    if loader_log.latest():
        Attachment.of(loader)


def _iterate(original: Any, loader: Any) -> Any:
    if (log := loader_log.latest()) is None or not stock_services.begins_an_epoch(loader):
        return original(loader)
    options = {**log.options, "between_epochs": log.options["between_epochs"] or "release"}
    attached, as_stock = Attachment.of(loader), options["mode"] == "torch"
    if loader.reading_service is None and not as_stock:  # the other modes need a plan
        loader.reading_service, attached.front = stock_services.without_workers(), "unserviced"
    chain = stock_services.chain_of(loader.reading_service)
    if _runs_on_ours(chain):
        return original(loader)
    attached.left_to_torch = attached.left_to_torch or _obstacle(chain, as_stock)
    if attached.left_to_torch is None and as_stock and not _workers_of(chain):
        return _iterate_in_place(original, loader, Settings(**options), bool(chain))
    if attached.left_to_torch is None and stock_services.has_started_its_service(loader):
        attached.left_to_torch = "Its reading service was started before install()."
    if attached.left_to_torch is None:
        vars(chain[-1])["initialize"] = functools.partial(_take_over, chain[-1], attached, options)
    try:
        return original(loader)
    finally:
        if attached.left_to_torch is not None:
            loader_log.note_graph(loader, attached.epochs, _workers_of(chain), None, attached.left_to_torch)
        elif not _runs_on_ours(chain):  # an earlier service has raised
            vars(chain[-1]).pop("initialize", None)


def _runs_on_ours(chain: list[Any]) -> bool:
    owners = (getattr(getattr(service, "finalize", None), "__self__", None) for service in chain)
    return any(isinstance(owner, _our_service()) for owner in owners)


def _workers_of(chain: list[Any]) -> int | None:
    """None if a service is unknown."""
    kinds = list(map(stock_services.kind, chain))
    counts = (one.num_workers for one, kind in zip(chain, kinds, strict=True) if kind == MULTIPROCESSING)
    return None if None in kinds else sum(counts)


def _obstacle(chain: list[Any], as_stock: bool) -> str | None:
    kinds = list(map(stock_services.kind, chain))
    if None in kinds:
        name = type(chain[kinds.index(None)]).__name__
        return f"Its reading service, {name}, has code of its own, which the engine cannot stand in for."
    if set(kinds[:-1]) - {DISTRIBUTED}:
        return f"The engine cannot stand in for {' followed by '.join(map(str, kinds))}."
    if kinds[-1:] == [DISTRIBUTED] and not as_stock:
        return f"Only mode='torch' can serve {DISTRIBUTED} with no service after it."
    return None


def _take_over(service: Any, attached: Attachment, options: dict[str, Any], datapipe: Any) -> Any:
    """In the place of the service's ``initialize``. Planning starts nothing, so it is safe to try."""
    del vars(service)["initialize"]
    arguments = stock_services.arguments_of(service)
    counts = {arguments.get(name, STOCK_PREFETCH) for name in _PREFETCH_COUNTS}
    if counts == {STOCK_PREFETCH} or options["prefetch_batches"] != "auto":
        arguments |= dict.fromkeys(_PREFETCH_COUNTS)
    try:
        ours = _our_service()(**arguments, **options)
        batches = ours.initialize(datapipe)
    except Exception as error:
        attached.left_to_torch = f"The engine refuses it: {error}"
    else:
        attached.front = attached.front or "stock"
        vars(service).update({name: getattr(ours, name) for name in stock_services.METHODS})
        return batches
    return service.initialize(datapipe)


def _iterate_in_place(original: Any, loader: Any, settings: Settings, has_service: bool) -> Any:
    iterator, epochs = original(loader), Attachment.of(loader).epochs

    def wrap(batches: Iterator[Any]) -> Iterator[Any]:
        number = epochs.history[-1].epoch + 1 if epochs.history else 0
        engine = in_place.prepare(epochs, loader.datapipe, batches, settings)
        traits = dataclasses.replace(
            loader_traits.of_service(engine.plan, settings),
            front="stock" if has_service else "unserviced",
            **loader_traits.shuffle_in([loader.datapipe]),  # the plan does not see the graph
        )
        loader_log.forget_old_epochs(epochs.history)
        loader_log.note_graph(loader, epochs, 0, traits)
        return in_place.InPlace(engine, batches, number)

    stock_services.wrap_batches(loader, wrap)
    return iterator
