"""This package's reading service, with the declaration that samples are independent."""

from benchmarks.loaders import Loader
from benchmarks.loaders._graph import graph
from benchmarks.workloads import Workload
from torchdata_ext import DataLoader2, MemoryAwareReadingService


def build(workload: Workload) -> Loader:
    arguments = {"num_workers": workload.workers, "mode": "auto", **workload.service_arguments}
    return DataLoader2(graph(workload), reading_service=MemoryAwareReadingService(**arguments))
