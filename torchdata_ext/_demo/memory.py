"""The memory of a process and its descendants, with every page counted once.

Summed RSS counts a forked page once for each worker. Summed PSS fixes that, but misses shared memory that
nobody has mapped, such as a batch waiting in a queue, so that is added. Pages of files are left out: they are
mostly libraries, and their share depends on what else runs on the machine.
"""

import os

from torchdata_ext._system.process_tree import ProcessTree
from torchdata_ext.monitor._jobs import Jobs
from torchdata_ext.monitor._reading import walk
from torchdata_ext.monitor._records import MemorySnapshot, footprint

# Every reading walks the page tables; `MemoryMonitor` would estimate between its walks.
INTERVAL_S = 0.5


def describe() -> str:
    if _snapshot(ProcessTree(os.getpid())).total_pss is not None:
        what = "anonymous PSS plus shared memory, so that each page counts once"
    else:
        what = "summed RSS, which counts a shared page once for each process (this system reports no PSS)"
    return f"Memory is that of the training process and its workers, read every {INTERVAL_S:g} s: {what}."


def tree_bytes(tree: ProcessTree) -> int:
    snapshot = _snapshot(tree)
    if snapshot.total_pss is None:
        return footprint(snapshot)
    mapped = sum((process.anonymous or 0) + (process.shared or 0) for process in snapshot.processes)
    return mapped + (snapshot.unmapped or 0)


def _snapshot(tree: ProcessTree) -> MemorySnapshot:
    members = tree.members()
    return walk(tree, members, Jobs().of(members), 0.0).snapshot
