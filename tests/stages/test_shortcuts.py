"""Shortcuts for cheap samples give what the long way gives: no seeding, whole tensors, quick collation."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from support import assert_same
from torch.utils import data

from torchdata_ext import DataLoader, MemmapArray, from_dataset, rng
from torchdata_ext._compat import torch_compat
from torchdata_ext._stages import draw_analysis
from torchdata_ext._stages.tail_runner import TailRunner

TABLE = np.arange(96, dtype=np.float32).reshape(24, 4)


def cast(row):
    return torch.from_numpy(row.astype(np.int64))


def jitter(row):
    return row + np.float32(random.random())


def imports_its_own(row):
    import random

    return row + random.random()


@dataclasses.dataclass
class Rows(data.Dataset):
    transform: object = None

    def __len__(self):
        return len(TABLE)

    def __getitem__(self, index):
        return {
            "row": self.transform(self._row(index)) if self.transform else self._row(index),
            "index": index,
        }

    def _row(self, index):
        return TABLE[index]


class Overrides(Rows):
    def _row(self, index):
        return TABLE[index] * np.random.rand()


class Lazy:
    def __getitem__(self, index):
        return TABLE[index] * torch.rand(()).item()


class Forwards(Rows):
    def __init__(self):
        self.values = {"rows": Lazy()}

    def _row(self, index):
        return self.values["rows"][index]


class ByProperty(Rows):
    @property
    def size(self):
        return random.random()

    def _row(self, index):
        return TABLE[index] * self.size


class Records(data.Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index][0]


def with_default(row, draw=np.random.rand):
    return row * draw()


def through_closure(draw):
    return lambda row: row * draw()


QUIET = {
    "array": Rows,
    "function": lambda: Rows(cast),
    "lambda": lambda: Rows(lambda row: torch.tensor(row[:2]).float() / 2),
    "parts": lambda: data.Subset(data.ConcatDataset([Rows(), Rows()]), range(12, 36)),
}
DRAWING = {
    "random": lambda: Rows(jitter),
    "import": lambda: Rows(imports_its_own),
    "override": Overrides,
    "held object": Forwards,
    "property": ByProperty,
    "default argument": lambda: Rows(with_default),
    "closure": lambda: Rows(through_closure(random.random)),
    "tensor method": lambda: Rows(lambda row: torch.tensor(row).normal_()),
    "submodule": lambda: Rows(lambda row: torch.nn.functional.dropout(torch.tensor(row))),
    "module": lambda: Rows(lambda row, drop=torch.nn.Dropout(): drop(torch.tensor(row))),  # noqa: B008
    "getattr": lambda: Rows(lambda row: row * getattr(torch, "ra" + "nd")(()).item()),
    "rng": lambda: Rows(lambda row: row * rng().random()),
    "late record": lambda: Records([Rows()] * 100 + [Rows(jitter)] * 20),
    "late part": lambda: data.Subset(data.ConcatDataset([Rows()] * 99 + [Rows(jitter)]), range(2376, 2400)),
}


@pytest.mark.parametrize("name", [*QUIET, *DRAWING])
def test_only_code_that_cannot_draw_goes_without_seeds(name, monkeypatch):
    dataset = {**QUIET, **DRAWING}[name]()
    assert draw_analysis.may_draw([dataset.__getitem__]) == (name in DRAWING)

    def epoch(workers):
        torch.manual_seed(0)
        return list(DataLoader(dataset, 5, shuffle=not workers or None, num_workers=workers))

    found = epoch(0), epoch(2)
    monkeypatch.setattr(draw_analysis, "may_draw", lambda _: True)
    assert_same(found, (epoch(0), epoch(2)))


def test_our_own_sources_are_known_not_to_draw(tmp_path):
    np.save(tmp_path / "rows.npy", TABLE)
    assert not draw_analysis.may_draw([from_dataset(MemmapArray(tmp_path / "rows.npy"))._function(), cast])
    assert draw_analysis.may_draw([from_dataset(Rows(jitter))._function()])


def test_a_transform_that_is_set_between_epochs_is_seeded_again():
    def last_epoch(first_transform):
        torch.manual_seed(0)
        loader = DataLoader(Rows(first_transform), 5)
        list(loader)
        loader.dataset.transform = jitter
        return list(loader)

    assert_same(last_epoch(None), last_epoch(jitter))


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


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", TABLES)
def test_whole_tensors_give_torchs_batches(make_loader, monkeypatch, name, workers):
    make, is_selected = TABLES[name]
    dataset, select, selections = make(), TailRunner.select, []
    monkeypatch.setattr(TailRunner, "select", lambda *a: selections.append(select(*a)) or selections[-1])
    order = torch.randperm(len(dataset)).tolist()
    assert_same(
        list(DataLoader(dataset, 8, sampler=order, num_workers=workers)),
        list(data.DataLoader(dataset, 8, sampler=order)),
    )
    graph = make_loader(from_dataset(dataset).sharding_filter().batch(8).collate(), num_workers=workers)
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
