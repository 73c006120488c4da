"""Lightning's fit loop. No hook or argument tells a loader its trainer, so that is found on the stack."""

import math
from typing import Any

from torchdata_ext._compat import frames

# The functions that start a training loader or save it, by the last part of their module's name.
_OCCASIONS = {
    ("fit_loop", "setup_data"): "setup",
    ("training_epoch_loop", "on_run_start"): "epoch",
    ("combined_loader", "__next__"): "cycle",
    ("fit_loop", "on_save_checkpoint"): "save",
}


class Fit:
    """What the loaders need to know of a fit, for the length of one call."""

    def __init__(self, trainer: Any, occasion: str, in_signal_handler: bool) -> None:
        loop = trainer.fit_loop
        self.occasion = occasion
        self.loaders: list[Any] = getattr(loop._combined_loader, "flattened", [])
        self.reloads_loaders = bool(trainer.reload_dataloaders_every_n_epochs)
        self.ranks_save_together = not (trainer.interrupted or in_signal_handler)
        fetcher = loop._data_fetcher  # it goes when the fit ends
        self.lacks_length = trainer.num_training_batches == math.inf
        self.has_read_ahead = self.lacks_length if fetcher is None else bool(getattr(fetcher, "batches", ()))
        reads_ahead = self.lacks_length and hasattr(fetcher, "batches")
        self.is_reading_ahead = occasion == "cycle" and reads_ahead and fetcher.fetched > 0

        # ``estimated_stepping_batches`` starts the loaders before the loop has got its part of a checkpoint.
        unread = trainer._checkpoint_connector._loaded_checkpoint.get("loops", {}).get("fit_loop")
        if unread:
            epochs, batches = unread["epoch_progress"], unread["epoch_loop.batch_progress"]
            self.withheld_states = unread["state_dict"].get("combined_loader", [])
        else:
            epochs, batches = loop.epoch_progress.state_dict(), loop.epoch_loop.batch_progress.state_dict()
            self.withheld_states = loop._combined_loader_states_to_load
        self.is_resuming = trainer.ckpt_path is not None and bool(
            unread or getattr(loop, "is_resuming", True)
        )
        self.step = batches["total"]["ready"]
        self.steps_in_epoch = batches["current"]["processed"]
        self.is_in_step = batches["current"]["ready"] > self.steps_in_epoch
        self.epoch_is_over = bool(batches["is_last_batch"]) and not self.is_in_step
        self.epochs_begun = epochs["current"]["started"]
        is_open = epochs["current"]["ready"] > epochs["current"]["processed"]
        # Whether a resumed fit goes on with the epoch's batches. With ``max_steps`` it does so in any epoch.
        self.goes_on = not self.epoch_is_over and (is_open or trainer.max_steps != -1)


def calling_fit() -> Fit | None:
    """The fit that is calling, if it does so on one of the occasions above."""
    occasion, trainer, in_signal_handler = None, None, False
    for module, function, frame in frames.callers():
        if "lightning" not in module:
            continue
        name = module.rpartition(".")[2]
        occasion = occasion or _OCCASIONS.get((name, function))
        in_signal_handler |= name == "signal_connector"
        if name == "fit_loop" and trainer is None:
            trainer = frame.f_locals["self"].trainer
    return Fit(trainer, occasion, in_signal_handler) if trainer and occasion else None
