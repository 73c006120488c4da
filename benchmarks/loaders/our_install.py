"""torch's DataLoader, unchanged, after `install()` with no options."""

import torchdata_ext
from benchmarks.loaders import Loader, torch_dataloader
from benchmarks.workloads import Workload


def build(workload: Workload) -> Loader:
    torchdata_ext.install()
    return torch_dataloader.build(workload)
