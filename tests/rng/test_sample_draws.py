"""What decides a sample's random draws under DataLoader, and which generators a sample pays for."""

import random
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from mishaps import notices
from support import assert_same, draws, keep_all, numbers, seeded
from torch.utils import data
from toys import Samples, Stream

import torchdata_ext
from torchdata_ext import DataLoader, from_dataset
from torchdata_ext._rng import generators
from torchdata_ext._rng.owned import OwnedGenerators

shared_module = types.ModuleType("shared_module")
shared_module.rng = np.random.default_rng()


class LibraryTransform:
    """Stands for a class of an installed package that keeps its generator on the class."""

    __module__ = "collections"
    R = np.random.RandomState()

    def __call__(self, _):
        return self.R.rand()


def values(loader):
    return [value for batch in loader for value in batch.tolist()]


@pytest.mark.each_value_once
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own", [False, True], ids=["global", "generator"])
def test_seeding_again_repeats_a_pass(workers, own):
    generator = seeded() if own else None
    reseed = generator.manual_seed if own else torch.manual_seed
    arguments = {"batch_size": 4, "shuffle": True, "num_workers": workers, "generator": generator}
    ours, torchs = (
        DataLoader(Samples(draws), mode="auto", **arguments),
        data.DataLoader(range(22), **arguments),
    )
    passes = [(reseed(seed), list(ours), list(ours))[1:] for seed in (0, 1, 0)]
    assert_same(passes[2], passes[0])
    assert passes[0][0][0]["numpy"].tolist() != passes[0][1][0]["numpy"].tolist()
    reseed(1)
    assert [batch["index"].tolist() for batch in passes[1][0]] == [batch.tolist() for batch in torchs]


@pytest.mark.parametrize("mode", [None, "auto"])
def test_a_run_that_seeds_each_epoch_resumes_between_them(mode):
    first, second = (DataLoader(Samples(draws), 4, shuffle=True, num_workers=1, mode=mode) for _ in range(2))
    torch.manual_seed(0)
    list(first)
    second.load_state_dict(first.state_dict())
    assert_same(*((torch.manual_seed(1), list(loader))[1] for loader in (first, second)))


class Pair(data.Dataset):
    def __init__(self):
        self.image, self.other, self.mask = random.Random(), random.Random(), random.Random()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor(
            [self.image.random(), self.mask.random(), self.other.random()], dtype=torch.float64
        )


def seed_the_pair(_):
    info = data.get_worker_info()
    info.dataset.image.seed(info.seed), info.dataset.mask.seed(info.seed)


def test_generators_in_equal_states_stay_equal_and_the_others_apart():
    def epoch(workers):
        return values(
            DataLoader(
                Pair(),
                8,
                num_workers=workers,
                worker_init_fn=seed_the_pair,
                generator=seeded(),
                mode="pooled",
            )
        )

    found = epoch(2)
    assert all(image == mask != other for image, mask, other in found)
    assert len({image for image, _, _ in found}) == 64 and found == epoch(3)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("cls", [Samples, Stream])
def test_new_workers_get_new_seeds(cls, persistent):
    dataset = cls(lambda _: data.get_worker_info().seed)
    loader = DataLoader(dataset, 4, num_workers=1, persistent_workers=persistent)
    assert len({seed for _ in range(3) for seed in values(loader)}) == (1 if persistent else 3)


@pytest.mark.parametrize("cls", [Samples, Stream])
def test_the_initial_seed_collates(cls):
    found = [values(DataLoader(cls(lambda _: torch.initial_seed()), 4)) for _ in range(12)]
    assert min(map(min, found)) >= 0


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_grow_share_no_seeds(workers):
    dataset = Samples(lambda _: random.random(), 64)
    loader = DataLoader(dataset, 4, num_workers=workers, persistent_workers=bool(workers))
    list(loader)
    loader.batch_sampler.batch_size = 16
    assert len(set(values(loader))) == 64


def from_opencv(_):
    import cv2

    return float(cv2.randu(np.zeros(1), 0, 1)[0])


@pytest.mark.parametrize(
    "load",
    [lambda _: shared_module.rng.random(), LibraryTransform(), from_opencv],
    ids=["module", "class", "cv2"],
)
def test_the_seed_decides_generators_that_no_attribute_holds(make_loader, load):
    if load is from_opencv:
        pytest.importorskip("cv2")
    runs = [
        values(DataLoader(Samples(load), 4, num_workers=n, mode="pooled", generator=seeded()))
        for n in (1, 3, 0)
    ]
    assert runs[0] == runs[1] == runs[2] and len(set(runs[0])) == 22
    assert len({tuple(make_loader(numbers(22).map(load), num_workers=n, mode="pooled")) for n in (0, 2)}) == 1


