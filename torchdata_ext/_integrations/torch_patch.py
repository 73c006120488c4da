"""Makes torch's ``DataLoader`` iterate on this engine, for as long as any ``install()`` is in force.

Only ``_get_iterator`` changes what happens. The other methods are wrapped to see where a loader is made,
what length it states, and which loaders run on an iterator of torch's all the same.
"""

import functools
from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._compat import accelerate_compat, patches, torch_compat
from torchdata_ext._engine.settings import Settings
from torchdata_ext._integrations import accelerate, loader_log, newer, torchdata_patch
from torchdata_ext._integrations.loader_log import Attachment, LoaderLog, open_logs
from torchdata_ext._loader import loader_settings, torch_loader
from torchdata_ext._loader.loader_epochs import LoaderEpochs
from torchdata_ext._loader.loader_iterator import LoaderIterator
from torchdata_ext._plan.plan import TORCH_PREFETCH


def add(log: LoaderLog) -> None:
    patches.TORCH_LOADER.apply(
        init=_init,
        get_iterator=_get_iterator,
        length=_length,
        iterator_init=_torchs_iterator_starts,
        iterator_reset=_torchs_iterator_goes_on,
    )
    torchdata_patch.apply()
    open_logs.append(log)


def remove(log: LoaderLog) -> None:
    if log in open_logs:
        open_logs.remove(log)
        log.close()
    if not open_logs:
        patches.TORCH_LOADER.undo()
        patches.TORCHDATA_LOADER.undo()


def _init(original: Any, loader: DataLoader, /, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    newer.note(loader, kwargs)
    if loader_log.latest():
        Attachment.of(loader)


def _get_iterator(original: Any, loader: DataLoader) -> Any:
    if (log := loader_log.latest()) is None:
        return original(loader)
    attached = Attachment.of(loader)
    attached.left_to_torch = _obstacle(loader, log.options, original)
    if attached.left_to_torch is not None:
        return original(loader)
    if log.options["distributed"] and accelerate_compat.is_in("__iter__"):
        accelerate.refuse_distributed(log.options)
    return LoaderIterator(
        loader, attached.epochs, functools.partial(_before_epoch, attached.epochs, log.options)
    )


def _length(original: Any, loader: DataLoader) -> int:
    attached = Attachment.find(loader)
    return attached.epochs.note_length(original(loader)) if attached else original(loader)


def _obstacle(loader: DataLoader, options: dict[str, Any], get_iterator: Any) -> str | None:
    if replaced := torch_compat.replaced_internals(get_iterator):
        return f"Another library has replaced torch's {' and '.join(replaced)}."
    if obstacle := newer.obstacle(loader):
        return obstacle
    context = loader.multiprocessing_context
    if context is not None and type(context).__module__ != "multiprocessing.context":
        return f"It starts its workers with {type(context).__name__}, which is not a context of Python's own."
    try:
        torch_loader.require_mode(loader, _settings(loader, options).mode)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _settings(loader: DataLoader, options: dict[str, Any]) -> Settings:
    factor = loader.prefetch_factor
    if factor == TORCH_PREFETCH or options["prefetch_batches"] != "auto":
        factor = None
    if loader.num_workers and not loader.persistent_workers:  # torch drops such workers with their iterator
        options = {**options, "between_epochs": None}
    return loader_settings.checked(loader, options, factor)


def _before_epoch(epochs: LoaderEpochs, options: dict[str, Any], loader: DataLoader) -> Settings:
    settings = _settings(loader, options)
    loader_log.forget_old_epochs(epochs.history)
    loader_log.note_loader(loader, epochs, settings)
    return settings


def _torchs_iterator_starts(
    original: Any, iterator: Any, /, loader: DataLoader, *args: Any, **kwargs: Any
) -> None:
    reason = f"{type(loader).__name__} makes an iterator of its own, {type(iterator).__name__}."
    _note_left_to_torch(iterator, loader, reason)
    original(iterator, loader, *args, **kwargs)


def _torchs_iterator_goes_on(
    original: Any, iterator: Any, /, loader: DataLoader, *args: Any, **kwargs: Any
) -> None:
    _note_left_to_torch(iterator, loader, "Its persistent workers were started before install().")
    original(iterator, loader, *args, **kwargs)


def _note_left_to_torch(iterator: Any, loader: DataLoader, reason: str) -> None:
    if loader_log.latest() and not torch_compat.is_ours(iterator) and isinstance(loader, DataLoader):
        attached = Attachment.of(loader)
        attached.left_to_torch = attached.left_to_torch or reason
        loader_log.note_loader(loader, attached.epochs, None, attached.left_to_torch)
