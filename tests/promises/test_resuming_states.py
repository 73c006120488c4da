"""The state protocol of datasets, samplers and their iterators."""

import io
import json
import random
import threading

import numpy as np
import pytest
import torch
from compat.test_versions import beside
from mishaps import kill, notices
from streams.sources import (
    STYLES,
    Counting,
    Heavy,
    Restarting,
    Rows,
    ShuffledAtStart,
    loader_of,
    own_share,
    plain,
    resumed,
    rows_of,
    stopped,
)
from support import DieOnce, Log, run_script
from torch.utils.data import IterableDataset

import torchdata_ext
from torchdata_ext import from_dataset
from torchdata_ext._epochs.epochs import TrainerProgress


@pytest.fixture(params=["loader", "service"])
def load(request, make_loader):
    def load(dataset, workers, **options):
        if request.param == "service":
            return make_loader(from_dataset(dataset).batch(3), num_workers=workers, **options)
        options.setdefault("mode", None if workers else "auto")  # or it would draw from our generators
        return loader_of(dataset, workers, persistent_workers=bool(workers), **options)

    return load


@pytest.mark.pairwise
@pytest.mark.parametrize("style", [*STYLES, ShuffledAtStart])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_resumes_without_reading_a_row_twice(load, tmp_path, style, workers):
    whole = load(style(), workers)
    expected = [plain(whole), plain(whole)]
    for steps in (5, len(expected[0])):  # at the second, the stream has seen its end and the loader has not
        before, state = stopped(load(style(), workers), steps)
        log = Log(tmp_path / f"{steps}")
        loader = load(style(read=log), workers)
        assert before + resumed(loader, state) == expected[0]
        assert sorted([*map(int, log.lines()), *rows_of(before)]) == list(range(40))
        assert plain(loader) == expected[1]


@pytest.mark.each_value_once
@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_between_epochs(load, style, workers):
    first, second = load(style(), workers), load(style(), workers)
    assert sorted(rows_of(first)) == list(range(40))
    second.load_state_dict(first.state_dict())
    assert [plain(second), plain(second)] == [plain(first), plain(first)]


def test_workers_that_do_not_persist_start_each_epoch_from_the_callers_dataset():
    first = loader_of(Rows(), 2)
    expected = plain(first)
    assert resumed(loader_of(Rows(), 2), first.state_dict()) == expected == plain(first)


class Numbered(Rows):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return [100 * self.epoch + row for row in own_share(self.count)]

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_last_epochs_state_does_not_undo_the_callers_set_epoch(workers):
    first, second = (loader_of(Numbered(), workers, persistent_workers=bool(workers)) for _ in range(2))
    first.dataset.set_epoch(0)
    list(first)
    second.load_state_dict(first.state_dict())
    second.dataset.set_epoch(1)
    assert sorted(rows_of(second)) == list(range(100, 140))


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_replacement_goes_on_from_its_last_batch(load, tmp_path):
    log, die = Log(tmp_path / "log"), DieOnce(tmp_path, {150})
    loader = load(Restarting(200, lambda row: die(log(row))), 2)
    assert plain(loader) == plain(load(Restarting(200), 2)) and loader.stats().restarts == 1
    assert len(log.lines()) <= 200 + 2 * 3  # the batch that it died in, and one to check its successor by


def test_a_worker_that_dies_between_epochs_loses_no_state(load):
    first, second = load(Rows(), 2), load(Rows(), 2)
    assert plain(first) == plain(second)
    with notices() as texts:
        kill(second.stats().worker_pids[0])
        assert plain(second) == plain(first)
    assert len(texts) == 1 and "replaced" in texts[0]