class MakesItsGenerator(Samples):
    rng = None

    def __getitem__(self, index):
        if self.rng is None or self.load == "for each sample":
            self.rng = np.random.default_rng(index)
        return self.rng.random()


@pytest.mark.parametrize(("when", "count"), [("once", 1), ("for each sample", 0)])
def test_a_generator_that_loading_makes_and_keeps_is_warned_of(when, count):
    with notices() as said:
        list(DataLoader(MakesItsGenerator(when, 200), 4, num_workers=2, mode="auto"))
    assert len(said) == count and all("rng()" in text and "leave mode out" in text for text in said)


class Part(Samples):
    def __init__(self):
        self.rng, self.length = np.random.default_rng(), 3

    def __getitem__(self, index):
        return self.rng.random()


@pytest.mark.parametrize("front", ["DataLoader", "service"])
def test_a_sample_pays_only_for_the_generators_of_its_part(make_loader, monkeypatch, front):
    def epoch(workers):
        dataset = data.Subset(data.ConcatDataset([Part() for _ in range(60)]), range(179, -1, -1))
        if front == "service":
            return values(
                make_loader(from_dataset(dataset).batch(4).collate(), num_workers=workers, mode="pooled")
            )
        return values(DataLoader(dataset, 4, num_workers=workers, mode="pooled", generator=seeded()))

    def counted(group, number):
        sizes.append(len(group._all))
        seed(group, number)

    expected, sizes, seed = epoch(2), [], OwnedGenerators.seed
    monkeypatch.setattr(OwnedGenerators, "seed", counted)
    assert epoch(0) == expected and len(set(expected)) == 180
    assert sum(sizes) == 180


def own_draw(_):
    return torchdata_ext.rng().random()


def test_rng_depends_on_the_seed_the_epoch_and_the_position_alone(make_loader):
    def epochs(workers):
        loader = DataLoader(Samples(own_draw), 4, num_workers=workers, generator=seeded())
        graph = make_loader(numbers(22).map(own_draw), num_workers=workers)
        return [*values(loader), *values(loader), *graph, *graph]

    generators.seed_rng(None)  # earlier tests have swapped the global generators on several threads at once
    expected = epochs(0)
    assert len(set(expected)) == 88 and epochs(3) == expected
    with pytest.raises(RuntimeError, match="outside a sample"):
        torchdata_ext.rng()


@pytest.mark.parametrize("kind", [Samples, Stream])
def test_loaders_without_workers_on_two_threads_each_have_their_own_rng(kind):
    together = threading.Barrier(2, timeout=30)

    def in_step(index):
        together.wait()
        drawn = own_draw(index)
        together.wait()
        return drawn

    def epoch(load, seed):
        return values(DataLoader(kind(load, 12), 4, generator=torch.Generator().manual_seed(seed)))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(epoch, [in_step] * 2, [1, 2])) == [epoch(own_draw, 1), epoch(own_draw, 2)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_thread_that_a_sample_starts_finds_its_rng(workers):
    def on_a_thread(index):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(own_draw, index).result()

    found, expected = (
        values(DataLoader(Samples(load), 4, num_workers=workers, generator=seeded()))
        for load in (on_a_thread, own_draw)
    )
    assert found == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_rng_in_streams_and_under_mode_torch(make_loader, workers):
    def epochs():
        loaders = [
            DataLoader(cls(own_draw), 4, num_workers=workers, generator=seeded(), mode=mode)
            for cls, mode in ((Stream, "auto"), (Samples, "torch"))
        ]
        graph = make_loader(numbers(9).sharding_filter().filter(keep_all).map(own_draw), num_workers=workers)
        return [value for loader in loaders * 2 for value in values(loader)] + list(graph)

    found = epochs()
    assert len(set(found)) == 2 * (23 + 22) + 9 and epochs() == found


def test_rng_tells_samples_apart_that_share_torchs_stream():
    def sample(seed):
        with generators.PrivateRandomState(seed):
            return float(torch.rand(())), torchdata_ext.rng().random()

    one, other = sample(5), sample(5 + (1 << 32))
    assert one[0] == other[0] and one[1] != other[1]
