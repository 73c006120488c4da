"""Says what each process of a tree does for a loader: "training", "worker 3", "fork server"."""

from collections.abc import Sequence
from contextlib import suppress

import psutil

from torchdata_ext._engine import process_names
from torchdata_ext._engine.process_names import Duty
from torchdata_ext._system.process_tree import UNREADABLE, Member

_TRAINING = Duty("training")
_TORCHS_NAME = "pt_data_worker"
_HELPERS = {  # multiprocessing's, by the start of the code on their command lines
    "from multiprocessing.forkserver import": process_names.FORK_SERVER,
    "from multiprocessing.resource_tracker import": "resource tracker",
}


class Jobs:
    """Remembers each job, so that a process keeps it after its workers have ended."""

    def __init__(self, training_pid: int | None = None) -> None:
        self._training_pid = training_pid
        self._known: dict[tuple[int, float, str, bool], Duty] = {}

    def of(self, members: Sequence[Member]) -> dict[int, Duty]:
        """Return the job of each pid. The members come after their parents."""
        by_pid = {member.pid: member for member in members}
        keys = {m.pid: (m.pid, m.started, m.name, m.is_fork) for m in members}
        jobs: dict[int, Duty] = {}
        for member in members:
            if keys[member.pid] in self._known:
                jobs[member.pid] = self._known[keys[member.pid]]
                continue
            parent = by_pid.get(member.ppid)
            jobs[member.pid] = _TRAINING if member.pid == self._training_pid else _job(member, parent)
            if jobs[member.pid].job and (member.name == _TORCHS_NAME or process_names.duty_in(member.name)):
                while parent is not None and jobs.get(parent.pid, Duty()).job == process_names.FORK_SERVER:
                    parent = by_pid.get(parent.ppid)
                if parent is not None and jobs.get(parent.pid, Duty()).job is None:
                    jobs[parent.pid] = _TRAINING
        self._known = {keys[pid]: job for pid, job in jobs.items()}
        return jobs


def _job(member: Member, parent: Member | None) -> Duty:
    if member.is_fork and parent is not None and member.name == parent.name:
        return Duty()  # a child has its parent's name and command line until it takes its own
    if member.name == _TORCHS_NAME:
        return Duty("torch worker")
    if (duty := process_names.duty_in(member.name)) is not None or member.is_fork:
        return duty or Duty()
    with suppress(*UNREADABLE):
        for word in psutil.Process(member.pid).cmdline():
            for start, job in _HELPERS.items():
                if word.removeprefix("import sys; ").startswith(start):  # as Python 3.14 starts its server
                    return Duty(job)
    return Duty()
