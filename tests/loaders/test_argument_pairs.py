"""Every pair of this package's own options: it works, or the constructor refuses it by name."""

import itertools
import random
import sys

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
]
PAIRS = [dict(pair) for pair in itertools.combinations(OPTIONS, 2) if len(dict(pair)) == 2]
SETTINGS = list(itertools.product(["DataLoader", "service"], ["indexed", "stream"]))
COUNT, DAMAGED = 24, 7
each_pair = pytest.mark.parametrize(
    "pair", PAIRS, ids=lambda pair: " ".join(f"{k}={v}" for k, v in pair.items())
)


@pytest.fixture(autouse=True)
def one_rank(pair, tmp_path, monkeypatch):
    if "distributed" in pair:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        dist.init_process_group(
            "gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
        )
    yield
    if "distributed" in pair:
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


def is_accepted(setting, pair):
    try:
        build(*setting, pair).shutdown()
    except ValueError as error:
        assert any(name in str(error) for name in pair), (setting, error)
        return False
    return True


def check(setting, pair):
    loaders = whole, first, second = [build(*setting, pair) for _ in range(3)]
    with notices() as texts:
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


@each_pair
def test_a_pair_in_one_of_the_settings_that_accept_it(pair):
    accepted = [setting for setting in SETTINGS if is_accepted(setting, pair)]
    assert accepted or "mode" in pair
    for setting in random.Random(repr(pair)).sample(accepted, min(1, len(accepted))):
        check(setting, pair)


@pytest.mark.slow
@each_pair
def test_a_pair_in_every_setting(pair):
    for setting in SETTINGS:
        if is_accepted(setting, pair):
            check(setting, pair)
