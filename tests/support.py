"""Samples, comparisons and cross-process signals that several test files share."""

import gc
import io
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import sysconfig
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import torchdata_ext  # noqa: F401  (before torchdata)

# isort: split
import json

from torchdata.dataloader2 import DataLoader2 as StockLoader
from torchdata.datapipes.iter import IterableWrapper

__all__ = ["IterableWrapper", "StockLoader"]

MIB = 1 << 20


def slow(value):
    """A test's case that `make test` leaves to `make test-all`."""
    return pytest.param(value, marks=pytest.mark.slow)


def seeds(quick, total):
    return [seed if seed < quick else slow(seed) for seed in range(total)]


def numbers(count):
    return IterableWrapper(range(count))


def seeded():
    return torch.Generator().manual_seed(3)


def same(x):
    return x


def twice(x):
    return [x, x]


def keep_all(x):
    return True


def draws(index):
    return {"index": index, "python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(())}


class Filled:
    """A sample of `size` bytes that shows its index in every one of them."""

    def __init__(self, size):
        self.size = size

    def __call__(self, index):
        return {"data": np.full(self.size // 4, index, np.int32), "index": index}


def assert_filled(batch):
    assert (batch["data"] == batch["index"][:, None]).all()


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def assert_same(actual, expected):
    """Equal in type, dtype, shape and value, all the way down."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert _bytes(actual) == _bytes(expected)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(actual, expected)
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert actual == expected


def _bytes(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def explained(loader):
    return " ".join(getattr(loader, "reading_service", loader).explain().split())


def stored(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Log:
    """Lines that any process can append."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def __call__(self, item):
        with self.path.open("a") as file:
            file.write(f"{item}\n")
        return item

    def lines(self):
        return self.path.read_text().splitlines()


class DieOnce:
    """Passes items on, but kills the first process that meets each of `victims`."""

    def __init__(self, folder, victims, key=same):
        self.folder, self.victims, self.key = Path(folder), victims, key

    def __call__(self, item):
        if self.key(item) in self.victims:
            try:
                (self.folder / f"died-{self.key(item)}").touch(exist_ok=False)
            except FileExistsError:
                return item
            os.kill(os.getpid(), signal.SIGKILL)
        return item


def wait_until(condition):
    """For a state that nothing announces. The test's own time limit ends a wait that fails."""
    while not condition():
        time.sleep(0.005)


def in_forked_child(check):
    child = multiprocessing.get_context("fork").Process(target=check)
    child.start()
    child.join(30)
    code = child.exitcode
    child.kill()
    child.join()
    child.close()
    assert code == 0


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _proc_kib(pid, name, keys):
    lines = Path(f"/proc/{pid}/{name}").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(keys))


def anonymous_bytes(pid):
    return _proc_kib(pid, "status", ("RssAnon",))


def private_bytes(pids):
    """Anonymous memory, with each page that the processes share counted once."""
    return sum(_proc_kib(pid, "smaps_rollup", ("Pss_Anon",)) for pid in pids)


FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
READS_STACKS = pytest.mark.skipif(FREE_THREADED, reason="other threads' stacks are read only under the GIL")


def tree():
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


def shared_bytes(pids=None):
    """The pages of our shared buffers that any of these processes holds, mapped or open."""
    files = {}
    for pid in pids or tree():
        for entry in Path(f"/proc/{pid}/fd").iterdir():
            try:
                if "memfd:torchdata_ext" in os.readlink(entry):
                    status = entry.stat()
                    files[status.st_ino] = status.st_blocks * 512
            except FileNotFoundError:
                pass
    mapped, inode = {}, None
    for pid in pids or tree():
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            words = line.split()
            if not words[0].endswith(":"):
                inode = int(words[4]) if "memfd:torchdata_ext" in line else None
            elif inode and words[0] == "Rss:":
                mapped[inode] = max(mapped.get(inode, 0), int(words[1]) * 1024)
    return sum({**mapped, **files}.values())


def shared_bytes_after_a_fork():
    """Without the GIL, a batch that was alive during a fork is freed only by a collection, or by two."""
    if FREE_THREADED:
        gc.collect()
        gc.collect()
    return shared_bytes()


def start_script(tmp_path, source, *arguments, **options):
    """Run a program that can import this module. With ``forks=False`` it has Python's own start method."""
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(source))
    paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    if options.pop("forks", True) and multiprocessing.get_all_start_methods()[0] != "fork":
        paths.append(str(Path(__file__).parent / "forking"))
    given = options.pop("env", {})
    paths[:0] = filter(None, [given.get("PYTHONPATH")])
    environment = {**os.environ, **given, "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, *options.pop("launcher", ()), str(path), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, cwd=tmp_path, **pipes, **options)


def run_script(tmp_path, source, *arguments, **options):
    """Return the output of a program that must succeed and write nothing to stderr."""
    with start_script(tmp_path, source, *arguments, **options) as process:
        output, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    return output


def restored(loader, state):
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader
