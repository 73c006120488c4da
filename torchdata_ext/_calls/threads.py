"""A pool of threads that never holds up the program's exit.

``ThreadPoolExecutor`` would: Python waits for its threads, so a request that hangs would outlast Ctrl-C. It
also shares locks with its caller, whom Ctrl-C may interrupt at any line.
"""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

_NAME = "torchdata_ext sample"


def idents() -> list[int]:
    """Those of all pools' threads."""
    return [thread.ident for thread in threading.enumerate() if thread.name == _NAME and thread.ident]


class Threads:
    """Up to ``most`` threads, started as they are needed."""

    def __init__(self, most: int) -> None:
        self._places = iter(range(most))
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unfinished: set[object] = set()
        self._threads: list[threading.Thread] = []

    def submit(self, job: Callable[[], None]) -> None:
        """``job`` must not raise."""
        if len(self._threads) <= len(self._unfinished) and next(self._places, None) is not None:
            thread = threading.Thread(target=self._run, name=_NAME, daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                raise RuntimeError(
                    f"The system refused a thread after {len(self._threads)} ({error}). Lower concurrency, "
                    "raise `ulimit -u`, or load with an `async def`, which needs no thread for each sample."
                ) from None
            self._threads.append(thread)
        self._unfinished.add(job)
        self._jobs.put(job)

    def _run(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            self._unfinished.discard(job)
            del job  # with its result, before the wait for the next
        self._jobs.put(None)

    def stop(self) -> None:
        """Have the threads end after the jobs that were submitted."""
        self._jobs.put(None)

    def join(self, deadline: float | None) -> None:
        """Wait until all have ended, or until this ``time.monotonic()``."""
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(None if deadline is None else max(0.0, deadline - time.monotonic()))
