import bisect
import collections
import copy
import itertools
import json
import pickle
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from support import Log, StockLoader, numbers, restored, seeds, stored
from torch.utils import data
from torch.utils.data import ConcatDataset, DistributedSampler, Subset
from torchdata.dataloader2 import MultiProcessingReadingService
from toys import Samples

from torchdata_ext import BlockShuffleSampler, CachedDataset, DataLoader, VideoFrames, from_dataset, install

FIXTURE = Path(__file__).parents[1] / "fixtures" / "block_states_v1.json"


def stateful_loader(*arguments, **keywords):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*arguments, **keywords)


def concatenated(lengths):
    """Each item is its own index."""
    bounds = [0, *itertools.accumulate(lengths)]
    return ConcatDataset([range(start, end) for start, end in itertools.pairwise(bounds)])


def block_of(index, lengths, size):
    bounds = [0, *itertools.accumulate(lengths)]
    part = bisect.bisect_right(bounds, index) - 1
    return part, (index - bounds[part]) // size


def most_open(blocks):
    """How many blocks are at once between their first item and their last."""
    last, begun, most = {block: place for place, block in enumerate(blocks)}, set(), 0
    for place, block in enumerate(blocks):
        begun.add(block)
        most = max(most, len(begun))
        begun -= {block} if last[block] == place else set()
    return most


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


@pytest.mark.parametrize("seed", seeds(60, 600))
def test_any_cut_deals_whole_blocks_evenly_and_resumes_anywhere(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 7, 24, draw.randrange(90)]) for _ in range(draw.randint(1, 9))] + [40]
    size, window, ranks = draw.randint(1, 9), draw.choice([1, 2, 5, 1000]), draw.randint(1, 4)
    ordered = draw.random() < 0.5

    def sampler(rank):
        made = BlockShuffleSampler(concatenated(lengths), size, window, ordered, seed, ranks, rank)
        made.set_epoch(seed % 3)
        return made

    padded = [list(sampler(rank)) for rank in range(ranks)]
    shares = [list(dict.fromkeys(order)) for order in padded]
    assert sorted(itertools.chain(*shares)) == list(range(sum(lengths)))
    owners = {}
    for rank, (order, share) in enumerate(zip(padded, shares, strict=True)):
        assert order == list(itertools.islice(itertools.cycle(share), len(sampler(0))))
        assert len(order) - len(share) <= size
        blocks = [block_of(index, lengths, size) for index in share]
        assert all(owners.setdefault(block, rank) == rank for block in blocks)
        assert most_open(blocks) <= window
        if ordered:
            assert sorted(share, key=lambda index: block_of(index, lengths, size)) == sorted(share)
    for stop in {1, len(padded[0]), *(draw.randint(1, len(padded[0])) for _ in range(4))}:
        first = sampler(0)
        collections.deque(itertools.islice(first, stop), 0)
        assert list(restored(sampler(ranks - 1), first.state_dict())) == padded[-1][stop:]


