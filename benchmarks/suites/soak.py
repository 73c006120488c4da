"""A long run of epochs with kills, breaks, resumes and new loaders.

Every batch is compared with the batch of an undisturbed loader. A watchdog ends a run that hangs. Memory,
descriptors, threads and processes are read with a loader alive, near the start and at the end, and again
after the last shutdown. The seed decides what is done; the moment that a kill hits is up to the machine.
"""

import faulthandler
import multiprocessing
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import partial

from benchmarks.benchmark import Benchmark, Case, Figures, Scratch, Table
from benchmarks.options import Option, at_least
from benchmarks.soak.run import HANG_S, Soak


def _measure(epochs: int, kills: int, seed: int, method: str) -> Figures:
    multiprocessing.set_forkserver_preload(["torchdata_ext"])
    faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)  # for the set-up
    warnings.filterwarnings("ignore", ".*It is replaced|In epoch|.*workers idle")
    return {"text": "\n".join(Soak(epochs, kills, seed, method).run())}


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    measure = partial(_measure, options.epochs, options.kills, options.seed, options.method)
    yield Table("Soak", [Case("soak", measure)], columns=[], side_by_side=1)


BENCHMARK = Benchmark(
    _tables,
    [
        Option("--epochs", "at least so many", 1000, type=at_least(1)),
        Option("--kills", "of the loaders' processes", 500, type=at_least(0)),
        Option("--seed", "decides what is done", 0, type=int),
        Option("--method", "of starting workers", "fork", choices=multiprocessing.get_all_start_methods()),
    ],
)
