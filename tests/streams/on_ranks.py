"""What each rank runs for test_ranks.py. A scenario returns what it saw; the tests judge it."""

import itertools
import pickle
import random
from functools import partial
from pathlib import Path

import torch.distributed as dist
from mishaps import notices
from rank_programs import error_of, from_rank, read
from torch.utils.data import IterableDataset, get_worker_info

from streams.sources import Packer, Restarting, loader_of, plain, resumed, stopped
from streams.test_pipes import few, jitter, mostly
from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset

SHARDS = 8


class Uneven(IterableDataset):
    """It has no state, and each shard is longer than the last."""

    def __iter__(self):
        shard = get_worker_info().id
        rows = [1000 * shard + row for row in range(6 + 4 * shard)]
        yield from random.sample(rows, len(rows))


def decode(row):
    if row % 31 == 3:
        raise OSError(f"row {row} is damaged")
    return row


def packed():
    rows = from_dataset(Restarting(640)).map(decode).filter(mostly).map(jitter)
    return Packer(rows.bounded_shuffle(400).map(few), 3).map(sum)


CASES = list(itertools.product(("loader", "service"), ("uneven", "packed")))


def load(front, source, workers=0, **options):
    dataset = Uneven() if source == "uneven" else packed()
    options = {"num_shards": SHARDS, "distributed": dist.is_initialized(), **options}
    options["on_error"] = "raise" if source == "uneven" else "skip"
    if front == "loader":
        return loader_of(dataset, workers, **options)
    service = MemoryAwareReadingService(workers, **options)
    loader = DataLoader2(from_dataset(dataset).batch(3), reading_service=service)
    loader.seed(1)
    return loader


def two_epochs(loader):
    with notices() as texts:
        epochs = [plain(loader), plain(loader)]
    rows = loader.stats().epochs
    loader.shutdown()
    return {"epochs": epochs, "texts": texts, "rows": rows}


def interrupted(loader, steps):
    with notices():
        before, state = stopped(loader, steps)
    loader.shutdown()
    return {"before": before, "state": state}


def going_on(loader, state):
    loader.load_state_dict(state)
    return two_epochs(loader)


def whole_epochs(case):
    yield ("all", case), lambda: two_epochs(load(*case, workers=dist.get_rank() % 3, even_ranks=False))
    yield ("even", case), lambda: two_epochs(load(*case))


def four_ranks():
    for case in CASES:
        yield from whole_epochs(case)
        yield ("stopped", case), lambda case=case: interrupted(load(*case, workers=1), 5)
        # Each rank stops somewhere else, and the first has run out of the uneven stream.
        steps = 10 + dist.get_rank()
        yield ("stopped apart", case), partial(interrupted, load(*case, even_ranks=False), steps)


def grown(case):
    """One process's state, resumed by two ranks."""
    saved = pickle.loads(Path("alone.pickle").read_bytes())[case]
    return saved["before"], going_on(load(*case, even_ranks=False), saved["state"])


def saved_without_distributed():
    state = from_rank(0, interrupted(load(*CASES[0], distributed=False), 7))["state"]
    return error_of(partial(load(*CASES[0]).load_state_dict, state))


def two_ranks():
    earlier = [read("four_ranks", rank) for rank in range(4)]
    for case in CASES:
        yield from whole_epochs(case)
        for name in ("stopped", "stopped apart"):
            states = [results[name, case]["state"] for results in earlier]
            yield (name, case), partial(going_on, load(*case, workers=2, even_ranks=False), states)
        states = [results["stopped", case]["state"] for results in earlier]
        yield ("stopped, even", case), partial(going_on, load(*case), states)
        yield ("grown", case), partial(grown, case)
        yield ("one of four", case), partial(error_of, partial(resumed, load(*case), states[0]))
        yield ("three of four", case), partial(error_of, partial(resumed, load(*case), states[:3]))
    yield "saved without distributed", saved_without_distributed
    yield "does not divide", partial(error_of, lambda: list(load(*CASES[0], num_shards=3)))
