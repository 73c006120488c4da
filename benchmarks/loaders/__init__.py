"""The loaders under comparison, one to a module, so that a measured process imports only its own.

To add one, write a module whose `build(workload)` returns an object that gives one shuffled epoch of dicts,
in order, each time it is iterated, and name it in `LOADERS`. Its `shutdown()`, if it has one, is called at
the end.
"""

import importlib
import sys
from collections.abc import Callable, Iterable
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.workloads import Workload

Loader = Iterable[dict[str, Any]]

OTHER = Path(sys.prefix, "other")  # what `make` installs beside the environment, not into it
PEERS_FOLDER = OTHER / "peers"
DEEP = 8  # batches that a deep queue holds for each worker


class Entry(NamedTuple):
    title: str
    module: str
    distribution: str
    folder: Path | None = None  # goes in front of the measured process's import path
    streams: bool = True  # it is set up for tar shards too
    # To try besides its first: "deep" or "shallow" queues, stacking with "numpy", "threads" or "processes".
    settings: tuple[str, ...] = ()

    @property
    def module_name(self) -> str:
        return f"{__name__}.{self.module}"

    def version(self) -> str | None:
        """None if it is not installed."""
        path = [str(self.folder)] if self.folder else sys.path
        return next((found.version for found in distributions(name=self.distribution, path=path)), None)


LOADERS = {
    "torch": Entry("torch's DataLoader", "torch_dataloader", "torch"),
    "tuned": Entry(
        "torch's DataLoader, tuned", "torch_tuned", "torch", settings=("deep", "numpy", "deep numpy")
    ),
    "stock": Entry("MultiProcessingReadingService", "stock_service", "torchdata", settings=("shallow",)),
    "nodes": Entry(
        "torchdata.nodes",
        "nodes",
        "torchdata",
        OTHER / "torchdata-0.11.0",
        False,
        ("deep", "deep numpy", "deep threads"),
    ),
    "spdl": Entry("SPDL", "spdl_pipeline", "spdl_core", PEERS_FOLDER, False, ("deep", "deep processes")),
    "grain": Entry("Grain", "grain_dataset", "grain", PEERS_FOLDER, False, ("deep", "threads")),
    "batchgenerators": Entry(
        "batchgenerators", "augmenter", "batchgenerators", PEERS_FOLDER, False, ("deep",)
    ),
    "ours": Entry('MemoryAwareReadingService, mode="auto"', "our_service", "torchdata-ext"),
    "dataloader": Entry('torchdata_ext.DataLoader, mode="auto"', "our_dataloader", "torchdata-ext"),
    "torchmode": Entry('torchdata_ext.DataLoader, mode="torch"', "our_torch_mode", "torchdata-ext"),
    "installed": Entry("torch's DataLoader under install()", "our_install", "torchdata-ext"),
}
OURS = ("ours", "dataloader", "torchmode", "installed")
PEERS = tuple(name for name in LOADERS if name not in OURS)


def builder(name: str) -> Callable[[Workload], Loader]:
    return importlib.import_module(LOADERS[name].module_name).build


def obstacle(name: str, workload: Workload) -> str | None:
    """Why this loader cannot run this workload here, if it cannot."""
    entry = LOADERS[name]
    if workload.shards and not entry.streams:
        return "it is set up for indexed datasets only"
    if entry.folder and entry.version() is None:
        return "it is not installed; `make bench` installs it"
    return None
