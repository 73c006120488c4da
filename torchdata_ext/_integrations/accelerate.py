"""Keeps this package's ``DataLoader`` inside the loader that ``accelerator.prepare()`` returns.

Accelerate has no hook for that, so its classes are wrapped once it is given one of our loaders. For other
loaders they do as before.
"""

import abc
import dataclasses
import importlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchdata_ext._compat import accelerate_compat, patches
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._loader.loader_epochs import LoaderEpochs
from torchdata_ext._loader.sampler_draws import on_real_generators
from torchdata_ext._state.checkpoint import Fields

_NOTES = "_torchdata_ext_notes"  # the attribute of a prepared loader


class Preparable:
    """What a prepared loader needs of ours. ``DataLoader`` inherits it."""

    @abc.abstractmethod
    def _with_our_options(self, dataset: Any, **arguments: Any) -> Any:
        """A loader with these arguments of torch's, and with this one's other options."""

    @abc.abstractmethod
    def _our_epochs(self) -> LoaderEpochs: ...

    @abc.abstractmethod
    def _state_at(self, progress: TrainerProgress) -> Fields: ...


@dataclasses.dataclass
class _Notes:
    """What a prepared loader keeps beside ours."""

    used: tuple[int, int] | None = None  # the batches that the caller has got of an epoch, and its number
    # For each state that ``load_state()`` is about to give: this rank's own to load in its place, or None.
    coming: list[Any] = dataclasses.field(default_factory=list)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_notes, ()


def _unpickled_notes() -> _Notes:
    _keep_our_loaders()  # this may be another process
    return _Notes()


def _notes(adapter: Any) -> _Notes:
    return vars(adapter).setdefault(_NOTES, _Notes())


def notice_preparing() -> None:
    """Nothing happens unless Accelerate is the caller, and is about to build a loader from one of ours."""
    if accelerate_compat.loaded_module() and isinstance(accelerate_compat.replaced_loader()[0], Preparable):
        _keep_our_loaders()


def refuse_distributed(options: dict[str, Any]) -> None:
    if options["distributed"]:
        raise ValueError(
            "distributed=True conflicts with accelerator.prepare(), since each of them divides the data "
            "among the ranks. Pass distributed=False, or do not prepare this loader and give it "
            "device=accelerator.device."
        )


def _keep_our_loaders() -> None:
    patches.ACCELERATE_LOADERS.apply(
        importlib.import_module(accelerate_compat.MODULE),
        init=_init,
        save=_if_ours(_state_dict),
        load=_if_ours(_load_state_dict),
        # It would take the state at every step. Ours can say afterwards where it was.
        update=_if_ours(lambda *_: None),
        iterate=_if_ours(_iter),
    )


def _if_ours(method: Callable[..., Any]) -> Callable[..., Any]:
    def around(original: Any, adapter: Any, *args: Any, **kwargs: Any) -> Any:
        loader = accelerate_compat.inner(adapter)
        if Preparable in type(loader).__mro__:
            return method(original, adapter, loader, *args, **kwargs)
        return original(adapter, *args, **kwargs)

    return around


def _init(
    original: Any, adapter: Any, dataset: Any, use_stateful_dataloader: bool = False, **arguments: Any
) -> None:
    source: Any
    source, skips = accelerate_compat.replaced_loader()
    if not isinstance(source, Preparable):
        return original(adapter, dataset, use_stateful_dataloader, **arguments)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about torch's loader, which will not run
        original(adapter, dataset, False, **arguments)
    loader = source._with_our_options(dataset, **arguments)
    if source._our_epochs().pending is not None and not skips:
        loader.load_state_dict(source._state_at(TrainerProgress()))
    _notes(adapter)
    if (accelerator := accelerate_compat.preparing_accelerator()) is not None:
        name = accelerate_compat.state_file(accelerator)
        files = _RankFiles(accelerator, adapter, name, use_stateful_dataloader)
        accelerator.register_save_state_pre_hook(files.save)
        accelerator.register_load_state_pre_hook(files.load)
    return accelerate_compat.set_inner(adapter, loader, use_stateful_dataloader)


