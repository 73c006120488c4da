"""Programs whose seeds and state are their own get what torch and stock give them, and no warning."""

import collections
import itertools
import multiprocessing
import os
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from mishaps import notices
from setups import FRONTS, make, rows
from streams.sources import own_share
from support import IterableWrapper, assert_same, numbers
from torch.utils import data
from torchdata.datapipes.iter import SampleMultiplexer
from toys import KeepsItsPlace, LazySplit, Leaks, Mixes, Samples, Stream, pid

from torchdata_ext import DataLoader, from_dataset, rng
from torchdata_ext._objects import object_scan
from torchdata_ext._rng.generators import came_from_entropy

EVERY_FRONT = pytest.mark.parametrize("front", FRONTS)
WORKERS = pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)


@pytest.fixture(autouse=True)
def no_warning():
    with notices() as said:
        yield
    assert not said


def as_under_torch(make_dataset, size=4, steps=None, **arguments):
    """Three epochs, which must be torch's."""
    found = []
    for cls in (DataLoader, data.DataLoader):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        loader = cls(make_dataset(), size, **arguments)
        found.append([list(itertools.islice(loader, steps)) for _ in range(3)])
        loader._iterator = None
    assert_same(*found)
    return found[0]


class DrawsEachRowsSide(Stream):
    def __init__(self, held_out):
        self.rng, self.held_out = random.Random(0), held_out

    def __iter__(self):
        sides = [self.rng.random() < 0.2 for _ in range(200)]
        return (row for row in own_share(200) if sides[row] == self.held_out)


class SplitByItsEpoch(LazySplit):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        order = random.Random(self.epoch).sample(range(100), 100)
        return (order[:20] if self.held_out else order[20:])[index]


