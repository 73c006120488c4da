"""Shortcuts for cheap samples give what the long way gives: whole tensors and quick collation."""

import numpy as np
import pytest
import torch
from support import assert_same
from torch.utils import data

from torchdata_ext import DataLoader, from_dataset
from torchdata_ext._compat import torch_compat
from torchdata_ext._samples.tail_runner import TailRunner


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return [2 * tensor[index] for tensor in self.tensors]


def tensors():
    return torch.rand(90, 3, 2), torch.arange(90), torch.rand(90) < 0.5, torch.rand(90, 2).bfloat16()


TABLES = {
    "TensorDataset": (lambda: data.TensorDataset(*tensors()), True),
    "tensor": (lambda: torch.rand(90, 4), True),
    "split": (
        lambda: data.random_split(data.Subset(data.TensorDataset(*tensors()), range(80)), [70, 10])[0],
        True,
    ),
    "negative indices": (lambda: data.Subset(data.TensorDataset(*tensors()), range(-40, 0)), False),
    "transposed": (lambda: data.TensorDataset(torch.rand(4, 90).T), False),
    "subclass": (lambda: Doubled(*tensors()), False),
}


@pytest.mark.pairwise
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("mode", [None, "pooled"])
def test_whole_tensors_give_torchs_batches(make_loader, monkeypatch, name, workers, mode):
    make, is_selected = TABLES[name]
    dataset, select, selections = make(), TailRunner.select, []
    monkeypatch.setattr(TailRunner, "select", lambda *a: selections.append(select(*a)) or selections[-1])
    order = torch.randperm(len(dataset)).tolist()
    assert_same(
        list(DataLoader(dataset, 8, sampler=order, num_workers=workers, mode=mode)),
        list(data.DataLoader(dataset, 8, sampler=order)),
    )
    graph = make_loader(
        from_dataset(dataset).sharding_filter().batch(8).collate(), num_workers=workers, mode=mode
    )
    assert_same(list(graph), list(data.DataLoader(dataset, 8)))
    assert workers or {selection is not None for selection in selections} == {is_selected}


def test_an_index_out_of_range_fails_as_under_torch_and_a_batch_is_no_view():
    dataset = data.TensorDataset(torch.arange(4.0))
    batches = iter(DataLoader(dataset, 2, sampler=[0, 1, 2, 9]))
    next(batches)[0].add_(1)
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        next(batches)
    assert dataset.tensors[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "i8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 3)])
def test_small_arrays_and_numbers_collate_as_under_torch(dtype, shape):
    arrays = [np.full(shape, number, dtype) for number in range(3)]
    for samples in (arrays, [a[()] for a in arrays], [a.T for a in arrays], [*arrays, np.ones(shape, "f8")]):
        ours, torchs = torch_compat.collate(samples), data.default_collate(samples)
        assert (ours.dtype, ours.shape, ours.tolist()) == (torchs.dtype, torchs.shape, torchs.tolist())
        assert ours.resize_(1000).shape == (1000,)


def test_arrays_of_different_shapes_fail_as_under_torch():
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        torch_compat.collate([np.zeros(2), np.zeros(3)])
