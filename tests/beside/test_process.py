"""What the calling process has set, or has done to it, while a loader runs."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
import types

import psutil
import pytest
import torch
from support import run_script
from torch.utils import data

from torchdata_ext import DataLoader, MemoryAwareReadingService, install


def modes_of_thread():
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    return repr((torch.is_grad_enabled(), torch.is_inference_mode_enabled(), product.dtype, product.device))


class SaysItsModes(data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return modes_of_thread()


class AwaitsFirst(SaysItsModes):
    async def __getitem__(self, index):
        await asyncio.sleep(0)
        return modes_of_thread()


MODES = {
    "none": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("dataset", [SaysItsModes, AwaitsFirst])
@pytest.mark.parametrize("mode", MODES)
def test_concurrent_samples_have_the_callers_modes(mode, dataset):
    loader = DataLoader(dataset(), 2, concurrency=2)
    with MODES[mode]():
        assert list(loader) == [[modes_of_thread()] * 2] * 2
    assert list(loader) == [[modes_of_thread()] * 2] * 2


@pytest.mark.parametrize("name", ["num_workers", "concurrency", "num_shards", "prefetch_batches"])
@pytest.mark.filterwarnings("ignore")
def test_a_count_of_a_billion_is_refused(name):
    with pytest.raises(ValueError, match=f"{name}=1000000000 is too many. Give at most"):
        DataLoader(range(8), **{name: 10**9})
    with pytest.raises(ValueError, match=f"{name}=1000000000 is too many. Give at most"):
        MemoryAwareReadingService(**{name: 10**9})


@pytest.mark.parametrize("mode", [None, "pooled"])
def test_a_break_does_not_wait_for_stopped_workers(mode):
    loader = DataLoader(range(4), 2, num_workers=2, persistent_workers=True, mode=mode)
    batches = iter(loader)
    next(batches), next(batches)
    pids = loader.stats().worker_pids
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    leaving = threading.Thread(target=[batches].clear)
    del batches
    leaving.start()
    leaving.join(30)
    still_stopped = [psutil.Process(pid).status() for pid in pids]
    for pid in pids:
        os.kill(pid, signal.SIGCONT)
    assert not leaving.is_alive() and still_stopped == [psutil.STATUS_STOPPED] * 2
    assert torch.cat(list(loader)).tolist() == [0, 1, 2, 3]
    assert loader.stats().worker_pids == pids


def test_an_escape_in_a_name_stays_text():
    dataset = type("Red\x1b[31m", (SaysItsModes,), {})()
    assert "Red?[31m[index]" in DataLoader(dataset).explain()
    with install() as installation:
        list(data.DataLoader(dataset))
    assert "Red?[31m of 4 items" in installation.report()


class OnADevice(torch.Generator):
    device = types.SimpleNamespace(type="cuda")

    def get_state(self):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")

    manual_seed = set_state = get_state


def test_a_generator_on_a_device_is_left_alone():
    dataset = SaysItsModes()
    dataset.generator = OnADevice()
    assert len(list(DataLoader(dataset, 2, num_workers=2, mode="pooled"))) == 2


def test_windows_is_refused_and_two_loaders_leave_no_socket_open(tmp_path):
    source = """
    import os, sys, warnings
    sys.platform, real = "win32", sys.platform
    try:
        import torchdata_ext
    except ImportError as error:
        print(error)
    sys.platform = real

    from torchdata_ext import DataLoader
    os.dup2(1, 2)
    warnings.simplefilter("always", ResourceWarning)
    for mode in (None, "pooled"):
        first = DataLoader(range(8), 2, num_workers=2, persistent_workers=True, mode=mode)
        for persistent in (False, True):
            second = DataLoader(range(8), 2, num_workers=2, persistent_workers=persistent, mode=mode)
            assert len(list(first)) == len(list(second)) == len(list(zip(first, second))) == 4
    """
    assert run_script(tmp_path, source).splitlines() == [
        "torchdata_ext supports Linux and macOS. On Windows, use it inside WSL 2."
    ]


def test_run_leaves_the_script_all_cpus_under_omp_proc_bind(tmp_path):
    (script := tmp_path / "cpus.py").write_text("import os; print(sorted(os.sched_getaffinity(0)))")
    command = [sys.executable, "-m", "torchdata_ext", "run", str(script)]
    output = subprocess.check_output(command, env={**os.environ, "OMP_PROC_BIND": "true"}, text=True)
    assert output.splitlines()[0] == str(sorted(os.sched_getaffinity(0)))
