"""One thread for each native pool, since the workers are the parallelism."""

from __future__ import annotations

import os
import sys

import threadpoolctl
import torch

_VARIABLES = {
    "openmp": ("OMP_NUM_THREADS",),
    "blas": ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"),
    "opencv": ("OPENCV_FOR_THREADS_NUM",),
}


def limit_native_pools() -> None:
    """Limit the pools that are loaded and, through the environment, those loaded later.

    A BLAS or OpenCV variable that the user has set is left alone. ``OMP_NUM_THREADS`` is not: it is
    usually meant for the training process, and a forked GNU OpenMP pool hangs on first use.
    """
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    for pool, names in _VARIABLES.items():
        if any(os.environ.get(name, "1") != "1" for name in names):
            continue
        os.environ.update(dict.fromkeys(names, "1"))
        if pool != "opencv":
            threadpoolctl.threadpool_limits(1, user_api=pool)
        elif "cv2" in sys.modules:
            sys.modules["cv2"].setNumThreads(0)
