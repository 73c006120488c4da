"""Every pair of this package's own options: it works, or the constructor refuses it by name."""

import contextlib
import itertools
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from mishaps import notices
from streams.sources import Restarting, plain, resumed, rows_of, stopped

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

OPTIONS = [
    ("num_workers", "auto"),
    ("num_workers", 0),
    ("concurrency", 3),
    ("num_shards", 3),
    ("distributed", True),
    ("even_ranks", False),
    ("on_error", "skip"),
    ("on_error", "replace"),
    ("max_errors", 5),
    ("between_epochs", "prefetch"),
    ("mode", "torch"),
    ("mode", "replicas"),
    ("hooks", True),
    ("exact_resume", False),
    ("device", "cpu"),
    ("executor", "processes"),
]
PAIRS = [dict(pair) for pair in itertools.combinations(OPTIONS, 2) if len(dict(pair)) == 2]
SETTINGS = list(itertools.product(["DataLoader", "service"], ["indexed", "stream"]))
COUNT, DAMAGED = 24, 7

REFUSED_EVERYWHERE = [
    {"mode": "torch", "num_workers": "auto"},
    {"mode": "torch", "concurrency": 3},
    {"mode": "torch", "num_shards": 3},
    {"mode": "torch", "on_error": "skip"},
    {"mode": "torch", "on_error": "replace"},
    {"mode": "torch", "between_epochs": "prefetch"},
    {"executor": "processes", "mode": "torch"},
    {"executor": "processes", "mode": "replicas"},
    {"executor": "processes", "num_workers": "auto"},
    {"executor": "processes", "num_workers": 0},
    {"executor": "processes", "num_shards": 3},
    {"executor": "processes", "between_epochs": "prefetch"},
]
REFUSED_WITHOUT_SHARDS = {
    ("DataLoader", "indexed"): [{"num_workers": "auto", "mode": "replicas"}, {"distributed": True}],
    ("DataLoader", "stream"): [{"num_workers": "auto"}, {"distributed": True}],
    ("service", "indexed"): [{"num_workers": "auto", "mode": "replicas"}],
    ("service", "stream"): [{"num_workers": "auto"}],
}


def is_to_be_refused(setting, options):
    if "num_shards" in options and setting == ("DataLoader", "indexed"):
        return True
    if "executor" in options and setting[1] == "stream":
        return True
    refused = REFUSED_EVERYWHERE + ([] if "num_shards" in options else REFUSED_WITHOUT_SHARDS[setting])
    return any(some.items() <= options.items() for some in refused)


def groups_of_four():
    """A few settings with four options each, among which is every pair that works somewhere."""
    candidates = {
        (setting, group): set(itertools.combinations(group, 2))
        for group in itertools.combinations(OPTIONS, 4)
        for setting in SETTINGS
        if len(dict(group)) == 4 and not is_to_be_refused(setting, dict(group))
    }
    missing, groups = set().union(*candidates.values()), []
    for turn in itertools.cycle(SETTINGS):
        if not missing:
            return groups
        setting, group = max(candidates, key=lambda key: (len(candidates[key] & missing), key[0] == turn))
        missing -= candidates[setting, group]
        groups.append((setting, dict(group)))


WORKING = [pair for pair in PAIRS if not all(is_to_be_refused(setting, pair) for setting in SETTINGS)]
GROUPS = groups_of_four()


def in_words(value):
    return " ".join((f"{name}={one}" for name, one in value.items()) if isinstance(value, dict) else value)


@pytest.fixture
def start_one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    yield lambda: dist.init_process_group(
        "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    if dist.is_initialized():
        dist.destroy_process_group()


class Rows:
    def __init__(self, damaged):
        self.damaged = damaged

    def __len__(self):
        return COUNT

    def __getitem__(self, row):
        if row == self.damaged:
            raise OSError("damaged")
        return row


def build(front, data, pair):
    rows, options = Rows(DAMAGED if "on_error" in pair else None), {"num_workers": 2, **pair}
    stream = from_dataset(Restarting(COUNT)).map(rows.__getitem__)
    if front == "DataLoader":
        own = {"generator": torch.Generator().manual_seed(0), "shuffle": data == "indexed" or None}
        return DataLoader(rows if data == "indexed" else stream, 4, **own, **options)
    if pair.get("mode") == "torch":  # as under stock, a stream does not learn which worker it is in
        stream = from_dataset(Restarting(COUNT)).sharding_filter().map(rows.__getitem__)
    pipe = from_dataset(rows).shuffle().sharding_filter() if data == "indexed" else stream
    loader = DataLoader2(pipe.batch(4).collate(), reading_service=MemoryAwareReadingService(**options))
    loader.seed(0)
    return loader


@contextlib.contextmanager
def with_real_executor(pair):
    if "executor" not in pair:
        yield pair
        return
    with ProcessPoolExecutor(2) as executor:
        yield {**pair, "executor": executor}


def is_accepted(setting, pair):
    try:
        with with_real_executor(pair) as options:
            build(*setting, options).shutdown()
    except ValueError as error:
        assert any(name in str(error) for name in pair), (setting, error)
        return False
    return True


def check(setting, pair):
    with with_real_executor(pair) as options, notices() as texts:
        loaders = whole, first, second = [build(*setting, options) for _ in range(3)]
        epochs = [plain(whole), plain(whole)]
        before, state = stopped(first, 3)
        assert before + resumed(second, state) == epochs[0], setting
    for loader in loaders:
        loader.shutdown()
    good = [row for row in range(COUNT) if row != DAMAGED or "on_error" not in pair]
    by_index = setting == ("DataLoader", "indexed") or whole.stats().mode in ("pooled", "lanes")
    is_replaced = pair.get("on_error") == "replace" and by_index
    for rows in map(rows_of, epochs):
        assert (sorted(set(rows)), len(rows)) == (good, COUNT if is_replaced else len(good)), setting
    assert [text for text in texts if not text.startswith("In epoch")] == [], setting


@pytest.mark.parametrize("setting", SETTINGS, ids=in_words)
def test_exactly_the_listed_pairs_are_refused_and_by_name(setting, start_one_rank):
    start_one_rank()
    refused = [pair for pair in PAIRS if not is_accepted(setting, pair)]
    assert refused == [pair for pair in PAIRS if is_to_be_refused(setting, pair)]


def test_the_groups_hold_every_pair_that_works_in_some_setting():
    assert [pair for pair in WORKING if not any(pair.items() <= group.items() for _, group in GROUPS)] == []


@pytest.mark.parametrize(("setting", "options"), GROUPS, ids=in_words)
def test_a_group_of_options_works(setting, options, start_one_rank):
    if "distributed" in options:
        start_one_rank()
    check(setting, options)


@pytest.mark.slow
@pytest.mark.parametrize("pair", WORKING, ids=in_words)
def test_a_pair_in_every_setting(pair, start_one_rank):
    if "distributed" in pair:
        start_one_rank()
    for setting in SETTINGS:
        if not is_to_be_refused(setting, pair):
            check(setting, pair)
