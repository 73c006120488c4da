"""Words for a worker that died or is stuck."""

import re
import signal

from torchdata_ext._calls import threads
from torchdata_ext._engine.processes.handle import WorkerHandle
from torchdata_ext._engine.worker import loop
from torchdata_ext._report import code_lines, stack_sampler
from torchdata_ext._report.clues import Death
from torchdata_ext._system.sizes import format_size

# Below the worker's loop, a forked process still has the frames that its parent had.
_LOOP_FILE = re.escape(loop.__name__.replace(".", "/") + ".py")
_FROM_THE_LOOP_DOWN = re.compile(rf'(?m)^  File ".*{_LOOP_FILE}".*\n(?:  .*\n?)*')
_SAMPLER_FILE = re.escape(stack_sampler.__name__.replace(".", "/") + ".py")
_SAMPLER = re.compile(rf'(?m)^Thread .*\n(?:  .*\n)*?  File ".*{_SAMPLER_FILE}".*\n(?:  .*\n?)*\n?')
_THREADS_FILE = re.escape(threads.__name__.replace(".", "/") + ".py")
_IDLE_THREAD = re.compile(rf'(?m)^Thread .*\n  File ".*{_THREADS_FILE}".*\n(?:  .*\n?)*\n?')


def how(code: int | None) -> str:
    if code is None:
        return "died"
    if code >= 0:
        return f"exited with code {code}"
    known = -code in set(signal.Signals)
    return f"was killed by {signal.Signals(-code).name if known else f'signal {-code}'}"


def last_reading(worker: WorkerHandle) -> str:
    if not worker.ready:
        return "It gave no memory reading."
    latest, growth = worker.growth.latest, max(0, worker.growth.latest - worker.growth.at_start)
    return f"Its last memory reading was {format_size(latest)}, {format_size(growth)} above its start."


def death(worker: WorkerHandle, code: int | None, when: str, its_stack: str, is_fatal: bool) -> Death:
    """For the report."""
    return Death(how(code), when, code_lines.lines_in(its_stack), worker.growth.latest, is_fatal)


def advice(worker: WorkerHandle, code: int | None, its_stack: str) -> str:
    if code == -signal.SIGKILL:
        return (
            "SIGKILL usually means that the system ran out of memory: "
            "lower num_workers, memory_budget or worker_memory_limit."
        )
    if not worker.ready and code is not None and code > 0:
        return (
            "Its traceback is on stderr. Under 'spawn' and 'forkserver' a script must keep its work "
            "under `if __name__ == '__main__':`."
        )
    if code is None:
        return "Its parent process died too, so the cause is not known."
    return its_stack or "Run with num_workers=0 to see the fault in the calling process."


def stack(worker: WorkerHandle) -> str:
    text = _IDLE_THREAD.sub("", _FROM_THE_LOOP_DOWN.sub("", _SAMPLER.sub("", worker.status.stack()))).strip()
    return text and f"Its stack:\n{text}"
