"""Limits a worker to one thread in each native pool, and keeps it from preempting the training thread."""

import contextlib
import functools
import os
import signal
import sys

import torch

_had_variable = "KMP_DUPLICATE_LIB_OK" in os.environ
import threadpoolctl  # noqa: E402

if not _had_variable:  # importing threadpoolctl sets it, and the caller's environment must stay as it is
    os.environ.pop("KMP_DUPLICATE_LIB_OK", None)

_VARIABLES = {
    "openmp": ("OMP_NUM_THREADS",),
    "blas": ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    "opencv": ("OPENCV_FOR_THREADS_NUM",),
}


def never_preempt() -> None:
    """Keep this process's share of the CPUs, but do not take one from the training thread on waking."""
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@functools.lru_cache(maxsize=1)
def _pools(modules: int) -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


def find_native_pools() -> threadpoolctl.ThreadpoolController:
    """The search takes 10 ms, so it is repeated only after an import, and forked workers inherit it."""
    return _pools(len(sys.modules))


def _limit(pools: threadpoolctl.ThreadpoolController, name: str) -> None:
    """Threads that this starts take no signals. Before Python 3.13, a busy loop would not notice those."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        pools.limit(limits=1, user_api=name)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def limit_native_pools() -> None:
    """Limit the pools that are loaded and, through the environment, those loaded later.

    A BLAS or OpenCV variable that the user has set is left alone. ``OMP_NUM_THREADS`` is not: it is
    usually meant for the training process, and a forked GNU OpenMP pool hangs on first use.
    """
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")  # otherwise calling two OpenMP runtimes aborts
    loaded = find_native_pools()
    for pool, names in _VARIABLES.items():
        if any(os.environ.get(name, "1") != "1" for name in names):
            continue
        os.environ.update(dict.fromkeys(names, "1"))
        if pool != "opencv":
            _limit(loaded, pool)
        elif "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(0)
    # Setting OpenBLAS's count after a fork starts all its threads again, and each spins for 50 ms. NumPy 2.5
    # hides the function that ends them, so there they stay, asleep.
    for library in loaded.select(internal_api="openblas").lib_controllers:
        if library.num_threads == 1 and hasattr(library.dynlib, "blas_thread_shutdown_"):
            library.dynlib.blas_thread_shutdown_()
