"""This package's DataLoader, with torch's arguments and the declaration that samples are independent."""

import torchdata_ext
from benchmarks.loaders import Loader
from benchmarks.loaders.torch_dataloader import arguments
from benchmarks.workloads import Workload


def build(workload: Workload) -> Loader:
    return torchdata_ext.DataLoader(**arguments(workload) | {"mode": "auto"} | workload.service_arguments)