@pytest.mark.each_value_once
@pytest.mark.parametrize(
    ("front", "kind"),
    [("new workers", DrawsEachRowsSide), *itertools.product(FRONTS, [LazySplit, SplitByItsEpoch])],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_no_held_out_row_is_trained_on(front, kind, workers):
    if not workers and (kind is DrawsEachRowsSide or front == "persistent"):
        front, workers = "new workers", 1
    train, held_out = (make(front, kind(side), 4, workers) for side in (False, True))
    trained = {row for _ in range(3) for row in rows(train)}
    assert len(trained) >= 80 and not trained & set(rows(held_out))
    train.shutdown(), held_out.shutdown()


def test_nor_after_a_resume_without_workers():
    def loader():
        dataset = LazySplit(False)
        return DataLoader(dataset, 4, sampler=ReadsTheDataset(dataset))

    first, second = loader(), loader()
    trained = set(rows(first))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    assert set(rows(second)) < trained


class ReadsTheDataset:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(range(len(self.dataset)))


class RanksHalf(Stream):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        order = list(range(100))
        random.shuffle(order)
        return iter(order[self.rank :: 2])


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_that_seed_alike_share_one_shuffle(workers):
    halves = [as_under_torch(lambda rank=rank: RanksHalf(rank), num_workers=workers) for rank in range(2)]
    for one, other in zip(*halves, strict=True):
        assert sorted(rows(one + other)) == list(range(100))


def test_the_seeds_of_a_worker_init_fn_give_the_same_noise_in_each_epoch():
    epochs = as_under_torch(
        lambda: Samples(lambda _: np.random.rand(), 40), num_workers=2, worker_init_fn=np.random.seed
    )
    assert rows(epochs[0]) == rows(epochs[2])


class OneSizeForEachBatch(Samples):
    def __getitem__(self, index):
        if index % 16 == 0:
            self.size = random.randint(1, 50)
        return np.zeros(self.size)


@WORKERS
def test_samples_may_depend_on_earlier_ones(arguments):
    as_under_torch(Mixes, **arguments)
    as_under_torch(lambda: OneSizeForEachBatch(length=64), 16, **arguments)


@EVERY_FRONT
def test_and_one_seed_then_gives_one_output(front):
    def run(**arguments):
        loader = make(front, Mixes(), 8, **arguments)
        found = [rows(loader), rows(loader)]
        loader.shutdown()
        return found

    assert run() == run(memory_budget="1MiB", prefetch_batches=2)


def test_a_stream_that_keeps_its_place_skips_as_many_rows_as_under_torch():
    as_under_torch(lambda: KeepsItsPlace(length=4000), 10, steps=50, num_workers=2, persistent_workers=True)


@pytest.mark.parametrize("mode", [None, "replicas"])
def test_a_sample_may_wait_for_a_slot_that_the_loop_gives_back(mode):
    slots = multiprocessing.Semaphore(32)
    loader = DataLoader(Samples(lambda i: slots.acquire() and i, 800), 8, num_workers=2, mode=mode)
    for batch in loader:
        for _ in batch:
            slots.release()
    assert loader.stats().epochs[0].batches == 100


def test_a_worker_that_keeps_growing_stays_with_its_place_in_a_file():
    class ReadsOn(Samples):
        def __getitem__(self, index):
            self.lines = vars(self).get("lines") or iter(own_share(600))
            return self.load(next(self.lines))

    loader = make("persistent", ReadsOn(Leaks(), 100), 10)
    assert sorted(row for _ in range(3) for row in rows(loader)) == list(range(300))
    assert "growth" in [finding.cause for finding in loader.diagnose()]


@pytest.mark.each_value_once
@EVERY_FRONT
@pytest.mark.parametrize("hooks", [None, True])
def test_nothing_is_put_on_the_users_classes_or_objects(front, hooks):
    class Staged(Samples):
        def set_epoch(self, epoch):
            assert hooks

    dataset, before = Staged(int), dict(vars(Staged))
    loader = make(front, dataset, hooks=hooks)
    assert rows(loader) and dict(vars(Staged)) == before and vars(dataset) == vars(Staged(int))
    loader.shutdown()


class Archive(Samples):
    def __init__(self, path):
        with zipfile.ZipFile(path, "w") as archive:
            for number in range(300):
                archive.writestr(str(number), str(number).ljust(20_000))
        self.archive, self.length = zipfile.ZipFile(path), 300

    def __getitem__(self, index):
        return int(self.archive.read(str(index)))


@pytest.mark.each_value_once
@EVERY_FRONT
@pytest.mark.parametrize("mode", [None, "auto"])
def test_an_archive_that_the_constructor_has_opened_reads_right(tmp_path, front, mode):
    dataset = Archive(tmp_path / "rows.zip")
    loader = make(front, dataset, 4, mode=mode)
    for _ in range(2):
        assert dataset[7] == 7 and sorted(rows(loader)) == list(range(300))
    loader.shutdown(), dataset.archive.close()


@pytest.mark.parametrize(
    ("kind", "opened_for", "mode", "is_shared"),
    [
        (Samples, "rb", None, False),
        (Samples, "r+b", None, True),
        (Samples, "rb", "torch", True),
        (Stream, "rb", None, True),
    ],
)
def test_only_indexed_data_gets_a_position_of_its_own_and_only_for_reading(
    tmp_path, kind, opened_for, mode, is_shared
):
    (tmp_path / "file").write_bytes(bytes(range(100)))
    with open(tmp_path / "file", opened_for, buffering=0) as file:
        file.seek(10)
        found = rows(DataLoader(kind(lambda _: file.read(1)[0], 8), 2, num_workers=2, mode=mode))
        assert sorted(found) == (list(range(10, 18)) if is_shared else sorted([*range(10, 14)] * 2))
        assert file.tell() == (18 if is_shared else 10)


def test_rng_depends_on_the_position_alone():
    def run(workers, size):
        return rows(make("new workers", Samples(lambda _: rng().random(), 40), size, workers))

    assert run(0, 4) == run(2, 4) == run(3, 5) and len(set(run(0, 4))) == 40


LIBRARY = """
import random
RNG = random.Random(1)
def draw(): return RNG.random()
class Augment:
    def __call__(self, index): return index + draw()
"""


@pytest.mark.parametrize("mode", [None, "pooled"])
def test_where_a_library_lies_changes_no_result(monkeypatch, mode):
    def run(folder):
        module = types.ModuleType("augmentations")
        module.__file__ = os.path.join(folder, "augmentations.py")
        exec(LIBRARY, vars(module))
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return rows(make("new workers", Samples(module.Augment(), 40), mode=mode))

    assert run(os.path.dirname(os.path.dirname(np.__file__))) == run("/elsewhere")
    assert object_scan.in_library("torchvision.transforms") and not object_scan.in_library("__main__")


# ---- graphs


class ChangesItsSize:
    calls = 0

    def __call__(self, _):
        self.calls += 1
        return np.zeros(1 + (self.calls - 1) // 8)


def test_a_batch_of_a_graph_is_loaded_whole_by_its_worker(make_loader):
    assert (
        len(list(make_loader(numbers(320).sharding_filter().map(ChangesItsSize()).batch(8).collate()))) == 40
    )
    loader = make_loader(numbers(60).sharding_filter().map(pid).batch(4), num_workers=3)
    found = list(map(set, loader))
    assert found == [{one} for one in loader.stats().worker_pids] * 5


def test_no_two_samples_share_torchs_seed(make_loader):
    pipe = from_dataset(range(300_000)).sharding_filter().map(lambda _: torch.initial_seed() % 2**32)
    assert len(set(itertools.chain(*make_loader(pipe.batch(5000))))) == 300_000


def mixed(seed, before_sharding):
    parts = [IterableWrapper(range(start, start + 60)) for start in (0, 60)]
    parts = parts if before_sharding else [part.sharding_filter() for part in parts]
    pipe = SampleMultiplexer(dict(zip(parts, (1, 2), strict=True)), seed)
    return pipe.sharding_filter() if before_sharding else pipe


@pytest.mark.pairwise
@pytest.mark.parametrize("seed", [None, 5])
@pytest.mark.parametrize("before_sharding", [True, False])
@pytest.mark.parametrize("mode", [None, "replicas", "auto"])
def test_a_sample_multiplexer_has_one_order_for_one_seed_and_resumes(
    make_loader, seed, before_sharding, mode
):
    whole, first, second = (make_loader(mixed(seed, before_sharding), 7, mode=mode) for _ in range(3))
    epochs = [list(whole), list(whole)]
    assert list(first) == epochs[0] != epochs[1] and sorted(epochs[1]) == list(range(120))
    before = list(itertools.islice(first, 50))
    second.load_state_dict(first.state_dict())
    assert before + list(second) == epochs[1]


def test_one_that_has_a_seed_keeps_its_order_and_one_without_takes_the_loaders(make_loader):
    assert list(make_loader(mixed(5, True), 1)) == list(mixed(5, True))
    assert list(make_loader(mixed(None, True), 1)) != list(make_loader(mixed(None, True), 2))


@pytest.mark.parametrize("seed", [0, 7, 2**200, "a text", 0.5, None])
def test_a_generator_without_a_seed_is_told_from_one_with_any(seed):
    assert came_from_entropy(random.Random(seed)) == (seed is None)


def test_the_name_of_a_class_decides_nothing(make_loader):
    class BatchLogs(Stream): ...

    loader = make_loader(from_dataset(BatchLogs(int, 5)).map(lambda row: 6 // row), on_error="skip")
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        assert collections.Counter(loader) == collections.Counter([6, 3, 2, 1])


class Awaits(Samples):
    async def __getitem__(self, index):
        return torch.tensor([index, -index])


def gathered(samples):
    return torch.gather(torch.stack(samples), 1, torch.zeros(len(samples), 1, dtype=torch.int64)).view(-1)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_async_def_is_awaited_whatever_the_collate_function_names(make_loader, workers):
    pipe = from_dataset(Awaits(length=40)).sharding_filter().batch(4).collate(collate_fn=gathered)
    loaders = (
        DataLoader(Awaits(length=40), 4, num_workers=workers, collate_fn=gathered),
        make_loader(pipe, num_workers=workers),
    )
    for loader in loaders:
        assert rows(loader) == list(range(40)) and "An async def selects mode='auto'" in loader.explain()
        loader.shutdown()
