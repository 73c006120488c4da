"""torchdata's own reading service, with its defaults."""

from benchmarks.loaders import Loader
from benchmarks.loaders._graph import graph
from benchmarks.workloads import Workload

# isort: split
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService


def build(workload: Workload) -> Loader:
    return DataLoader2(graph(workload), reading_service=MultiProcessingReadingService(workload.workers))