def _iter(original: Any, adapter: Any, loader: Preparable) -> Iterator[Any]:
    """Count the batches that reach the caller. Accelerate reads ahead, and on some ranks reads nothing."""
    epochs, notes = loader._our_epochs(), _notes(adapter)
    if accelerate_compat.only_receives(adapter):
        epochs.pending = None  # or its pass would never start, and the first rank's may wait for that
    saved, each = epochs.pending, accelerate_compat.batches_for_each_step(adapter)
    if saved is not None and saved.trainer_epoch is not None:
        adapter.iteration = saved.trainer_epoch
    used = adapter.skip_batches * each + (saved.position.taken if saved and saved.position else 0)
    for batch in original(adapter):
        used += each
        notes.used = used, adapter.iteration
        yield batch
    notes.used = None


def _state_dict(original: Any, adapter: Any, loader: Preparable) -> Fields:
    if (noted := _notes(adapter).used) is None:
        return loader._state_at(TrainerProgress(True, trainer_epoch=getattr(adapter, "iteration", None)))
    (used, epoch), is_over = noted, adapter.end_of_dataloader
    return loader._state_at(TrainerProgress(is_over, used_batches=used, trainer_epoch=epoch + is_over))


def _load_state_dict(original: Any, adapter: Any, loader: Any, state_dict: Any) -> None:
    coming = _notes(adapter).coming
    is_in_load_state = bool(coming)
    state = (is_in_load_state and coming.pop()) or state_dict
    if not accelerate_compat.only_receives(adapter):
        original(adapter, state)
    # It is about to restore the global generators, which training may move before this loader starts.
    if is_in_load_state and (pending := loader._our_epochs().pending):
        pending.random = on_real_generators(loader._state_at(TrainerProgress()))["random"]


class _RankFiles:
    """Hooks of ``save_state()`` and ``load_state()``, which give each later rank's state a file of its own.

    Accelerate has one file for a loader, which all ranks would write at once. Nothing here is a collective,
    since many programs save on the first rank alone.
    """

    def __init__(self, accelerator: Any, adapter: Any, name: str, is_stateful: bool) -> None:
        self._accelerator, self._adapter = weakref.ref(accelerator), weakref.ref(adapter)
        self._name, self._is_stateful = name, is_stateful

    def __reduce__(self) -> tuple[Any, ...]:
        return _RankFiles, (self._accelerator(), self._adapter() or _Notes(), self._name, self._is_stateful)

    def _is_registered(self) -> bool:
        return accelerate_compat.is_registered(self._accelerator(), self._adapter())

    def _own_file(self, folder: str) -> Path | None:
        """None on the first rank, or if the loader does not belong into the checkpoint."""
        accelerator: Any = self._accelerator()
        has_one = accelerator.process_index and (self._is_stateful or self._is_registered())
        return Path(folder, f"{self._name}.rank{accelerator.process_index}.bin") if has_one else None

    def save(self, models: Any, weights: Any, folder: str) -> None:
        adapter, path = self._adapter(), self._own_file(folder)
        if adapter is not None and path is not None:
            adapter.use_stateful_dataloader = False  # or Accelerate would write it over the first rank's
            torch.save(adapter.state_dict(), path)

    def load(self, models: Any, folder: str) -> None:
        adapter, path = self._adapter(), self._own_file(folder)
        if adapter is None:
            return
        own = torch.load(path, weights_only=True) if path is not None and path.exists() else None
        adapter.use_stateful_dataloader = self._is_stateful and own is None
        has_file = own is not None or (self._is_stateful and Path(folder, f"{self._name}.bin").exists())
        _notes(adapter).coming = [own] * (has_file + self._is_registered())
        if own is not None:
            adapter.load_state_dict(own)
