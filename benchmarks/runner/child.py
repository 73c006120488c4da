"""The measured process. It imports, says so, waits for its turn, and replies with figures or a failure."""

import gc
import importlib
import os
import pickle
import socket
import sys
import traceback
import warnings
from pathlib import Path

from benchmarks.benchmark import Case, Figures


def _check_package(expected: Path) -> None:
    """Every module counts, since an editable install supplies any that the expected package lacks."""
    for name, module in list(sys.modules.items()):
        file = name.partition(".")[0] == "torchdata_ext" and vars(module).get("__file__")
        if file and not Path(file).resolve().is_relative_to(expected):
            raise RuntimeError(f"{name} was imported from {file}, not from {expected}")


def _measure(request: Path, turns: socket.socket) -> Figures:
    package = Path("torchdata_ext").resolve()  # the runner picks the version by the working directory
    with turns:
        case: Case = pickle.loads(request.read_bytes())
        for name in case.imports:
            importlib.import_module(name)
        # Or chance decides which loader's run has a full collection, which copies the forked pages.
        gc.collect()
        turns.sendall(b"!")
        if not turns.recv(1):
            sys.exit()  # the runner has gone
    figures = case.measure()
    _check_package(package)
    return figures


def _main(request: Path, reply: Path, turns: socket.socket) -> None:
    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, on purpose
    result: Figures | str
    try:
        result = _measure(request, turns)
    except Exception as error:
        traceback.print_exc()
        result = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
    reply.write_bytes(pickle.dumps(result))
    sys.stdout.flush()


if __name__ == "__main__":
    _main(Path(sys.argv[1]), Path(sys.argv[2]), socket.socket(fileno=int(sys.argv[3])))
    os._exit(0)  # unloading torch takes a second