class NeverRepeats(Rows):
    """Its order comes from the system's entropy, so only its state can bring it back."""

    left = None

    def __iter__(self):
        if self.left is None:
            self.left = random.SystemRandom().sample(own_share(self.count), len(own_share(self.count)))
        while self.left:
            yield self.left.pop()
        self.left = None

    def state_dict(self):
        return {"left": self.left}  # not a copy


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_that_does_not_repeat_and_a_state_that_is_plain_data(load, workers):
    before, state = stopped(load(NeverRepeats(), workers), 5)
    torch.save(json.loads(json.dumps(state)), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert sorted(rows_of(before + resumed(load(NeverRepeats(), workers), state))) == list(range(40))


def noisy(row):
    return (
        row + (random.random() + np.random.rand() + float(torch.rand(())) + torchdata_ext.rng().random()) / 4
    )


def test_a_stream_that_draws_its_order_and_its_rows_from_one_generator_loses_no_row():
    before, state = stopped(loader_of(ShuffledAtStart(read=noisy), 1), 7)
    with notices() as texts:
        rest = resumed(loader_of(ShuffledAtStart(read=noisy), 1), state)
    assert sorted(map(int, rows_of(before + rest))) == list(range(40))
    assert not texts


def test_a_large_state_is_taken_rarely_and_the_rest_is_replayed(load, tmp_path):
    log = Log(tmp_path / "log")
    before, state = stopped(load(Heavy(600, log), 2), 150)
    assert log.lines().count("state") < 50
    assert before + resumed(load(Heavy(600, log), 2), state) == plain(load(Restarting(600), 2))


def test_without_workers_a_state_is_exact_after_a_break_and_a_trainer_can_take_a_batch_back(tmp_path):
    loader = loader_of(Heavy(60, lambda row: row))
    for step, _ in enumerate(loader):
        if step == 9:
            one_back = loader._state_at(TrainerProgress(unused_batches=1))
            break
    log = Log(tmp_path / "log")
    assert rows_of(resumed(loader_of(Heavy(60, log)), loader.state_dict())) == list(range(30, 60))
    assert log.lines()[0] == "30"
    assert rows_of(resumed(loader_of(Heavy(60, log)), one_back)) == list(range(27, 60))


class Locked(Restarting):
    def state_dict(self):
        return {"place": self.place, "lock": threading.Lock()}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_that_cannot_be_pickled_names_its_owner_and_the_stream_is_replayed(load, workers):
    with notices() as texts:
        before, state = stopped(load(Locked(), workers), 5)
        assert before + resumed(load(Locked(), workers), state) == plain(load(Restarting(), workers))
    assert texts and all("the state of Locked cannot be pickled" in text for text in texts)


def test_a_state_of_another_dataset_or_mode_is_refused_and_changes_nothing():
    _, state = stopped(loader_of(Rows()), 2)
    for loader, words in [
        (loader_of(Restarting()), "Restarting"),
        (loader_of(Rows(), mode="torch"), "mode="),
    ]:
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(state)
        assert len(rows_of(loader)) == 40


def test_a_modules_parameters_are_no_place_in_a_stream():
    class Generating(IterableDataset, torch.nn.Module):
        def __init__(self):
            torch.nn.Module.__init__(self)

        def __iter__(self):
            yield from range(12)

    before, state = stopped(loader_of(Generating()), 2)
    assert rows_of(before + resumed(loader_of(Generating()), state)) == list(range(12))


# ---- samplers and map-style datasets


class Batches(Rows):
    def __iter__(self):
        for row in super().__iter__():
            yield [row, row + 1]


@pytest.mark.each_value_once
@pytest.mark.parametrize("style", [*STYLES, Batches])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_resumes_from_its_state(tmp_path, style, workers):
    def make(read=int):
        sampler = style(80, read)
        return loader_of(
            range(81),
            workers,
            *([1] if style is Batches else []),
            **{"batch_sampler" if style is Batches else "sampler": sampler},
        )

    whole = make()
    expected = [plain(whole), plain(whole)]
    for steps in (20, len(expected[0])):
        before, state = stopped(make(), steps)
        loader = make(log := Log(tmp_path / f"{steps}"))
        assert before + resumed(loader, state) == expected[0]
        assert len(log.lines()) == 80 - len(before if style is Batches else rows_of(before))
        assert resumed(make(), loader.state_dict()) == plain(loader) == expected[1]


@pytest.mark.filterwarnings("ignore:Worker")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_style_datasets_state_is_kept_for_each_worker(load, tmp_path, workers):
    whole = load(Counting(), workers)
    expected = [plain(whole), plain(whole)]
    before, state = stopped(load(Counting(), workers), 5)
    loader = load(Counting(DieOnce(tmp_path, {30} if workers else ())), workers)
    assert before + resumed(loader, state) == expected[0]
    assert resumed(load(Counting(), workers), loader.state_dict()) == expected[1] == plain(loader)


def test_on_other_workers_a_map_style_dataset_says_that_it_starts_afresh():
    before, state = stopped(loader_of(Counting(), 2), 5)
    with pytest.warns(UserWarning, match="without its saved state.*num_workers=2"):
        rest = resumed(loader_of(Counting(), 3), state)
    assert [row % 1000 for row in rows_of(before + rest)] == list(range(40))


# ---- beside torchdata's own

COMPARISON = """
    import functools, warnings
    warnings.simplefilter("ignore")
    from streams.sources import STYLES, plain, resumed, stopped
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler as theirs
    from torchdata_ext import DataLoader
    import torch

    def samplers():
        rows = range(40)
        random = lambda: theirs.RandomSampler(rows, generator=torch.Generator().manual_seed(1))
        yield lambda: {"batch_size": 3, "sampler": theirs.StatefulDistributedSampler(rows, 2, 1)}
        yield lambda: {"batch_size": 3, "sampler": random()}
        yield lambda: {"batch_sampler": theirs.BatchSampler(random(), 3, False)}

    cases = [lambda style=style: {"dataset": style(), "batch_size": 3} for style in STYLES]
    cases += [lambda make=make: {"dataset": range(40), **make()} for make in samplers()]
    for case in cases:
        for workers in (0, 2):
            runs = []
            for cls in (StatefulDataLoader, DataLoader, functools.partial(DataLoader, mode="torch")):
                before, state = stopped(cls(**case(), num_workers=workers), 4)
                runs.append(before + resumed(cls(**case(), num_workers=workers), state))
            # With workers, StatefulDataLoader starts its RandomSampler once more than torch does.
            is_apart = workers and isinstance(case().get("sampler"), theirs.RandomSampler)
            expected = plain(torch.utils.data.DataLoader(**case(), num_workers=2)) if is_apart else runs[0]
            print(runs[1] == runs[2] == expected and len(expected) > 4)
"""


def test_the_batches_are_those_of_stateful_dataloader(tmp_path):
    assert run_script(tmp_path, COMPARISON, env=beside("0.11.0")).split() == ["True"] * 14
