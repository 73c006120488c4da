"""Things that go wrong in a graph on cue, and the graphs that the fault tests put them in."""

import contextlib
import ctypes
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import forks
import numpy as np
import psutil
import pytest
from support import (
    assert_filled,
    draws,
    indices,
    is_gone,
    keep_all,
    numbers,
    same,
    wait_until,
)
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

forks.preload()  # also in the scripts that import this module

COUNT, BATCH = 48, 4
PLANS = ["pooled", "pooled with a head", "replicas", "replicas with dispatch"]


def sample(index):
    """Large enough that a batch of them travels in a shared buffer."""
    return {**draws(index), "data": np.full(8192, index, np.int32)}


def graph_for(plan, stage=same, head=same, count=COUNT, shuffle=False):
    """A graph for which auto mode picks ``plan``. ``head`` runs before the sharding point, if it can."""
    pipe = numbers(count).shuffle() if shuffle else numbers(count)
    if plan == "replicas with dispatch":
        pipe = pipe.map(head).sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)
    else:
        pipe = (pipe.map(head) if plan == "pooled with a head" else pipe).sharding_filter()
    if plan.startswith("replicas"):
        pipe = pipe.filter(keep_all)
    return pipe.map(stage).map(sample).batch(BATCH).collate()


def assert_whole(batches, count=COUNT):
    assert sorted(indices(batches)) == list(range(count))
    for batch in batches:
        assert_filled(batch)


def first_time(marker):
    """True for one caller, in whichever process. The file then holds that caller's pid."""
    own = Path(f"{marker}.{os.getpid()}")
    own.write_text(str(os.getpid()))
    try:
        os.link(own, marker)
    except FileExistsError:
        return False
    finally:
        own.unlink()
    return True


class At:
    """Passes items on, but first calls ``action`` at ``item``: always, or once if given a ``marker``."""

    def __init__(self, item, action, marker=None):
        self.item, self.action, self.marker = item, action, marker

    def __call__(self, item):
        if item == self.item and (self.marker is None or first_time(self.marker)):
            self.action()
        return item

    def pid(self):
        """Wait for a process to meet the item."""
        wait_until(self.marker.exists)
        return int(self.marker.read_text())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def sleep_for_ever():
    threading.Event().wait()


def hold_the_gil_for_ever():
    while True:
        ctypes.PyDLL(None).pause()


def refuse():
    raise ValueError("a bad item")


def kill(*pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_gone, pids)))


def worker_pids(loader):
    return loader.reading_service.stats().worker_pids


def fork_server_pid(loader):
    return psutil.Process(worker_pids(loader)[0]).ppid()


@contextlib.contextmanager
def notices():
    """The texts of this package's warnings, in a list that is filled on leaving."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(w.message) for w in caught if w.category is UserWarning and "torchdata_ext" in w.filename]


def until_error(batches, expected):
    """Return what came before an error of the expected type, and that error's whole text."""
    before = []
    try:
        for batch in batches:
            before.append(batch)
    except expected as error:
        return before, f"{error}\n{error.__cause__ or ''}"
    raise AssertionError(f"The epoch ended without {expected.__name__}.")


EVERY_PLAN = pytest.mark.parametrize("plan", PLANS)


WITH_A_HEAD = pytest.mark.parametrize("plan", ["pooled with a head", "replicas with dispatch"])


BOTH_MODES = pytest.mark.parametrize("mode", ["pooled", "replicas"])


def restarts(loader):
    return loader.reading_service.stats().restarts


def slowly(item):
    time.sleep(0.004)  # so that workers share each batch, and another task finishes it
    return item


class Hooked:
    """A map function that passes the name of each of its hooks to ``cue``."""

    def __init__(self, cue):
        self.cue = cue

    def __call__(self, item):
        return item

    def set_epoch(self, epoch):
        self.cue("set_epoch")

    def release(self):
        self.cue("release")

    def init(self, pipe, info):
        self.cue("init")
        return pipe


def epochs(loader, count=2):
    return [list(loader) for _ in range(count)]
