"""torch's DataLoader in another setting than its default. The ratios to "torch" are to the default."""

from torch.utils.data import DataLoader

from benchmarks.loaders import DEEP, Loader
from benchmarks.loaders._stream import stack
from benchmarks.loaders.torch_dataloader import arguments
from benchmarks.workloads import Workload


def build(workload: Workload) -> Loader:
    setting = workload.peer_settings.get("tuned", "")
    changes = {
        "prefetch_factor": DEEP if "deep" in setting else 2,
        "collate_fn": workload.collate or (stack if "numpy" in setting else None),
    }
    return DataLoader(**arguments(workload) | changes)
