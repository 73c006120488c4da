"""Threads and coroutines against worker processes. Markdown goes to stdout.

`sleep` and `http` are the workload `remote_store`, with 64 samples in flight in every loader. `jpeg`
computes. Each loader has a fresh process, and is measured as by `python -m benchmarks`.
"""

import argparse
import contextlib
import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import photo, remote_store
from benchmarks.loaders import obstacle
from benchmarks.measure import Run, RunFailed
from benchmarks.records import Figures, median_of
from benchmarks.report import table
from benchmarks.workloads import WORKLOADS, AsyncWorkload, Workload

_IN_FLIGHT = 64
_TIMEOUT_S = 120

Cases = dict[str, tuple[str, Workload]]  # by title: a loader's name, and its workload


def _ours(workload: Workload, workers: int, concurrency: int | None) -> tuple[str, Workload]:
    return "dataloader", replace(workload, workers=workers, service_arguments={"concurrency": concurrency})


def _remote_store(load: Callable[..., Any], load_async: Callable[..., Any]) -> Cases:
    settings = {"spdl": "samples", "grain": "threads samples"}
    shared = {"items": 6400, "batch_size": 32, "workers": _IN_FLIGHT, "step_s": 0, "epochs": 2}
    plain = Workload(load, **shared, peer_settings=settings)
    awaited = AsyncWorkload(load_async, **shared, peer_settings=settings)
    return {
        "Ours, threads, no workers": _ours(plain, 0, _IN_FLIGHT),
        "Ours, coroutines, no workers": _ours(awaited, 0, _IN_FLIGHT),
        "Ours, threads, 1 worker": _ours(plain, 1, _IN_FLIGHT),
        "Ours, coroutines, 1 worker": _ours(awaited, 1, _IN_FLIGHT),
        "SPDL, threads": ("spdl", plain),
        "SPDL, coroutines": ("spdl", awaited),
        "Grain, threads": ("grain", plain),
        f"Torch, {_IN_FLIGHT} workers": ("torch", plain),
    }


def _jpeg(picture: Path) -> Cases:
    workload = replace(WORKLOADS["jpeg"], items=1024).with_photo(photo.as_jpeg(picture))
    return {
        "Neither workers nor threads": _ours(workload, 0, None),
        "2 threads": _ours(workload, 0, 2),
        "4 threads": _ours(workload, 0, 4),
        "2 workers": _ours(workload, 2, None),
    }


def _one_round(cases: Cases) -> dict[str, Figures]:
    with contextlib.ExitStack() as stack:
        runs = {title: Run(*case, _TIMEOUT_S) for title, case in cases.items()}
        for run in runs.values():
            stack.callback(run.close)
        for run in runs.values():
            run.await_imports()
        return {title: run.measure() for title, run in runs.items()}


def _compare(cases: Cases, options: argparse.Namespace, limit: float | None) -> str:
    for title, case in list(cases.items()):
        if options.only not in title:
            del cases[title]
        elif reason := obstacle(*case):
            print(f"{title} is left out: {reason}.", file=sys.stderr)
            del cases[title]
    cases = {title: (name, workload.scaled(options.scale)) for title, (name, workload) in cases.items()}
    rounds = [_one_round(cases) for _ in range(options.rounds)]
    medians = {title: median_of([one[title] for one in rounds]) for title in cases}
    rows = []
    for title, figures in medians.items():
        ratio = figures.samples_per_s / (limit or next(iter(medians.values())).samples_per_s)
        shown = f"{ratio:.0%}" if limit else f"{ratio:.2f}"
        rows.append([title, f"{figures.samples_per_s:,.0f}", shown, f"{figures.peak_mib:,.0f}"])
    return table(["Loader", "Samples/s", "Of the limit" if limit else "Ratio", "Peak MiB"], rows)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.concurrency", description=__doc__)
    parser.add_argument("workload", choices=["sleep", "http", "jpeg"])
    parser.add_argument("--rounds", type=int, default=1, help="default: 1")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of items")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the rows whose titles have this text")
    parser.add_argument("--photo", type=Path, default=photo.sample_photo(), help="the picture for jpeg")
    options, limit = parser.parse_args(argv), _IN_FLIGHT / remote_store.LATENCY_S
    with contextlib.ExitStack() as stack:
        if options.workload == "sleep":
            cases = _remote_store(remote_store.sleep, remote_store.sleep_async)
        elif options.workload == "http":
            port = stack.enter_context(remote_store.server())
            cases = _remote_store(partial(remote_store.get, port), partial(remote_store.get_async, port))
        elif options.photo is None:
            parser.error("jpeg needs a picture: give --photo, or let `make bench` install one")
        else:
            cases, limit = _jpeg(options.photo), None
        gil = "" if getattr(sys, "_is_gil_enabled", lambda: True)() else ", free-threaded"
        print(f"{options.workload}, on Python {platform.python_version()}{gil}\n")
        try:
            print(_compare(cases, options, limit))
        except RunFailed as error:
            sys.exit(f"A loader failed: {error}")


if __name__ == "__main__":
    main()
