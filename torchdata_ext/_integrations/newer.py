"""Arguments that a later torch gives its loader. Only torch's iterator knows what they mean."""

import inspect
import warnings
from typing import Any

from torch.utils.data import DataLoader, TensorDataset

from torchdata_ext._engine.settings import AutoWorkers
from torchdata_ext._loader.loader_settings import OPTIONS
from torchdata_ext._state.cursor import refuse_inexact

_KNOWN = {"dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers", "collate_fn"}
_KNOWN |= {"pin_memory", "drop_last", "timeout", "worker_init_fn", "multiprocessing_context", "generator"}
_KNOWN |= {"prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"}
_GIVEN = "_torchdata_ext_newer"  # on a loader, since torch may keep an argument under another name


def _defaults() -> dict[str, Any]:
    parameters = inspect.signature(DataLoader.__init__).parameters.values()
    return {
        one.name: one.default for one in parameters if one.name not in _KNOWN and one.default is not one.empty
    }


def note(loader: DataLoader, arguments: dict[str, Any]) -> None:
    """Call this with the keywords that torch's constructor has taken."""
    if unknown := arguments.keys() - _KNOWN:
        defaults = _defaults()
        vars(loader)[_GIVEN] = [name for name in unknown if arguments[name] != defaults.get(name)]


def obstacle(loader: DataLoader) -> str | None:
    """Why the loader must stay on torch's iterator, if it must."""
    used = set(vars(loader).get(_GIVEN, ()))
    if names := _defaults().keys() - OPTIONS.keys():
        plain = DataLoader(TensorDataset(), num_workers=min(1, loader.num_workers))
        used.update(name for name in names if getattr(loader, name, None) != getattr(plain, name, None))
    if not used:
        return None
    return f"It uses torch's argument {' and '.join(sorted(used))}, which torchdata_ext does not know."


def refuse_options(loader: DataLoader, options: dict[str, Any]) -> None:
    """Torch's iterator would ignore them."""
    given = [name for name, value in options.items() if value != OPTIONS[name] and name != "exact_resume"]
    given += ["num_workers='auto'"] * isinstance(loader.num_workers, AutoWorkers)
    if given:
        raise ValueError(
            f"The loader cannot have {' and '.join(given)}, because it runs on torch's own iterator. "
            f"{obstacle(loader)} Leave out one or the other."
        )


def refuse_state(reason: str, exact_resume: bool) -> None:
    problem = (
        f"The loader cannot resume, because it runs on torch's own iterator. {reason} Leave that out, or "
        "pass exact_resume=False to start the epoch anew."
    )
    refuse_inexact(problem, exact_resume, lambda _, text: warnings.warn(text, stacklevel=2))
