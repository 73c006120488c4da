"""This package's reading service."""

from benchmarks.loaders import Loader
from benchmarks.loaders._graph import graph
from benchmarks.workloads import Workload
from torchdata_ext import DataLoader2, MemoryAwareReadingService


def build(workload: Workload) -> Loader:
    service = MemoryAwareReadingService(**{"num_workers": workload.workers, **workload.service_arguments})
    return DataLoader2(graph(workload), reading_service=service)
