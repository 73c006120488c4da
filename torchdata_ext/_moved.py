"""The classes that stored pickles know under an older name."""

import importlib
import sys
import types

# A module's name in a release, the module that has its classes now, and those classes.
_MOVES = [
    ("_engine.stats", "_report.stats", "EpochStats Stats"),
    ("_epochs.loader_epochs", "_loader.loader_epochs", "LoaderEpochs"),
    ("_lightning", "_integrations.lightning", "Resumption"),
    ("_plan.datasets", "_pipes.datasets", "Held Streamed"),
    ("_plan.datasets", "_pipes.lookups", "Indexed"),
    ("_plan.indices", "_pipes.indices", "Indices Permutation"),
    ("_plan.meter", "_samples.meter", "Count ProbeStats"),
    ("_plan.pipes", "_pipes.pipes", "Elements Junction Lookup Port"),
    ("_stages.failures", "_state.failures", "SampleFailure"),
    ("_stages.lookups", "_pipes.lookups", "Indexed"),
    ("_stages.meter", "_samples.meter", "Count ProbeStats"),
]


def _module(name: str) -> types.ModuleType:
    """A stand-in for a module that is gone."""
    name = f"torchdata_ext.{name}"
    return sys.modules.setdefault(name, types.ModuleType(name))


def register() -> None:
    """Make each old name resolve. Unpickling imports the package first, and so finds it."""
    _module("_stages")
    for old, new, names in _MOVES:
        present = vars(importlib.import_module(f"torchdata_ext.{new}"))
        vars(_module(old)).update({name: present[name] for name in names.split()})
    warnings = importlib.import_module("torchdata_ext._report.deferred_warnings")
    vars(_module("_engine.notices"))["Notices"] = warnings.DeferredWarnings
    records = importlib.import_module("torchdata_ext.monitor._records")
    vars(records)["Snapshot"] = records.MemorySnapshot
