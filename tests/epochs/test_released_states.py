"""Checkpoints of both released formats, resumed by programs that pass no ``mode``.

``record`` wrote each stored file with that release on the path. ``saved_with`` has the arguments that only
the saving run was given.
"""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import IterableWrapper, keep_all
from torch.utils import data

import torchdata_ext
from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

FIXTURES = Path(__file__).parents[1] / "fixtures"
COUNT = 16


def drawn(index):
    return index + (random.random() + np.random.rand() + float(torch.rand(()))) / 3


def from_rng(index):
    return index + torchdata_ext.rng().random()


def large(index):
    return np.full(20_000, drawn(index))


def joined(samples):
    return torch.tensor(samples) + random.random()


class Indexed(data.Dataset):
    def __init__(self, load=drawn):
        self.load = load

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        return self.load(index)


class Owning(Indexed):
    def __init__(self):
        self.generators = random.Random(1), np.random.default_rng(2), np.random.RandomState(3)

    def __getitem__(self, index):
        return index + sum(generator.random() for generator in self.generators) / 3


class Stream(data.IterableDataset):
    def __init__(self, load=drawn):
        self.load, self.rng = load, random.Random(4)

    def order(self):
        return self.rng.sample(range(COUNT), COUNT)

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.load, self.order()[info.id :: info.num_workers] if info else self.order())


class ByEpoch(Stream):
    stage = 0

    def set_epoch(self, epoch):
        self.stage = epoch

    def order(self):
        return random.Random(self.stage).sample(range(COUNT), COUNT)


class SeedsItself(Stream):
    def set_epoch(self, epoch):
        self.rng.seed(epoch)


def loader(dataset, **arguments):
    arguments = {"num_workers": 2, "generator": torch.Generator().manual_seed(3), **arguments}
    return DataLoader(dataset, 2, **arguments)


def graph(pipe, **arguments):
    made = DataLoader2(pipe.batch(2).collate(), reading_service=MemoryAwareReadingService(2, **arguments))
    made.seed(7)
    return made


def shuffled():
    return IterableWrapper(range(COUNT)).shuffle()


def with_own_sampler(dataset, **arguments):
    return loader(dataset, sampler=data.RandomSampler(dataset, generator=torch.Generator()), **arguments)


AS_TORCH = {"mode": "torch"}
# By name: what makes the loader, and ``saved_with``.
VERSION_1 = {
    "new workers": (lambda **more: loader(Indexed(), shuffle=True, **more), {}),
    "persistent": (lambda **more: loader(Indexed(), shuffle=True, persistent_workers=True, **more), {}),
    "no workers": (lambda **more: loader(Indexed(), shuffle=True, num_workers=0, **more), {}),
    "collate function": (lambda **more: loader(Indexed(), shuffle=True, collate_fn=joined, **more), {}),
    "pooled graph": (lambda **more: graph(shuffled().sharding_filter().map(drawn), **more), {}),
    "graph with a head": (lambda **more: graph(shuffled().map(drawn).sharding_filter(), **more), {}),
    "replicas": (lambda **more: graph(shuffled().sharding_filter().map(drawn), **more), {"mode": "replicas"}),
    "filter": (lambda **more: graph(shuffled().sharding_filter().filter(keep_all).map(drawn), **more), {}),
}
VERSION_2 = {
    **VERSION_1,
    "own generators": (lambda **more: with_own_sampler(Owning(), **more), {}),
    "own generators, graph": (lambda **more: graph(from_dataset(Owning()).shuffle(), **more), {}),
    "stream": (lambda **more: loader(Stream(), **more), {}),
    "stream, persistent": (lambda **more: loader(Stream(large), persistent_workers=True, **more), {}),
    "called set_epoch": (lambda **more: loader(ByEpoch(), persistent_workers=True, **more), {}),
    "set_epoch seeds": (lambda **more: loader(SeedsItself(), **more), {}),
    "added shuffle": (
        lambda **more: loader(IterableWrapper(range(COUNT)).sharding_filter(), shuffle=True, **more),
        {},
    ),
    "torch": (lambda **more: loader(Indexed(), shuffle=True, **more), AS_TORCH),
    "torch, own generators": (lambda **more: with_own_sampler(Owning(), **more), AS_TORCH),
    "torch, rng": (lambda **more: loader(Indexed(from_rng), shuffle=True, **more), AS_TORCH),
    "torch, rng, no workers": (lambda **more: loader(Indexed(from_rng), num_workers=0, **more), AS_TORCH),
    "torch, stream": (lambda **more: loader(Stream(from_rng), **more), AS_TORCH),
    "torch, large stream": (lambda **more: loader(Stream(large), **more), AS_TORCH),
}
CASES = {1: VERSION_1, 2: VERSION_2}
pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was set")


