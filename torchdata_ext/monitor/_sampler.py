"""Takes the monitor's snapshots, for ``MemoryMonitor`` and for the command.

    the caller, at each interval and mark:  estimate()     the kernel's counters, which are quick to read
    this module's thread, as CPU allows:    walk()         every page table; estimates start from it
                                            look_around()  shared files and limits

A slow reading holds no lock, so it delays no estimate.
"""

import os
import threading

from torchdata_ext._system import signals
from torchdata_ext._system.pacing import CpuAllowance
from torchdata_ext._system.process_tree import ProcessTree
from torchdata_ext.monitor import _reading
from torchdata_ext.monitor._estimate import Estimator
from torchdata_ext.monitor._history import History
from torchdata_ext.monitor._jobs import Jobs
from torchdata_ext.monitor._records import Mark, MemorySnapshot

_WALKS_SHARE, _SURROUNDINGS_SHARE = 0.005, 0.003  # of a core


class Sampler:
    """One process's means of reading a tree. A forked child has no threads, so it needs one of its own."""

    def __init__(self, tree: ProcessTree, history: History) -> None:
        self._tree, self._history = tree, history
        self._jobs = Jobs(tree.pid if tree.pid == os.getpid() else None)
        self.lock = threading.RLock()  # for those three and the estimator; a signal handler may set a mark
        self._estimator: Estimator | None = None
        self._walked_at = 0.0
        self._pids = [tree.pid]  # the latest that were seen
        self._thread: threading.Thread | None = None
        self.stopping = threading.Event()
        self.is_recording = False

    def start(self, interval_s: float) -> MemorySnapshot:
        """Record from now on, and return the first snapshot."""
        walks, looks = CpuAllowance(_WALKS_SHARE, interval_s), CpuAllowance(_SURROUNDINGS_SHARE, interval_s)
        self.stopping.clear()
        self._tree.members()  # the first scan reads every process of the machine, which no later walk does
        with walks.spending(), self.lock:
            first = self.walk()
            if first.processes:
                self._history.add(first)
        name = "torchdata_ext monitor, page walks"
        self._thread = threading.Thread(target=self._read_slowly, args=(walks, looks), name=name, daemon=True)
        self._thread.start()
        self.is_recording = True
        return first

    def stop(self) -> None:
        self.stopping.set()
        try:
            if self._thread is not None:
                self._thread.join()
        finally:
            self._thread, self.is_recording = None, False

    def walk(self) -> MemorySnapshot:
        with self.lock:
            time, members = self._history.now(), self._tree.members()
            jobs = self._jobs.of(members)
        walk = _reading.walk(self._tree, members, jobs, time)
        with self.lock:
            if time >= self._walked_at:  # or another thread's later walk has ended first
                self._estimator, self._walked_at = Estimator(walk), time
            return self._recorded(walk.snapshot)

    def estimate(self) -> MemorySnapshot:
        with self.lock:
            if self._estimator is None or self._tree.hidden:
                return self.walk()
            time, members = self._history.now(), self._tree.members(quickly=True)
            jobs, shared = self._jobs.of(members), _reading.machine_shared_bytes()
            return self._recorded(self._estimator.snapshot(members, jobs, shared, time))

    def mark(self, label: str) -> None:
        with self.lock:
            time = self.estimate().time if self.is_recording else self._history.now()
            self._history.marks.append(Mark(time, label))

    def _recorded(self, snapshot: MemorySnapshot) -> MemorySnapshot:
        self._pids = [process.pid for process in snapshot.processes]
        if self.is_recording and snapshot.processes:
            self._history.add(snapshot)
        return snapshot

    def _read_slowly(self, walks: CpuAllowance, looks: CpuAllowance) -> None:
        signals.leave_to_other_threads()  # the command asks who sent each
        while not self.stopping.wait(min(walks.pause_s(), looks.pause_s())) and (pids := self._pids):
            if not walks.pause_s():
                with walks.spending():
                    self.walk()
            elif not looks.pause_s() and (estimator := self._estimator) is not None:
                with looks.spending():
                    estimator.surroundings = _reading.look_around(pids, estimator.surroundings)
