"""What a dataset shares between processes is shared with spawned workers too."""

import ctypes
import multiprocessing
import os
import signal
import sys

import pytest
import torch
from support import is_gone, numbers, run_script, wait_until

from torchdata_ext import DataLoader

METHODS = pytest.mark.parametrize("method", ["spawn", "forkserver"])


class Point(ctypes.Structure):
    _fields_ = (("x", ctypes.c_int),)


class Tagged(torch.Tensor):
    pass


class Dials(torch.utils.data.Dataset):
    """Each sample is a reading of every kind of shared memory."""

    def __init__(self, method):
        context = multiprocessing.get_context(method)
        self.grid = torch.zeros(4, 4).share_memory_()
        self.module = torch.nn.BatchNorm1d(2).share_memory()
        newer = getattr(torch, "uint16", torch.int16)  # torch pickles its newer dtypes in another way
        self.tensors = [
            self.grid[1:, 2],
            self.grid[0].expand(3, -1),
            self.grid[3].as_subclass(Tagged),
            torch.zeros(2, dtype=newer).share_memory_(),
            torch.zeros(2, requires_grad=True).share_memory_(),
        ]
        self.values = [context.Value("i"), context.RawValue("d")]
        self.arrays = [context.Array("i", 3), context.RawArray("h", 3)]
        self.point, self.event = context.Value(Point), context.Event()
        self.private, self.empty = torch.ones(100_000), torch.zeros(0).share_memory_()

    def turn_to(self, number):
        for tensor in (*self.tensors, *self.module.state_dict().values()):
            tensor.detach().as_strided((1,), (1,)).copy_(torch.tensor([number]))
        for value in self.values:
            value.value = number
        for array in self.arrays:
            array[2] = number
        self.point.x = number
        self.event.set()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        assert self.event.is_set() and self.grid.is_shared() and not self.private.is_shared()
        assert type(self.module.weight) is torch.nn.Parameter and type(self.tensors[2]) is Tagged
        tensors = (*self.tensors, *self.module.state_dict().values())
        return {
            *(tensor.flatten()[0].item() for tensor in tensors),
            *(value.value for value in self.values),
            *(array[2] for array in self.arrays),
            self.point.x,
        }


@METHODS
@pytest.mark.parametrize("front", ["DataLoader", "service"])
def test_workers_and_their_replacements_see_later_writes(make_loader, front, method):
    dials = Dials(method)
    arguments = {"num_workers": 1, "multiprocessing_context": method, "mode": "pooled"}
    if front == "service":
        loader = make_loader(numbers(2).sharding_filter().map(dials.__getitem__), **arguments)
    else:
        loader = DataLoader(dials, None, collate_fn=set, persistent_workers=True, **arguments)
    for number in (1, 2):
        dials.turn_to(number)
        assert list(loader) == [{number}] * 2
    (pid,) = getattr(loader, "reading_service", loader).stats().worker_pids
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(pid))
    dials.turn_to(3)
    with pytest.warns(Warning, match="SIGKILL"):
        assert list(loader) == [{3}] * 2
    dials.turn_to(4)
    assert list(loader) == [{4}] * 2
    assert not dials.private.is_shared()


class Marks(torch.utils.data.Dataset):
    def __init__(self, tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors)

    def __getitem__(self, index):
        return self.tensors[index].add_(index).item()


@pytest.mark.skipif(sys.platform != "linux", reason="opens descriptors through /proc")
def test_more_shared_tensors_than_a_fork_server_passes_descriptors_for():
    marks = Marks([torch.zeros(1).share_memory_() for _ in range(300)])
    loader = DataLoader(marks, 100, num_workers=1, multiprocessing_context="forkserver")
    assert torch.cat(list(loader)).tolist() == torch.cat(marks.tensors).tolist() == list(range(300))


def test_a_tensor_over_a_deleted_file_is_copied(tmp_path):
    (tmp_path / "data").write_bytes(bytes(4))
    tensor = torch.from_file(str(tmp_path / "data"), shared=False, size=1)
    (tmp_path / "data").unlink()
    loader = DataLoader(
        Marks([torch.ones(1), tensor]), None, num_workers=1, multiprocessing_context="forkserver"
    )
    assert (list(loader), tensor.item()) == ([1, 1], 0)


BY_NAME = """
    import gc, multiprocessing, os, sys, torch
    from torchdata_ext import DataLoader

    class Epochs(torch.utils.data.Dataset):
        def __init__(self):
            self.epoch = torch.tensor(0).share_memory_()

        def __setstate__(self, state):
            self.epoch = state["epoch"].share_memory_()  # as Hugging Face's IterableDataset does

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return int(self.epoch)

    if __name__ == "__main__":
        torch.multiprocessing.set_sharing_strategy("file_system")
        dataset = Epochs()
        path = "/dev/shm" + dataset.epoch.untyped_storage()._share_filename_cpu_()[1].decode()
        loader = DataLoader(
            dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context=sys.argv[1]
        )
        for number in (5, 7):
            dataset.epoch.fill_(number)
            print(*loader)
        del loader
        gc.collect()
        print(os.path.exists(path))
        del dataset
        gc.collect()
        print(os.path.exists(path))
"""


@METHODS
@pytest.mark.skipif(sys.platform != "linux", reason="looks in /dev/shm")
def test_a_tensor_that_is_shared_by_name_is_seen_and_then_freed(tmp_path, method):
    assert run_script(tmp_path, BY_NAME, method).split() == ["5", "7", "True", "False"]
