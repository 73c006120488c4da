"""Checkpoints in format version 2. ``record`` wrote the stored file with the release that brought it."""

import json
import pickle
from pathlib import Path

import pytest
from promises.test_resuming_states import noisy
from support import IterableWrapper

from streams.on_ranks import decode, packed
from streams.sources import Counting, InIterator, Rows, ShuffledAtStart, loader_of, plain, resumed, stopped
from streams.test_pipes import few_lazily
from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset

STORED = Path(__file__).parents[1] / "fixtures/stream_states_v2.json"
PIPE = STORED.with_name("pipe_state_v1.pickle")
pytestmark = pytest.mark.filterwarnings("ignore:In epoch")


def served(pipe, workers=0, **options):
    loader = DataLoader2(pipe.batch(3), reading_service=MemoryAwareReadingService(workers, **options))
    loader.seed(7)
    return loader


def torchs_pipes():
    pipe = from_dataset(range(12)).shuffle().concat(IterableWrapper(Rows(9))).sharding_filter()
    return pipe.shuffle(buffer_size=4).flatmap(few_lazily).cycle(2).header(30)


def ours():
    return from_dataset(Rows()).cached_map(abs, "1MiB").bounded_prefetch(500).bounded_shuffle(500)


LOADERS = {
    "dataset": lambda: loader_of(Rows(read=noisy)),
    "iterator": lambda: loader_of(InIterator(), 2),
    "shuffled at its start": lambda: loader_of(ShuffledAtStart()),
    "sampler": lambda: loader_of(range(40), sampler=Rows()),
    "map-style": lambda: loader_of(Counting(), 2, persistent_workers=True),
    "shards": lambda: loader_of(packed(), num_shards=2, on_error="skip"),
    "shards, service": lambda: served(packed(), num_shards=2, on_error="skip"),
    "head": lambda: served(from_dataset(Rows()).sharding_filter().map(decode), on_error="skip"),
    "torch's pipes": lambda: served(torchs_pipes()),
    "our pipes": lambda: served(ours()),
}


def record():
    stored = {}
    for name, make in LOADERS.items():
        before, state = stopped(make(), 5)
        rest = plain(whole := make())[len(before) :]
        stored[name] = {"state": state, "rest": rest, "between": whole.state_dict(), "next": plain(whole)}
    STORED.write_text(json.dumps(stored, separators=(",", ":")))
    next(rows := iter(pipe := ours()))
    PIPE.write_bytes(pickle.dumps((pipe.state_dict(), list(rows)), 4))


@pytest.mark.parametrize("name", LOADERS)
def test_a_version_2_state_resumes(name):
    case = json.loads(STORED.read_text())[name]
    assert resumed(LOADERS[name](), case["state"]) == case["rest"]
    assert resumed(LOADERS[name](), case["between"]) == case["next"]


def test_a_version_1_state_of_a_pipe_resumes():
    state, rest = pickle.loads(PIPE.read_bytes())
    (pipe := ours()).load_state_dict(state)
    assert list(pipe) == rest
