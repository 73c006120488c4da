"""Where Lightning's fit loop and a loader disagree on how far training has come.

The loop calls the loader with no argument that would tell, so it is looked for among the callers.
"""

from __future__ import annotations

import sys
import warnings
from types import FrameType
from typing import Any


def _fit_loop(*methods: str) -> Any:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if frame.f_code.co_name in methods and module.endswith("loops.fit_loop"):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def has_ended_epoch() -> bool:
    """Whether a checkpoint is being saved after an epoch's last batch.

    Lightning counts batches instead of asking for one more, so the loader has not seen the epoch end; and
    when it resumes, it takes the loader's first iterator for a new epoch.
    """
    loop = _fit_loop("on_save_checkpoint")
    return loop is not None and bool(loop.epoch_loop.batch_progress.is_last_batch)


def unused_batches() -> int:
    """How many batches a checkpoint that is being saved has not trained on.

    Lightning reads a loader without a length one batch ahead.
    """
    fetcher = getattr(_fit_loop("on_save_checkpoint"), "_data_fetcher", None)
    return len(getattr(fetcher, "batches", ()))


class Resumption:
    """Call ``before_epoch`` first in a loader's ``__iter__``."""

    def __init__(self) -> None:
        self._start: tuple[int, Any] | None = None  # the trainer's step, and the loader's state there
        self._busy = False

    def before_epoch(self, loader: Any) -> None:
        loop = _fit_loop("setup_data", "advance")
        loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
        if self._busy or not any(other is loader for other in loaders):
            return
        start, self._start, step = self._start, None, loop.epoch_loop.batch_progress.total.ready
        if _fit_loop("setup_data") is None:
            if start is not None and start[0] == step:  # it dropped the first iterator, perhaps with a batch
                loader.load_state_dict(start[1])
        elif loop.trainer.ckpt_path is not None and getattr(loop, "is_resuming", True):
            self._busy = True
            try:
                _load_withheld(loop, loader, loaders)
            finally:
                self._busy = False
            self._start = step, loader.state_dict()


def _load_withheld(loop: Any, loader: Any, loaders: Any) -> None:
    """Lightning saves the loaders' states at the end of an epoch, but hands them back only in mid-epoch."""
    states = getattr(loop, "_combined_loader_states_to_load", ())
    stateful = [one for one in loaders if hasattr(one, "state_dict") and hasattr(one, "load_state_dict")]
    if len(states) == len(stateful) and not loop.trainer.reload_dataloaders_every_n_epochs:
        try:
            loader.load_state_dict(next(s for s, one in zip(states, stateful, strict=True) if one is loader))
        except ValueError as error:  # the loader may be changed between epochs
            warnings.warn(f"The loader starts anew, without the checkpoint's state. {error}", stacklevel=2)
            return
        if not loop.epoch_loop.batch_progress.is_last_batch:
            next(iter(loader), None)  # Lightning closed this epoch early, and goes on with the next
