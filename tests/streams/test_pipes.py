"""The state of graphs: torch's pipes, ours and the user's, against an epoch that never stopped."""

import pickle
import random

import numpy as np
import pytest
from mishaps import notices
from support import DieOnce, IterableWrapper, Log, numbers, seeds
from torch.utils.data import IterDataPipe

from streams.sources import STYLES, Packer, Restarting, Rows, loader_of, plain, resumed, stopped
from torchdata_ext import SharedList, from_dataset


def jitter(row):
    return row + random.randrange(3)


def mostly(row):
    return np.random.rand() < 0.8


def few(row):
    return [row] * (row % 3)


def few_lazily(row):
    yield from few(row)


class InBulk:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return list(indices)


def some_source(rng):
    return rng.choice(
        [
            lambda: from_dataset(rng.choice(STYLES)(50)),
            lambda: from_dataset(range(50)).shuffle(),
            lambda: from_dataset(InBulk()),
            lambda: from_dataset(SharedList(range(30))).concat(numbers(20).shuffle(buffer_size=5)),
            lambda: from_dataset(range(50)).zip(from_dataset(Restarting(45))).map(sum),
            lambda: IterableWrapper(Restarting(50)),
        ]
    )()


STEPS = [
    lambda pipe: pipe.map(jitter),
    lambda pipe: pipe.filter(mostly),
    lambda pipe: pipe.flatmap(few),
    lambda pipe: pipe.flatmap(few_lazily),
    lambda pipe: pipe.shuffle(buffer_size=7),
    lambda pipe: pipe.bounded_shuffle(400),
    lambda pipe: pipe.bounded_prefetch(2000),
    lambda pipe: pipe.cached_map(abs, "1MiB"),
    lambda pipe: pipe.batch(2).unbatch(),
    lambda pipe: pipe.header(30),
    lambda pipe: pipe.cycle(2),
    lambda pipe: pipe.probe("seen"),
    lambda pipe: Packer(pipe.map(few), 2).unbatch(),
]


def some_graph(seed):
    rng = random.Random(seed)
    pipe, steps = some_source(rng), rng.sample(STEPS, rng.randint(1, 4))
    steps.insert(rng.randint(0, len(steps)), lambda pipe: pipe.sharding_filter())
    for step in steps:
        pipe = step(pipe)
    return pipe.batch(3)


@pytest.mark.parametrize("seed", seeds(12, 60))
def test_any_graph_resumes_from_its_state_with_the_batches_that_a_replay_gives(
    make_loader, monkeypatch, seed
):
    rng, workers = random.Random(seed), 2 * (seed % 4 == 0)
    with monkeypatch.context() as patch:  # this run has no cursors
        patch.setattr("torchdata_ext._pipes.savable.obstacle", lambda root: "it is the oracle")
        with notices():
            expected = plain(make_loader(some_graph(seed), num_workers=workers))
    steps = rng.randint(min(2, len(expected)), len(expected))
    before, state = stopped(make_loader(some_graph(seed), num_workers=workers), steps)
    assert before + resumed(make_loader(some_graph(seed), num_workers=workers), state) == expected


def packed(log=int, die=int):
    pipe = from_dataset(Restarting(90, lambda row: die(log(row)))).bounded_shuffle(1000).map(few)
    return Packer(pipe, 4).map(sum)


@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("front", ["loader", "service"])
def test_shuffled_and_packed_rows_are_read_once(make_loader, tmp_path, front, workers):
    def load(pipe):
        return (
            loader_of(pipe, workers) if front == "loader" else make_loader(pipe.batch(3), num_workers=workers)
        )

    expected, log = plain(load(packed())), Log(tmp_path / "log")
    before, state = stopped(load(packed()), 4)
    loader = load(packed(log, DieOnce(tmp_path, {88} if workers else ())))
    assert before + resumed(loader, state) == expected
    assert min(map(int, log.lines())) >= 48


@pytest.mark.parametrize("workers", [0, 2])
def test_the_head_of_a_pooled_plan_resumes_on_other_workers(make_loader, tmp_path, workers):
    def load(workers, read=int):
        return make_loader(
            from_dataset(Rows(40, read)).sharding_filter().map(jitter).batch(3), num_workers=workers
        )

    whole, log = load(1), Log(tmp_path / "log")
    before, state = stopped(load(2 - workers), 5)
    loader = load(workers, log)
    assert before + resumed(loader, state) == plain(whole) and len(log.lines()) == 25
    assert resumed(load(3), loader.state_dict()) == plain(whole) == plain(loader)