def test_blocks_are_mixed_with_each_other_and_within_themselves():
    order = list(BlockShuffleSampler(range(4096), 64, 8, seed=0))
    first_window = order[:512]
    assert len({index // 64 for index in first_window[:64]}) == 8
    assert sorted({index // 64 for index in first_window}) != list(range(8))
    assert sorted(first_window, key=lambda index: index // 64) != sorted(first_window)


def test_every_index_is_as_likely_to_come_first_and_every_block_reaches_every_rank():
    sampler = BlockShuffleSampler(concatenated([4, 4, 4]), 2, 2, seed=1)
    firsts = collections.Counter(next(iter(sampler)) for _ in range(360))
    assert len(firsts) == 12 and min(firsts.values()) > 12
    sampler, seen = BlockShuffleSampler(concatenated([5, 3, 6, 2, 1]), 4, num_replicas=2), set()
    for epoch in range(20):
        sampler.set_epoch(epoch)
        seen.update(sampler)
    assert seen == set(range(17))


@pytest.mark.parametrize(
    ("length", "ranks", "each"), [(0, 1, 0), (0, 3, 0), (2, 5, 1), (100, 4, 25), (10, 4, 4)]
)
def test_with_fewer_blocks_than_ranks_all_still_get_a_share(length, ranks, each):
    shares = [list(BlockShuffleSampler(range(length), num_replicas=ranks, rank=n)) for n in range(ranks)]
    assert list(map(len, shares)) == [each] * ranks
    assert set(itertools.chain(*shares)) == set(range(length))


@pytest.mark.parametrize("cut", [(256, 32, False), (1, 4, False), (10**8, 10**20, True)], ids=str)
def test_a_billion_items_take_no_memory_for_each(cut):
    tracemalloc.start()
    try:
        sampler = BlockShuffleSampler(range(10**9), *cut, seed=0, num_replicas=2, rank=1)
        pipe = from_dataset(range(10**9)).block_shuffle(*cut)
        starts = [list(itertools.islice(order, 200)) for order in (sampler, pipe)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 << 20
    assert all(len(set(start)) == 200 and max(start) > 10**6 for start in starts)


def test_the_end_of_a_billion_items_is_reached_without_walking_there():
    sampler = BlockShuffleSampler(range(10**9 + 7), seed=0)
    next(iter(sampler))
    state = sampler.state_dict()
    state["place"]["position"] = 10**9 - 93
    assert len(set(restored(sampler, state))) == 100


@pytest.mark.parametrize("seed", [None, 5])
def test_each_pass_has_a_new_order_which_the_seed_decides(seed):
    def passes(torch_seed):
        sampler = BlockShuffleSampler(range(64), 4, 2, seed=seed)
        torch.manual_seed(torch_seed)
        iter(sampler)  # as torch's loader does
        return [tuple(sampler) for _ in range(3)]

    assert len(set(passes(0))) == 3
    assert passes(0) == passes(0)
    assert (passes(0) == passes(1)) == (seed is not None)


class OwnSampler(BlockShuffleSampler):
    pass


@pytest.mark.parametrize("cls", [BlockShuffleSampler, OwnSampler])
def test_with_several_replicas_only_the_epoch_changes_the_order(cls):
    sampler = cls(range(64), 4, 2, num_replicas=2, rank=1)
    first = list(sampler)
    assert list(sampler) == first == list(BlockShuffleSampler(range(64), 4, 2, False, 0, 2, 1))
    sampler.set_epoch(1)
    assert list(sampler) == list(pickle.loads(pickle.dumps(sampler))) != first
    # Lightning divides any other sampler among the ranks, which is right only for a single replica.
    assert isinstance(copy.deepcopy(sampler), DistributedSampler) and isinstance(sampler, cls)
    assert not isinstance(cls(range(64)), DistributedSampler)


def test_a_loaded_place_holds_for_its_own_epoch_alone():
    def sampler(epoch, state=None):
        made = BlockShuffleSampler(range(64), 4, 2, seed=0)
        (restored(made, state) if state else made).set_epoch(epoch)
        return made

    first = sampler(3)
    start = list(itertools.islice(first, 10))
    assert start + list(sampler(3, first.state_dict())) == list(sampler(3))
    assert list(sampler(4, first.state_dict())) == list(sampler(4))


def test_a_dataset_that_grows_is_cut_again():
    items = list(range(10))
    sampler = BlockShuffleSampler(items, 4)
    items += range(10, 15)
    assert len(sampler) == 15 and sorted(sampler) == items


def test_a_subsets_blocks_are_neighbours_in_the_dataset_beneath():
    whole = concatenated([30, 50, 20])
    picked, _ = data.random_split(whole, [70, 30], torch.Generator().manual_seed(0))
    again = Subset(ConcatDataset([Subset(picked, range(0, 70, 2)), range(100, 110)]), np.arange(44, 0, -1))
    for dataset in (picked, Subset(whole, range(5, 95, 3)), Subset(whole, [-1, 3, 50]), again):
        order = list(BlockShuffleSampler(CachedDataset(dataset, 1), 1000, 1, ordered=True))
        assert sorted(order) == list(range(len(dataset)))
        parts = itertools.groupby(
            (dataset[index] for index in order), lambda n: (n >= 30) + (n >= 80) + n // 100
        )
        parts = [list(items) for _, items in parts]
        assert len(parts) == 3 + (dataset is again) and all(part == sorted(part) for part in parts)


def test_a_block_never_spans_two_videos():
    clip = Path(__file__).parents[1] / "fixtures" / "clip.mp4"
    frames = VideoFrames([clip] * 3)
    order = list(BlockShuffleSampler(frames, 1000, 1, ordered=True))
    runs = [len(list(run)) for _, run in itertools.groupby(order, lambda index: frames.locate(index).video)]
    assert runs == frames.frame_counts.tolist()
    assert {next(iter(BlockShuffleSampler(frames, 1000, 1, True, seed))) for seed in range(20)} == {
        number * runs[0] for number in range(3)
    }


# ---- under loaders


def sampled(cls=DataLoader, ranks=1, seed=None, **arguments):
    dataset = concatenated([17, 23])
    return cls(dataset, 4, sampler=BlockShuffleSampler(dataset, 5, 2, False, seed, ranks), **arguments)


@pytest.mark.parametrize("workers", [0, 2])
def test_our_loader_and_install_give_the_epochs_of_torchs(workers):
    def epochs(cls):
        torch.manual_seed(0)
        loader = sampled(cls, num_workers=workers)
        return [flat(loader) for _ in range(2)]

    expected = epochs(data.DataLoader)
    assert expected[0] != expected[1] and sorted(expected[1]) == list(range(40))
    assert epochs(DataLoader) == expected
    with install():
        assert epochs(data.DataLoader) == expected


@pytest.mark.parametrize("steps", [0, 3, 5, None])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"ranks": 2},
        {"num_workers": 1},
        {"num_workers": 1, "mode": "pooled", "seed": 1, "persistent_workers": True},
        {"cls": stateful_loader, "num_workers": 1},
    ],
    ids=["alone", "ranks", "workers", "pooled", "torchdata's"],
)
def test_a_loader_resumes_its_second_epoch_and_goes_on_with_the_third(arguments, steps):
    def epoch(loader, number):
        if "ranks" in arguments:
            loader.sampler.set_epoch(number)
        return iter(loader)

    if steps is None and "cls" in arguments:
        steps = 10  # torchdata's gives an empty epoch after a state from between two
    loader = sampled(**arguments)
    flat(epoch(loader, 0))
    batches = epoch(loader, 1)
    collections.deque(itertools.islice(batches, steps), 0)
    state, rest, third = stored(loader.state_dict()), flat(batches), flat(epoch(loader, 2))
    resumed = sampled(**arguments)
    resumed.load_state_dict(state)
    assert not rest or flat(epoch(resumed, 1)) == rest
    if not rest and "cls" in arguments:
        assert not flat(resumed)
    assert flat(epoch(resumed, 2)) == third


def test_a_loader_resumes_after_an_epoch_that_was_left_early():
    loader = sampled()
    next(iter(loader))
    batches = iter(loader)
    state = loader.state_dict()
    assert flat(restored(sampled(), state)) == flat(batches)


def test_the_next_epoch_can_be_loaded_early():
    def epochs(**arguments):
        loader = sampled(seed=0, num_workers=1, persistent_workers=True, mode="auto", **arguments)
        return [flat(loader) for _ in range(3)], loader.stats().epochs[-1].prefetched

    (expected, _), (early, prefetched) = epochs(), epochs(between_epochs="prefetch")
    assert early == expected and prefetched


def graph(dataset, **cut):
    return from_dataset(dataset).block_shuffle(**{"block_size": 5, "window": 2, **cut}).sharding_filter()


@pytest.mark.parametrize("arguments", [{"num_workers": 0}, {}, {"mode": "pooled"}], ids=str)
def test_the_service_gives_one_order_and_resumes_it_without_loading(make_loader, arguments, tmp_path):
    log = Log(tmp_path / "loads")
    pipe = graph(Samples(log, 60), ordered=True).batch(4).collate()
    loader = make_loader(pipe, **arguments)
    first, second = flat(loader), flat(loader)
    assert first == flat(make_loader(pipe, num_workers=0)) != second
    assert sorted(second, key=lambda index: index // 5) == list(range(60))
    assert most_open([index // 5 for index in second]) == 2
    batches = iter(loader)
    collections.deque(itertools.islice(batches, 6), 0)
    state, rest, before = loader.state_dict(), flat(batches), len(log.lines())
    assert flat(restored(make_loader(pipe, seed=None, **arguments), state)) == rest
    assert sorted(map(int, log.lines()[before:])) == sorted(rest)
    with pytest.raises(ValueError, match="different graph"):
        other = graph(Samples(log, 60), ordered=True, window=3).batch(4).collate()
        flat(restored(make_loader(other, seed=None, **arguments), state))


@pytest.mark.torchdata_makes_cycles
def test_the_pipe_works_under_other_loaders_and_by_itself(make_loader):
    pipe = graph(concatenated([17, 23]))
    stock = StockLoader(pipe, reading_service=MultiProcessingReadingService(2))
    for loader in (stock, data.DataLoader(pipe, None, num_workers=2), make_loader(pipe, mode="replicas")):
        order = list(loader)
        assert sorted(order) == list(range(40)) != order
    stock.shutdown()
    assert list(data.DataLoader(graph(range(40)), None, shuffle=False)) == list(range(40))
    assert sorted(from_dataset(range(40)).block_shuffle(4).shuffle()) == list(range(40))
    alone = graph(range(40))
    items = iter(alone)
    next(items)
    twin = graph(range(40))
    twin.load_state_dict(alone.state_dict())
    assert list(twin) == list(items)


def test_a_state_of_version_1_goes_on_in_the_same_order():
    for saved in json.loads(FIXTURE.read_text()):
        sampler = BlockShuffleSampler(concatenated(saved["lengths"]), **saved["arguments"])
        assert list(itertools.islice(restored(sampler, saved["state"]), 30)) == saved["rest"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BlockShuffleSampler(range(9), 0), "block_size=0"),
        (lambda: BlockShuffleSampler(range(9), window=2.5), "window=2.5"),
        (lambda: BlockShuffleSampler(range(9), ordered="no"), "ordered='no'"),
        (lambda: BlockShuffleSampler(range(9), seed="x"), "seed='x'"),
        (lambda: BlockShuffleSampler(range(9), rank=1), "rank=1 is not below num_replicas=1"),
        (lambda: BlockShuffleSampler(9), "map-style dataset, but got int"),
        (lambda: BlockShuffleSampler(numbers(9)), "bounded_shuffle"),
        (lambda: numbers(9).block_shuffle(), "directly after from_dataset"),
        (lambda: from_dataset(range(9)).sharding_filter().block_shuffle(), "follows sharding_filter"),
        (lambda: BlockShuffleSampler(range(9)).load_state_dict({}), "no state of a BlockShuffleSampler"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_place_in_another_cut_is_refused_but_a_finished_epoch_is_not():
    sampler, other = (BlockShuffleSampler(concatenated(parts), 4) for parts in ([10, 20], [20, 10]))
    items = iter(sampler)
    next(items)
    with pytest.raises(ValueError, match="middle of a pass"):
        other.load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="newer"):
        sampler.load_state_dict({**sampler.state_dict(), "version": 2})
    list(items)
    assert sorted(restored(other, sampler.state_dict())) == list(range(30))
