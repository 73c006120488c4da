"""Lightning's fit loop.

No argument tells a loader its trainer, or why it is called, so both are found on the stack. A callback would
know the trainer, but a library can only add one to every trainer of every program, by an entry point.
"""

import importlib
import inspect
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

    def __init__(self, trainer: Any, package: str, occasions: list[str], in_signal_handler: bool) -> None:
        """Lightning is installed as two packages. ``occasions`` are those on the stack, innermost first."""
        loop = trainer.fit_loop
        self.occasion = occasions[0]
        combined = importlib.import_module(f"{package}.utilities").CombinedLoader
        self.loaders: list[Any] = combined(trainer.train_dataloader).flattened
        self.reloads_loaders = bool(trainer.reload_dataloaders_every_n_epochs)
        self.ranks_save_together = not (trainer.interrupted or in_signal_handler)
        self.lacks_length = trainer.num_training_batches == math.inf
        step_reads = "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters
        reads_ahead = self.lacks_length and not step_reads
        self.has_read_ahead = reads_ahead and not trainer.is_last_batch
        self.is_reading_ahead = reads_ahead and set(occasions) == {
            "cycle"
        }  # and not for an epoch's first batch

        # Only these two private fields have the loaders' states where Lightning does not hand them back.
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
    occasions, trainer, package, in_signal_handler = [], None, "", False
    for module, function, frame in frames.callers():
        if "lightning" not in module:
            continue
        name = module.rpartition(".")[2]
        if (name, function) in _OCCASIONS:
            occasions.append(_OCCASIONS[name, function])
        in_signal_handler |= name == "signal_connector"
        if name == "fit_loop" and trainer is None:
            trainer, package = frame.f_locals["self"].trainer, module.removesuffix(".loops.fit_loop")
    return Fit(trainer, package, occasions, in_signal_handler) if trainer and occasions else None
