"""Lightning's fit loop. It calls a loader with no argument that would tell, so it is found on the stack."""

from typing import Any

from torchdata_ext._compat import frames


class FitLoop:
    """The few fields of Lightning's private loop that the loaders need, for the length of one call."""

    def __init__(self, loop: Any) -> None:
        self.reloads_loaders = bool(loop.trainer.reload_dataloaders_every_n_epochs)
        self.loaders = getattr(getattr(loop, "_combined_loader", None), "flattened", ())
        self.states_to_load = getattr(loop, "_combined_loader_states_to_load", ())
        self.prefetched = len(getattr(getattr(loop, "_data_fetcher", None), "batches", ()))
        self.is_resuming = loop.trainer.ckpt_path is not None and getattr(loop, "is_resuming", True)
        progress = loop.epoch_loop.batch_progress
        self.step, self.is_last_batch = progress.total.ready, bool(progress.is_last_batch)


def calling_loop(*methods: str) -> FitLoop | None:
    """The loop, if one of these methods of it is among the callers."""
    for module, function, frame in frames.callers():
        if function in methods and module.endswith("loops.fit_loop"):
            return FitLoop(frame.f_locals["self"])
    return None
