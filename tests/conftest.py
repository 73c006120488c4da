"""Checks after every test that nothing is left, and hands out loaders that are shut down for it."""

import collections
import gc
import multiprocessing
import os
import signal
import sysconfig
import threading
import time
import types
from pathlib import Path

import psutil
import pytest

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", HF_HUB_OFFLINE="1")  # before any library reads them

import forks
import thinning
import torch

import torchdata_ext

forks.preload()
torch.set_num_threads(1)  # a pool's idle threads would spin on the cores that the other test processes need

# Python 3.14 has another default. A test that is about start methods names the one that it means.
multiprocessing.set_start_method("fork", force=True)

_HELPERS = ("resource_tracker", "multiprocessing.forkserver")  # multiprocessing's own, for the whole run

_BUFFER = "torchdata_ext ("

# These start first, so that no test process is left alone with one of them at the end.
_LONG = ("test_distributed", "test_oracle", "test_release_endings", "test_ranks", "test_run", "test_trainers")

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


def _children():
    found = set()
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # which reaps nobody
    except ChildProcessError:
        return found  # without reading all of /proc
    for child in psutil.Process().children(recursive=True):
        try:
            own = child.ppid() == os.getpid() and any(name in " ".join(child.cmdline()) for name in _HELPERS)
        except psutil.ZombieProcess:
            own = False
        except psutil.NoSuchProcess:
            continue
        if not own:
            found.add(child.pid)
    return found


def _held():
    descriptors = set()
    for entry in os.listdir("/proc/self/fd"):
        try:
            target = os.readlink(f"/proc/self/fd/{entry}")
        except FileNotFoundError:
            continue
        if target.startswith(("socket:", "anon_inode:[pidfd]", "pidfd:", "/memfd:")):
            descriptors.add((entry, target))
    maps = Path("/proc/self/maps").read_text()
    mappings = {line for line in maps.splitlines() if _BUFFER in line} if _BUFFER in maps else set()
    threads = {thread.name for thread in threading.enumerate() if "torchdata_ext" in thread.name}
    return _children() | descriptors | mappings | threads


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave to `make test-all` the cases under spawn, which take seconds, and spare combinations."""
    thinned = collections.defaultdict(list)
    for item in items:
        spawns = "spawn" in map(str, getattr(getattr(item, "callspec", None), "params", {}).values())
        if spawns and not item.get_closest_marker("always_spawned"):
            item.add_marker(pytest.mark.slow)
        strengths = [value for name, value in thinning.STRENGTHS.items() if item.get_closest_marker(name)]
        if strengths and not item.get_closest_marker("slow"):
            thinned[item.function, strengths[0]].append(item)
    for (_, strength), cases in thinned.items():
        for item in thinning.spare(cases, strength):
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: item.path.stem not in _LONG)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node, error):
    """Xdist does not say how a test process has ended."""
    if error:
        time.sleep(1)
        print(f"\n{node.gateway.id} has the exit code {node.gateway._io.popen.poll()}.", flush=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    item.passed = False
    result = yield
    item.passed = True  # a failure's traceback holds batches, which is no leak
    return result


@pytest.fixture(scope="module", autouse=True)
def _cheap_forks():
    forks.make_cheap()


def _clear_frames_of(test):
    """A test that keeps an exception is in a cycle with its own variables, which is no fault of a loader."""
    for frame in gc.get_objects():
        if type(frame) is types.FrameType and frame.f_code is test.__code__:
            frame.clear()


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    """The cycle collector is off, so that a loader which only it would free counts as left."""
    if not Path("/proc/self/fd").exists():
        yield
        return
    before = _held()
    gc.disable()
    try:
        yield
        if getattr(request.node, "passed", False) and _held() - before:
            _clear_frames_of(request.function)
            if request.node.get_closest_marker("torchdata_makes_cycles"):
                gc.collect()
            if sysconfig.get_config_var("Py_GIL_DISABLED"):  # what another thread has made may wait for two
                gc.collect(), gc.collect()
            assert not _held() - before
    finally:
        gc.enable()


@pytest.fixture
def make_loader(nothing_is_left):
    """`make_loader(pipe, seed=0, cls=DataLoader2, **service_arguments)`"""
    loaders = []

    def make(pipe, seed=0, cls=None, adapter=None, **arguments):
        service = torchdata_ext.MemoryAwareReadingService(**{"num_workers": 2, **arguments})
        loaders.append((cls or torchdata_ext.DataLoader2)(pipe, adapter, service))
        if seed is not None:
            loaders[-1].seed(seed)
        return loaders[-1]

    yield make
    while loaders:
        loaders.pop().shutdown()


@pytest.fixture(params=multiprocessing.get_all_start_methods())
def start_method(request):
    return request.param
