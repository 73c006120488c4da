"""The classes that stored pickles know under an older name."""

import importlib
import sys
import types

# Each name in format version 1, and its name now.
_MOVES = {
    "_engine.notices.Notices": "_engine.deferred_warnings.DeferredWarnings",
    "_lightning.Resumption": "_integrations.lightning.Resumption",
    "_plan.datasets.Indexed": "_stages.lookups.Indexed",
    "_plan.meter.Count": "_stages.meter.Count",
    "_plan.meter.ProbeStats": "_stages.meter.ProbeStats",
}


def register() -> None:
    """Make each old name resolve. Unpickling imports the package first, and so finds it."""
    for move in _MOVES.items():
        (old, old_name), (new, new_name) = (f"torchdata_ext.{name}".rsplit(".", 1) for name in move)
        moved = getattr(importlib.import_module(new), new_name)
        setattr(sys.modules.setdefault(old, types.ModuleType(old)), old_name, moved)
