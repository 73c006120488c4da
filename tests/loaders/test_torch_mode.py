"""``mode="torch"`` with samples that share memory, and late workers. test_oracle.py compares its batches."""

import time

import numpy as np
import pytest
import torch
from support import assert_same, seeded
from torch.utils import data
from toys import Samples

from torchdata_ext import DataLoader
from torchdata_ext._engine.coordinator import teardown
from torchdata_ext._transport import row_batch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def ours(dataset, size=2, **arguments):
    return DataLoader(dataset, size, **{"num_workers": 2, "generator": seeded(), **arguments}, mode="torch")


class Aliasing(Samples):
    """Later loading changes what an earlier sample shows, or does not."""

    def __init__(self, load):
        self.load, self.length, self.record = load, 8, {}
        self.array = np.zeros(40_000, np.float32)
        self.tensor = torch.zeros(40_000)

    def __getitem__(self, index):
        self.array += 1
        self.tensor += 1
        self.record["data"] = self.array.copy()
        return ALIASES[self.load](self, index)


ALIASES = {
    "array": lambda own, _: own.array,
    "view": lambda own, _: {"data": (own.array[1:].reshape(3, -1),)},
    "tensor": lambda own, _: [own.tensor],
    "detached": lambda own, _: own.tensor.detach(),
    "tensor's array": lambda own, _: own.tensor.numpy(),
    "array's tensor": lambda own, _: torch.from_numpy(own.array),
    "record": lambda own, _: own.record,
    "now and then": lambda own, index: own.array if index % 3 else own.array.copy(),
    "another type": lambda own, index: own.array.astype(np.float16 if index == 2 else np.float32),
    "fresh array": lambda own, index: {"data": own.array.copy().reshape(2, -1), "name": str(index)},
    "fresh tensor": lambda own, index: (own.tensor * 2, index),
}


@pytest.mark.parametrize("name", ALIASES)
@pytest.mark.parametrize("kept_bytes", [0, 1 << 30], ids=["a large batch", "a small one"])
def test_samples_that_share_memory_are_stacked_when_torch_stacks_them(name, kept_bytes, monkeypatch):
    monkeypatch.setattr(row_batch, "_KEPT_BYTES", kept_bytes)
    assert_same(list(ours(Aliasing(name), 4)), list(data.DataLoader(Aliasing(name), 4, num_workers=2)))


@pytest.mark.parametrize("name", ALIASES)
def test_only_the_others_are_freed_as_soon_as_they_are_loaded(name):
    if name == "fresh tensor" and not hasattr(torch._C, "_storage_Use_Count"):
        pytest.skip("this torch cannot tell")
    dataset = Aliasing(name)
    unshared = row_batch._is_unshared([dataset[1]])
    assert unshared == name.startswith(("fresh", "another"))


def test_a_worker_without_a_batch_may_take_long_to_start(monkeypatch):
    monkeypatch.setattr(teardown, "STOP_GRACE_S", 0.1)
    loader = ours(range(2), persistent_workers=True, worker_init_fn=time.sleep)
    assert [len(list(loader)) for _ in range(2)] == [1, 1]


def test_the_figures_and_the_explanation_name_the_mode():
    list(loader := ours(range(2)))
    assert loader.stats().mode == "torch" and "mode='torch'" in loader.explain()
