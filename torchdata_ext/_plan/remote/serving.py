"""What a process of an executor does with a call, and what it keeps for the next."""

import contextlib
import functools
import math
import os
import pickle
import platform
import threading
import time
from collections.abc import Iterator
from typing import cast

import torch
from torch.utils.data import get_worker_info

from torchdata_ext._borrowing import Kept
from torchdata_ext._compat import torch_compat
from torchdata_ext._engine.errors import ExceptionWrapper
from torchdata_ext._engine.worker import handler, job_pickling
from torchdata_ext._plan.remote import messages as m
from torchdata_ext._report.stats import Usage
from torchdata_ext._rng import generators
from torchdata_ext._samples.ordered_map import Waiter, Work
from torchdata_ext._samples.tail import Tail
from torchdata_ext._samples.tail_runner import TailRunner
from torchdata_ext._state.failures import FAILED
from torchdata_ext._system import identity

_KEPT_PICKLES = 4
_IDLE_S = 600.0  # after which a copy may go, since its training process may have ended

_one_at_a_time = threading.Lock()  # samples seed the global generators
_copies: dict[tuple[str, int], "_Copy"] = {}  # by origin and session
_pickles: dict[bytes, bytes] = {}  # of jobs that are copied anew for each epoch, by digest, the latest last
_warnings: list[tuple[str, str]] = []


def serve(pickled_task: bytes, epoch: bytes | None = None, job: bytes | None = None) -> m.Response:
    task, here = pickle.loads(pickled_task), identity.of_this_process()
    if task.header.origin == here:
        return m.Response(here, m.InCaller())
    with _one_at_a_time:
        _warnings.clear()
        try:
            result = _answer(task, epoch, job)
        except BaseException as error:
            result = m.CannotStart(ExceptionWrapper.capture(error, f"{_name()}, while it started"))
        return m.Response(here, result, tuple(_warnings))


def _name() -> str:
    return f"the executor's process {os.getpid()} on {platform.node()}"


def _answer(task: m.Task, epoch: bytes | None, job: bytes | None) -> m.Result:
    header = task.header
    copy = _copies.get(key := (header.origin, header.session))
    if copy is not None and copy.serial > header.serial:
        return None
    if copy is None or copy.serial < header.serial:
        job = job or _pickles.get(header.digest)
        if copy is None and job is None:
            return m.Lacks(m.EPOCH_AND_JOB)
        if epoch is None:
            return m.Lacks(m.EPOCH)
        _copies.pop(key, None)  # one that fails to begin is in no state to be used again
        copy = copy or _new_copy(task, cast(bytes, job))
        copy.begin(header, epoch)
        _copies[key] = copy
    return copy.load(task)


def _new_copy(task: m.Task, job: bytes) -> "_Copy":
    header = task.header
    if header.between_epochs == "restart":
        _pickles.pop(header.digest, None)
        _pickles[header.digest] = job
        for digest in list(_pickles)[:-_KEPT_PICKLES]:
            del _pickles[digest]
    copy = _Copy(task, job)  # first, so that it takes over the caches in memory that an earlier one has
    for (origin, session), other in list(_copies.items()):
        is_known = origin == header.origin and session < header.serial
        if (is_known and session not in header.open_sessions) or time.monotonic() - other.used_at > _IDLE_S:
            _copies.pop((origin, session)).close()
    return copy


class _Copy:
    """One session's copy of the user's objects, which does what a local worker would do with its own."""

    def __init__(self, task: m.Task, job: bytes) -> None:
        if torch.get_num_threads() != 1:  # as in every worker. A forked OpenMP pool would hang
            torch.set_num_threads(1)
        self.serial, self.used_at = 0, time.monotonic()
        self._draws, self._worker_info = generators.PrivateRandomState(0), None
        with self._as_a_worker():
            tail, worker = cast(Tail, job_pickling.load(job).part), 0
            if tail.setup is not None:
                tail.setup.base_seed, worker = task.header.base_seed, task.number % tail.setup.workers
            generators.seed_devices_too()
            self._runner = TailRunner(tail, lambda topic, text: _warnings.append((topic, text)), worker)
            self._worker_info = get_worker_info()

    @contextlib.contextmanager
    def _as_a_worker(self) -> Iterator[None]:
        """Other loaders' calls, and the user's own, find the process as they have left it."""
        with self._draws, Kept(functools.partial(torch_compat.set_worker_info, get_worker_info())):
            torch_compat.set_worker_info(self._worker_info)
            yield

    def begin(self, header: m.Header, epoch: bytes) -> None:
        with self._as_a_worker():
            if self.serial and header.between_epochs != "keep":  # no call says that an epoch has ended
                self.close()
                self._runner.ordered_map.join(None)
                self._runner.release()
            self._runner.begin(pickle.loads(epoch))
        self.serial = header.serial

    def load(self, task: m.Task) -> m.Made | m.TooLarge:
        runner, started = self._runner, time.monotonic()
        runner.meter.reset()
        batch: bytes | ExceptionWrapper | None
        with self._as_a_worker():
            try:
                batch = self._pickled_batch(task)
            except BaseException as error:
                batch = ExceptionWrapper.capture(error, _name())
        failures, self.used_at = runner.failures.take(), time.monotonic()
        if isinstance(batch, bytes) and task.allowance is not None and len(batch) > task.allowance:
            return m.TooLarge(len(batch))
        return m.Made(batch, failures, Usage(runner.meter.read(), self.used_at - started))

    def _pickled_batch(self, task: m.Task) -> bytes | None:
        runner, tail, size = self._runner, self._runner.tail, len(task.items)
        work = Work(task.items, tail.start_of(task.number, size), size, task.items)
        runner.watch_draws()
        with contextlib.closing(runner.samples(work, Waiter.checking(lambda _: None))) as samples:
            kept = [sample for sample in samples if sample is not FAILED]
        runner.check_draws()
        if not kept:
            return None
        batch = runner.join(kept, task.number)
        del kept
        return handler.pack(batch, tail.last_stage, batch, apart_from=math.inf).stream

    def close(self) -> None:
        self._runner.ordered_map.stop()
