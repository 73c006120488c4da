"""What multiprocessing leaves to whoever starts a process that it must not manage."""

import contextlib
import multiprocessing.forkserver
import multiprocessing.process
import multiprocessing.util
import os
import signal
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torchdata_ext._compat import patches

START_REDUCERS = vars(ForkingPickler)["_extra_reducers"]  # valid only while a process starts
_UNKNOWN_CODE = 255  # multiprocessing's own, for a fork server's child


def start(process: Any) -> None:
    """Start a process outside ``active_children()``.

    Programs end those with ``terminate()`` and ``join()``, which would wait for ever for a process that
    outlives SIGTERM.
    """
    process.start()
    vars(multiprocessing.process)["_children"].discard(process)


def start_fork_server(modules: list[str]) -> None:
    """Start the server of ``"forkserver"`` unless it runs, with these imported after the program's choice."""
    patches.FORK_SERVER_IMPORTS.apply(modules)
    try:
        multiprocessing.forkserver.ensure_running()
    finally:
        patches.FORK_SERVER_IMPORTS.undo()


def kill_and_collect(process: Any) -> int | None:
    """End a process if it runs, close its descriptors, and return its exit code if that is known."""
    if process._popen is None:  # it never started, or has been collected
        return None
    if process.is_alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
    process.join()
    code = process.exitcode
    if code is None:  # the program ignores SIGCHLD, so the kernel has collected it
        process._popen.returncode = _UNKNOWN_CODE
    process.close()
    return code


def after_own_fork(name: str, number: int) -> None:
    """Do in a child of ``os.fork`` what multiprocessing does in its own children."""
    process: Any = multiprocessing.current_process()
    process.name, process._identity = name, (number,)
    vars(multiprocessing.util)["_finalizer_registry"].clear()
    vars(multiprocessing.util)["_run_after_forkers"]()


def run_finalizers() -> None:
    """Flush multiprocessing's queues and finish executors' work, as its own children do when they exit.

    Other threads are not waited for, since one that never ends would delay the end of every epoch.
    """
    if (executors := sys.modules.get("concurrent.futures.thread")) is not None:
        executors._python_exit()
    vars(multiprocessing.util)["_exit_function"]()
