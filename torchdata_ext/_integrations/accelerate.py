"""Keeps this package's ``DataLoader`` inside the loader that ``accelerator.prepare()`` returns.

Once Accelerate is imported, using one of our loaders wraps its classes. For other loaders they do as before.
"""

import abc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torchdata_ext._compat import accelerate_compat, patches
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._loader.loader_epochs import LoaderEpochs
from torchdata_ext._state.checkpoint import Fields

_USED = "_torchdata_ext_used"  # on a prepared loader: the batches of this epoch that the caller has got


class Preparable:
    """What a prepared loader needs of ours. ``DataLoader`` inherits it."""

    @abc.abstractmethod
    def _with_our_options(self, dataset: Any, **arguments: Any) -> Any:
        """A loader with these arguments of torch's, and with this one's other options."""

    @abc.abstractmethod
    def _our_epochs(self) -> LoaderEpochs: ...

    @abc.abstractmethod
    def _state_at(self, progress: TrainerProgress) -> Fields: ...


def keep_our_loaders() -> None:
    if (module := accelerate_compat.loaded_module()) is not None:
        patches.ACCELERATE_LOADERS.apply(
            module,
            init=_init,
            state_dict=_if_ours(_state_dict),
            # It would take the state at every step. Ours can say afterwards where it was.
            update_state_dict=_if_ours(lambda *_: None),
            iterate=_if_ours(_iter),
        )


def _if_ours(method: Callable[[Any, Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def around(original: Any, adapter: Any) -> Any:
        loader = accelerate_compat.inner(adapter)
        return method(original, adapter, loader) if Preparable in type(loader).__mro__ else original(adapter)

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
    return accelerate_compat.set_inner(adapter, loader, use_stateful_dataloader)


def _iter(original: Any, adapter: Any, loader: Preparable) -> Iterator[Any]:
    """Count the batches that reach the caller. Accelerate reads ahead, and on some ranks reads nothing."""
    saved, each = loader._our_epochs().pending, accelerate_compat.batches_for_each_step(adapter)
    if saved is not None and saved.trainer_epoch is not None:
        adapter.iteration = saved.trainer_epoch
    used = adapter.skip_batches * each + (saved.position.batches if saved and saved.position else 0)
    for batch in original(adapter):
        used += each
        vars(adapter)[_USED] = used, adapter.iteration
        yield batch
    vars(adapter).pop(_USED, None)


def _state_dict(original: Any, adapter: Any, loader: Preparable) -> Fields:
    if _USED not in vars(adapter):
        return loader._state_at(
            TrainerProgress(epoch_is_over=True, trainer_epoch=getattr(adapter, "iteration", None))
        )
    (used, epoch), is_over = vars(adapter)[_USED], adapter.end_of_dataloader
    return loader._state_at(TrainerProgress(is_over, loader._our_epochs().taken - used, epoch + is_over))
