"""Where Lightning's fit loop and a loader disagree on how far training has come."""

import warnings
from collections.abc import Iterator
from typing import Any, Protocol

from torchdata_ext._compat import lightning_compat
from torchdata_ext._epochs.epochs import TrainerProgress
from torchdata_ext._state.checkpoint import Fields


class _Loader(Protocol):
    def __iter__(self) -> Iterator[Any]: ...

    def state_dict(self) -> Fields: ...

    def load_state_dict(self, state_dict: Fields) -> None: ...


def progress() -> TrainerProgress:
    """What Lightning knows, if it is saving a checkpoint.

    It counts batches instead of asking for one more, so the loader does not see an epoch end; and when it
    resumes, it takes the loader's first iterator for a new epoch. It reads a loader without a length one
    batch ahead.
    """
    loop = lightning_compat.calling_loop("on_save_checkpoint")
    return TrainerProgress() if loop is None else TrainerProgress(loop.is_last_batch, loop.prefetched)


class Resumption:
    """Puts a loader where a resumed fit expects it. The loader owns it, and calls it in ``__iter__``."""

    def __init__(self) -> None:
        self._start: tuple[int, Fields] | None = None  # the trainer's step, and the loader's state there
        self._busy = False

    def before_epoch(self, loader: _Loader) -> None:
        loop = lightning_compat.calling_loop("setup_data", "advance")
        if self._busy or loop is None or not any(other is loader for other in loop.loaders):
            return
        start, self._start = self._start, None
        if lightning_compat.calling_loop("setup_data") is None:
            if start is not None and start[0] == loop.step:  # it dropped an iterator, perhaps with a batch
                loader.load_state_dict(start[1])
        elif loop.is_resuming:
            self._busy = True
            try:
                _load_withheld(loop, loader)
            finally:
                self._busy = False
            self._start = loop.step, loader.state_dict()


def _load_withheld(loop: lightning_compat.FitLoop, loader: _Loader) -> None:
    """Lightning saves the loaders' states at the end of an epoch, but hands them back only in mid-epoch."""
    stateful = [one for one in loop.loaders if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")]
    if len(loop.states_to_load) == len(stateful) and not loop.reloads_loaders:
        try:
            loader.load_state_dict(loop.states_to_load[list(map(id, stateful)).index(id(loader))])
        except ValueError as error:  # the loader may be changed between epochs
            warnings.warn(f"The loader starts anew, without the checkpoint's state. {error}", stacklevel=2)
            return
        if not loop.is_last_batch:
            next(iter(loader), None)  # Lightning closed this epoch early, and goes on with the next