def rows(batches):
    return [[round(value, 6) for value in batch.reshape(len(batch), -1)[:, 0].tolist()] for batch in batches]


def epoch(made, number):
    getattr(getattr(made, "dataset", None), "set_epoch", int)(number)
    return iter(made)


def record(version):
    stored = {}
    for name, (make, saved_with) in CASES[version].items():
        made = make(**saved_with)
        list(epoch(made, 0))
        batches = epoch(made, 1)
        next(batches), next(batches), next(batches)
        state, rest = made.state_dict(), rows(batches)
        stored[name] = {"state": state, "rest": rest, "between": made.state_dict()}
        stored[name]["later"] = [rows(epoch(made, 2)), rows(epoch(made, 3))]
    if version == 2:
        made = loader(ByEpoch())
        list(made)
        next(batches := iter(made))
        stored["relied on hooks"] = {"state": made.state_dict(), "rest": rows(batches)}
        objects = loader(range(COUNT), on_error="skip"), MemoryAwareReadingService(2, on_error="skip")
        (FIXTURES / "loaders_v2.pickle").write_bytes(pickle.dumps(objects, 4))
    (FIXTURES / f"default_states_v{version}.json").write_text(json.dumps(stored, separators=(",", ":")))


def stored_case(version, name):
    return json.loads((FIXTURES / f"default_states_v{version}.json").read_text())[name]


EVERY_CASE = pytest.mark.parametrize(("version", "name"), [(v, name) for v in CASES for name in CASES[v]])


@EVERY_CASE
def test_a_state_from_mid_epoch_goes_on_as_that_release_would_have_also_when_saved_again(version, name):
    case, (make, _) = stored_case(version, name), CASES[version][name]
    first, second, third = make(), make(), make()
    first.load_state_dict(case["state"])
    found = rows([next(batches := epoch(first, 1))])
    if name == "torch, own generators":  # the older state is replayed, but a new one does not hold them
        second = first
        found += rows(batches)
    else:
        second.load_state_dict(first.state_dict())
        found += rows(epoch(second, 1))
    assert found == case["rest"]
    third.load_state_dict(second.state_dict())

    assert rows(epoch(second, 2)) == rows(epoch(third, 2)) == case["later"][0]


@EVERY_CASE
def test_so_does_one_from_between_epochs(version, name):
    case, made = stored_case(version, name), CASES[version][name][0]()
    made.load_state_dict(case["between"])
    assert [rows(epoch(made, 2)), rows(epoch(made, 3))] == case["later"]


def test_a_replay_that_relied_on_hooks_names_them():
    case, unasked, asked = stored_case(2, "relied on hooks"), loader(ByEpoch()), loader(ByEpoch(), hooks=True)
    unasked.load_state_dict(case["state"])
    with pytest.raises(ValueError, match="hooks=True"):
        list(unasked)
    asked.load_state_dict(case["state"])
    assert rows(asked) == case["rest"]


@pytest.mark.skipif(torch.__version__ < "2.3", reason="it holds a generator of a newer torch")
def test_a_pickled_loader_and_service_keep_their_arguments():
    made, service = pickle.loads((FIXTURES / "loaders_v2.pickle").read_bytes())
    assert (made.mode, made.on_error, service.mode, service.on_error) == ("auto", "skip") * 2
    assert torch.cat(list(made)).tolist() == list(range(COUNT))
    with DataLoader2(IterableWrapper(range(3)), reading_service=service) as served:
        assert list(served) == [0, 1, 2]
