"""Runs and checkpoints of the release with format version 1. ``record`` wrote the stored file under it."""

import itertools
import json
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from support import draws, keep_all, seeded
from torch.utils import data
from toys import Samples, Stream

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

STORED = Path(__file__).parents[1] / "fixtures/runs_v1.json"
pytestmark = pytest.mark.filterwarnings("ignore:.*hooks=True")
settings = types.ModuleType("settings")
settings.rng = random.Random(4)
MODE = {}  # a state selects its own


class Shuffles(data.IterableDataset):
    def __init__(self, order):
        self.order, self.rng, self._stage = order, np.random.default_rng(2), 0

    def __iter__(self):
        info = data.get_worker_info()
        return map(draws, self.order(self)[info.id :: info.num_workers])


class KeepsItsEpoch(Shuffles):
    def set_epoch(self, epoch):
        self._stage = epoch

    def state_dict(self):
        return {}


def by_its_generator(stream):
    return (np.roll(stream.rng.permutation(24), stream._stage)).tolist()


def by_a_modules_generator(_):
    return settings.rng.sample(range(24), 24)


def by_the_workers_seed(_):
    info = data.get_worker_info()
    return random.Random(info.seed - info.id).sample(range(24), 24)


def loader(dataset, **arguments):
    return DataLoader(dataset, 4, **{"num_workers": 2, "generator": seeded(), **MODE, **arguments})


def graph(pipe):
    made = DataLoader2(pipe.batch(4).collate(), reading_service=MemoryAwareReadingService(2, **MODE))
    made.seed(7)
    return made


RUNS = {
    "new workers": lambda: loader(Samples(draws), shuffle=True),
    "global generator": lambda: loader(Samples(draws), shuffle=True, generator=None),
    "no workers": lambda: loader(Samples(draws), shuffle=True, num_workers=0, generator=None),
    "stream": lambda: loader(Stream(draws)),
    "graph": lambda: graph(from_dataset(Samples(draws)).shuffle().sharding_filter()),
}
# Later epochs of these may differ from that release's, but the interrupted one must end as it would have.
RESUMED = {
    **{name: RUNS[name] for name in ("new workers", "stream", "graph")},
    "stream's generator": lambda: loader(Shuffles(by_its_generator)),
    "own epoch": lambda: loader(KeepsItsEpoch(by_its_generator)),
    "own epoch, replicas": lambda: graph(from_dataset(KeepsItsEpoch(by_its_generator)).filter(keep_all)),
    "own epoch, head": lambda: graph(from_dataset(KeepsItsEpoch(by_its_generator)).sharding_filter()),
    "module's generator": lambda: loader(Shuffles(by_a_modules_generator)),
    "worker's seed": lambda: loader(Shuffles(by_the_workers_seed)),
}


def rows(batches):
    return [[batch[name].tolist()[:: 1 if name == "index" else 4] for name in batch] for batch in batches]


def three_epochs(make):
    torch.manual_seed(0)
    made = make()
    return [rows(made), rows(itertools.islice(made, 1)), rows(made)]


def record():
    stored = {"runs": {name: three_epochs(make) for name, make in RUNS.items()}, "resumed": {}}
    for name in RESUMED:
        made = RESUMED[name]()
        list(made)
        batches = iter(made)
        next(batches), next(batches)
        stored["resumed"][name] = {"state": made.state_dict(), "rest": rows(batches)}
    STORED.write_text(json.dumps(stored, separators=(",", ":")))


@pytest.mark.parametrize("name", RUNS)
def test_under_mode_auto_a_seed_gives_the_orders_and_draws_of_version_1(name, monkeypatch):
    monkeypatch.setitem(MODE, "mode", "auto")
    assert three_epochs(RUNS[name]) == json.loads(STORED.read_text())["runs"][name]


@pytest.mark.parametrize("name", RESUMED)
def test_a_version_1_state_ends_its_epoch_as_it_would_have_even_when_saved_again(name):
    case = json.loads(STORED.read_text())["resumed"][name]
    first, second = RESUMED[name](), RESUMED[name]()
    first.load_state_dict(case["state"])
    found = rows(itertools.islice(first, 1))
    second.load_state_dict(first.state_dict())
    assert found + rows(second) == case["rest"]
