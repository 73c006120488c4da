"""Words for a worker that died or is stuck."""

from __future__ import annotations

import signal

from torchdata_ext._engine.processes.handle import Link
from torchdata_ext._system.sizes import format_size


def who(link: Link, workers: int) -> str:
    return f"{'The head process' if link.slot == workers else f'Worker {link.slot}'} (pid {link.pid})"


def how(code: int | None) -> str:
    if code is None:
        return "died"
    if code >= 0:
        return f"exited with code {code}"
    known = -code in set(signal.Signals)
    return f"was killed by {signal.Signals(-code).name if known else f'signal {-code}'}"


def last_reading(link: Link) -> str:
    if not link.ready:
        return "It gave no memory reading."
    latest, growth = link.growth.latest, max(0, link.growth.latest - link.growth.at_start)
    return f"Its last memory reading was {format_size(latest)}, {format_size(growth)} above its start."


def advice(link: Link, code: int | None) -> str:
    if code == -signal.SIGKILL:
        return (
            "SIGKILL usually means that the system ran out of memory: "
            "lower num_workers, memory_budget or worker_memory_limit."
        )
    if not link.ready and code is not None and code > 0:
        return (
            "Its traceback is on stderr. Under 'spawn' and 'forkserver' a script must keep its work "
            "under `if __name__ == '__main__':`."
        )
    if code is None:
        return "Its parent process died too, so the cause is not known."
    return stack(link) or "Run with num_workers=0 to see the fault in the calling process."


def stack(link: Link) -> str:
    text = link.status.stack()
    return text and f"Its stack:\n{text}"
