"""Accelerate's loaders. They build torch's loader anew, and are not told which loader they replace."""

import sys
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from torchdata_ext._compat import frames

MODULE = "accelerate.data_loader"
ADAPTER = "DataLoaderAdapter"  # the base class, which holds the loader that runs
ITERATING = "DataLoaderShard", "DataLoaderDispatcher"


def loaded_module() -> Any:
    module = sys.modules.get(MODULE)
    return module if all(hasattr(module, name) for name in (ADAPTER, *ITERATING)) else None


def inner(loader: Any) -> Any:
    """The loader inside a prepared one. Any other is returned as it is."""
    return getattr(loader, "__dict__", {}).get("base_dataloader", loader)


def set_inner(adapter: Any, loader: DataLoader, is_saved: bool) -> None:
    """``is_saved`` has ``accelerator.save_state()`` include the loader."""
    adapter.base_dataloader, adapter.use_stateful_dataloader = loader, is_saved


def loader_being_rebuilt(frame: FrameType) -> DataLoader | None:
    """The argument of a function that builds a loader from another. Lightning names it as Accelerate does."""
    code = frame.f_code
    is_given = "dataloader" in code.co_varnames[: code.co_argcount]
    found = frame.f_locals.get("dataloader") if is_given else None
    return inner(found) if isinstance(found, DataLoader) else None


def replaced_loader() -> tuple[DataLoader | None, bool]:
    """The loader that the caller replaces, if any, and whether it does so to skip batches."""
    for module, function, frame in frames.callers():
        if module == MODULE and function in ("prepare_data_loader", "skip_first_batches"):
            return loader_being_rebuilt(frame), function == "skip_first_batches"
    return None, False


def is_in(name: str) -> bool:
    """Whether a function of Accelerate's by this name is among the callers."""
    return any(
        function == name and module.startswith("accelerate.") for module, function, _ in frames.callers()
    )


def preparing_accelerator() -> Any:
    for module, function, frame in frames.callers():
        if (module, function) == ("accelerate.accelerator", "prepare_data_loader"):
            return frame.f_locals["self"]
    return None


def state_file(accelerator: Any) -> str:
    """The name under which ``save_state()`` stores the loader that is being prepared, without its ending."""
    number = len(accelerator._dataloaders)
    return f"dl_state_dict_{number}" if number else "dl_state_dict"


def is_registered(accelerator: Any, adapter: Any) -> bool:
    """Whether it was given to ``register_for_checkpointing()``."""
    return any(other is adapter for other in accelerator._custom_objects)


def only_receives(adapter: Any) -> bool:
    """Whether another rank loads this one's batches."""
    return type(adapter).__name__ == ITERATING[1] and adapter.state.process_index != 0


def batches_for_each_step(adapter: Any) -> int:
    """A dispatcher's first rank loads one batch for every rank, unless it splits one among them."""
    joins = type(adapter).__name__ == ITERATING[1] and not adapter.split_batches
    return adapter.state.num_processes if joins and not getattr(adapter, "submesh_tp", None) else 1
