"""Whatever runs again after a resume or a death is compared with what was delivered."""

import itertools
import random
import threading

import numpy as np
import PIL.Image
import psutil
import pytest
import torch
from loaders.test_dataloader import seeded
from mishaps import kill, notices, until_error
from programs import Buckets
from support import DieOnce, keep_all, same, wait_until
from torch.utils import data

from epochs.test_resume import stored
from torchdata_ext import DataLoader, WorkerError, from_dataset
from torchdata_ext._objects.digest import digest

FRONTS = ["DataLoader", "no workers", "head", "head, no workers", "replicas", "in the caller"]


class Shuffled(data.IterableDataset):
    def __init__(self, seed, stage=same):
        self.seed, self.stage = seed, stage

    def __iter__(self):
        info = data.get_worker_info()
        own = range(info.id, 96, info.num_workers) if info else range(96)
        return map(self.stage, random.Random(self.seed).sample(own, len(own)))


class StaysWithTheCaller(data.IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source

    def is_replicable(self):
        return False


@pytest.fixture
def make(make_loader):
    def make(dataset, front, **more):
        workers = 0 if front.endswith("no workers") else 2
        if front in ("DataLoader", "no workers"):
            return DataLoader(dataset, 4, num_workers=workers, **more)
        pipe = from_dataset(dataset)
        pipe = pipe.filter(keep_all) if front == "replicas" else pipe.sharding_filter()
        pipe = StaysWithTheCaller(pipe) if front == "in the caller" else pipe
        return make_loader(pipe.batch(4).collate(), num_workers=workers, **more)

    return make


def items(batches):
    return [item for batch in batches for item in batch.tolist()]


def of_losses(said):
    return [text for text in said if "lost or repeated" in text]


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize("seed", [None, 1], ids=["entropy", "seeded"])
def test_a_resumed_stream_is_whole_or_warned_of_without_exact_resume(make, front, seed):
    found, state = [], None
    with notices() as said:
        for steps in (5, 6, None):
            loader = make(Shuffled(seed), front, exact_resume=False)
            if state:
                loader.load_state_dict(stored(state))
            found += items(itertools.islice(loader, steps))
            state = loader.state_dict()
    assert len(said) == len(of_losses(said)) == (2 if seed is None else 0)
    assert seed is None or sorted(found) == list(range(96))


@pytest.mark.parametrize("fronts", [("head", "head, no workers"), ("head, no workers", "head")])
def test_the_digest_is_the_same_with_and_without_workers(make, fronts):
    first, second = (make(Shuffled(1), front) for front in fronts)
    found = items(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    with notices() as said:
        assert sorted(found + items(second)) == list(range(96))
    assert not said


class DiesLate(DieOnce):
    def __init__(self, folder):
        super().__init__(folder, {30}, self.count)
        self.counter = itertools.count()

    def count(self, item):
        return self.number

    def __call__(self, item):
        self.number = next(self.counter)
        return super().__call__(item)


@pytest.mark.parametrize("front", ["DataLoader", "head", "replicas"])
@pytest.mark.parametrize("seed", [None, 1], ids=["entropy", "seeded"])
def test_a_replaced_workers_stream_is_whole_or_warned_of_without_exact_resume(make, tmp_path, front, seed):
    with notices() as said:
        found = items(make(Shuffled(seed, DiesLate(tmp_path)), front, exact_resume=False))
    assert len(found) == 96 and len(of_losses(said)) == len(said) - 1 == (seed is None)
    assert seed is None or sorted(found) == list(range(96))


class CountsItsEpochs(data.IterableDataset):
    def __init__(self, leak=0):
        self.passes, self.leak = 0, leak

    def order(self):
        self.passes += 1
        return random.Random(self.passes).sample(range(96), 96)

    def __iter__(self):
        info = data.get_worker_info()
        LEAKED.append(np.ones(self.leak, np.uint8))
        return iter(self.order()[info.id :: info.num_workers])


LEAKED = []


class ShufflesInSetEpoch(CountsItsEpochs):
    def __init__(self):
        self.items, self.leak = list(range(96)), 0

    def order(self):
        return self.items

    def set_epoch(self, epoch):
        random.Random(epoch).shuffle(self.items)


@pytest.mark.parametrize("kind", [CountsItsEpochs, ShufflesInSetEpoch])
@pytest.mark.parametrize("front", ["DataLoader", "replicas"])
@pytest.mark.parametrize("earlier", [1, 2])
@pytest.mark.parametrize("steps", [None, 6], ids=["between epochs", "in mid-epoch"])
def test_a_stream_with_state_of_its_own_outlives_a_death_only_if_a_replay_rebuilds_that(
    make, kind, front, earlier, steps
):
    loader, whole = (
        make(kind(), front, between_epochs="release", hooks=True, prefetch_batches=2) for _ in range(2)
    )
    for _ in range(earlier):
        list(loader), list(whole)
    batches = loader if steps is None else iter(loader)
    list(itertools.islice(batches, steps)) if steps else None
    with notices():
        kill(getattr(loader, "reading_service", loader).stats().worker_pids[0])
        if earlier == 1 and steps is None:
            assert items(batches) == items(whole)
        else:
            assert "exact_resume=False" in until_error(batches, WorkerError)[1]


@pytest.mark.parametrize("front", ["DataLoader", "replicas"])
def test_such_a_worker_is_not_replaced_for_growth(make, front):
    loader = make(CountsItsEpochs(32 << 20), front, between_epochs="release", worker_memory_limit="8MiB")
    with notices() as said:
        epochs = [items(loader) for _ in range(3)]
    assert all(sorted(epoch) == list(range(96)) for epoch in epochs) and epochs[0] != epochs[1] != epochs[2]
    assert len(said) == 1 and "not replaced" in said[0]


def train(batches, steps=None):
    return items(batch for batch in itertools.islice(batches, steps) if torch.rand(50).sum() > 0)


@pytest.mark.parametrize("mode", ["auto", "torch"])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("restored", [False, True], ids=["other generator", "restored generator"])
def test_a_sampler_that_draws_for_each_bucket_resumes(mode, workers, restored):
    def make():
        return DataLoader(range(200), 3, sampler=Buckets(200), num_workers=workers, mode=mode)

    loader, resumed, again = make(), make(), make()
    batches = iter(loader)
    first = train(batches, 21)
    state, generator = stored(loader.state_dict()), torch.get_rng_state()
    rest = train(batches)
    torch.set_rng_state(generator) if restored else torch.manual_seed(5)
    with notices() as said:
        resumed.load_state_dict(state)
        found = train(resumed, 22)
        again.load_state_dict(stored(resumed.state_dict()))
        found += train(again)
    assert sorted(first + found) == list(range(200)) and not said
    assert found == rest or not restored


def test_a_sampler_that_does_not_repeat_after_its_first_batch_is_refused():
    class Entropy:
        def __iter__(self):
            return iter([0, 1, *random.SystemRandom().sample(range(2, 99), 97)])

    loader, resumed = (DataLoader(range(99), 2, sampler=Entropy(), generator=seeded()) for _ in range(2))
    list(itertools.islice(loader, 9))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"The sampler gave other items.*state_dict"):
        list(resumed)


def values(number):
    padded = np.zeros((64, 4096))
    padded[37, 0] = number
    return [
        number,
        f"text {number}",
        {"bytes": bytes([number]) * 99_999, "none": None},
        padded,
        torch.full((2, 3), number, dtype=torch.bfloat16),
        {"a", str(number)},
        PIL.Image.new("L", (4, 4), number),
        np.array([str(number)], object),
    ]


def test_digests_tell_values_apart_and_stay_as_checkpoints_have_them():
    assert len({digest(value) for number in (1, 2) for value in values(number)}) == 16
    assert digest(values(1)) == 1703150256


class CountsAtItsEnd(data.IterableDataset):
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        info = data.get_worker_info()
        order = random.Random(self.passes).sample(range(96), 96)
        yield from order[4:] if info.id else order[:4]
        self.passes += 1


@pytest.mark.parametrize("mode", [None, "auto", "torch"])
def test_a_worker_that_dies_after_its_share_has_ended(mode):
    loader = DataLoader(
        CountsAtItsEnd(), 4, num_workers=2, persistent_workers=True, prefetch_batches=2, mode=mode
    )
    with notices():
        batches = iter(loader)
        list(itertools.islice(batches, 5))
        kill(loader.stats().worker_pids[0])
        wait_until(lambda: loader.stats().restarts)  # a process's other threads take a moment to end
        list(batches)
        found = items(loader)
    assert sorted(found) == list(range(96))


class CountsAtItsStart(CountsAtItsEnd):
    def __iter__(self):
        info, self.passes = data.get_worker_info(), self.passes + 1
        yield from random.Random(self.passes).sample(range(96), 96)[info.id :: info.num_workers]


@pytest.mark.parametrize("front", ["auto", "torch", "service"])
def test_a_worker_that_wakes_after_a_break_still_starts_its_stream(make_loader, front):
    arguments = {"batch_size": 4, "num_workers": 2, "persistent_workers": True}
    if front == "service":
        loader = make_loader(from_dataset(CountsAtItsStart()).batch(4).collate(), num_workers=2)
    else:
        loader = DataLoader(CountsAtItsStart(), mode=front, **arguments)
    list(loader)
    late = psutil.Process(loader.stats().worker_pids[1])
    late.suspend()
    waking = threading.Timer(0.5, late.resume)
    waking.start()
    next(iter(loader))
    found = items(loader)
    waking.join()

    torchs = data.DataLoader(CountsAtItsStart(), **arguments)
    list(torchs), next(iter(torchs))
    assert found == items(torchs)