class Covering(Packer):
    def state_dict(self):
        return {**super().state_dict(), "source": self.source.state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.source.load_state_dict(state["source"])


class Skipping(IterDataPipe):
    """It finds its place by reading its source again."""

    def __init__(self, source, size):
        self.source, self.given, self.loaded = source, 0, 0

    def __iter__(self):
        self.given, self.loaded = self.loaded, 0
        for number, item in enumerate(self.source):
            if number >= self.given:
                self.given += 1
                yield item

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.loaded = state["given"]


@pytest.mark.parametrize("cls", [Covering, Skipping])
def test_a_pipe_that_looks_after_its_source_by_itself(make_loader, cls):
    def load():
        return make_loader(cls(from_dataset(Restarting()).map(few), 2))

    before, state = stopped(load(), 9)
    assert before + resumed(load(), state) == plain(load())


class Numbering:
    def __init__(self):
        self.seen = 0

    def __call__(self, row):
        self.seen += 1
        return 1000 * self.seen + row


def test_a_map_that_keeps_count_is_rebuilt_by_a_replay(make_loader):
    def load():
        return make_loader(
            from_dataset(range(40)).sharding_filter().map(Numbering()).batch(3), mode="replicas"
        )

    before, state = stopped(load(), 5)
    assert before + resumed(load(), state) == plain(load())


def test_so_is_one_beside_a_stream_with_state_unless_exact_resume_is_off(make_loader):
    def load(**options):
        return make_loader(from_dataset(Restarting()).map(Numbering()).batch(3), **options)

    before, state = stopped(load(), 5)
    assert before + resumed(load(), state) == plain(load())
    with pytest.warns(UserWarning, match="Numbering keeps count"):
        resumed(load(exact_resume=False), state)


def test_a_pipe_without_state_is_named_and_the_graph_is_replayed(make_loader):
    def load():
        return make_loader(from_dataset(Restarting()).repeat(2).batch(3))

    with notices() as texts:
        before, state = stopped(load(), 5)
        assert before + resumed(load(), state) == plain(load())
    assert texts and all("repeat has no state_dict()" in text for text in texts)


# ---- without a loader

ENDINGS = {
    "source": lambda pipe: pipe,
    "bounded_shuffle": lambda pipe: pipe.bounded_shuffle(500),
    "bounded_prefetch": lambda pipe: pipe.bounded_prefetch(500),
    "cached_map": lambda pipe: pipe.cached_map(abs, "1MiB"),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("source", [lambda: from_dataset(range(40)).shuffle(), lambda: from_dataset(Rows())])
def test_our_pipes_have_the_protocol(source, ending):
    first, second, third = (ENDINGS[ending](source()) for _ in range(3))
    rows = iter(first)
    before = [next(rows) for _ in range(15)]
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    rest = list(rows)
    for row in second:
        before.append(row)
        if len(before) == 20:
            break
    third.load_state_dict(second.state_dict())
    assert before[15:] + list(third) == rest and sorted(before[:15] + rest) == list(range(40))
    assert sorted(third) == list(range(40))


def test_a_pipe_refuses_another_graphs_state_and_names_a_source_that_has_none():
    with pytest.raises(ValueError, match="different graph"):
        from_dataset(range(5)).load_state_dict(from_dataset(range(6)).state_dict())
    with pytest.raises(ValueError, match="no state of"):
        from_dataset(range(5)).load_state_dict({"place": 3})
    with pytest.raises(TypeError, match="repeat has no state_dict"):
        numbers(5).repeat(2).bounded_shuffle(100).state_dict()


def test_a_loader_refuses_a_state_that_the_pipe_was_given(make_loader):
    first, second = (from_dataset(Restarting()).bounded_prefetch(100) for _ in range(2))
    next(rows := iter(first))
    second.load_state_dict(first.state_dict())
    for load in (make_loader, loader_of):
        with pytest.raises(ValueError, match="Use the loader's own state_dict"):
            list(load(second, mode="auto"))
    assert list(second) == list(rows)
