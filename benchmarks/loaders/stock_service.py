"""torchdata's own reading service."""

from benchmarks.loaders import Loader
from benchmarks.loaders._graph import graph
from benchmarks.workloads import Workload

# isort: split
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService


class _Unstopped(DataLoader2):
    def shutdown(self) -> None:
        """The real one can wait 20 s for each worker. They are killed with the measured process instead."""


def build(workload: Workload) -> Loader:
    counts = (2, 2) if "shallow" in workload.peer_settings.get("stock", "") else ()  # by default 10 and 10
    service = MultiProcessingReadingService(workload.workers, None, *counts)
    return _Unstopped(graph(workload), reading_service=service)
