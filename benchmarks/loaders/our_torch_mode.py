"""This package's DataLoader with mode="torch", given the arguments of torch's and no others."""

import torchdata_ext
from benchmarks.loaders import Loader
from benchmarks.loaders.torch_dataloader import arguments
from benchmarks.workloads import Workload


def build(workload: Workload) -> Loader:
    return torchdata_ext.DataLoader(**arguments(workload), mode="torch")
