import collections
import copy
import dataclasses
import gc
import io
import multiprocessing
import os
import pickle
import random
import threading
import tracemalloc
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    FREE_THREADED,
    MIB,
    IterableWrapper,
    StockLoader,
    anonymous_bytes,
    assert_same,
    shared_bytes,
)
from torch.utils.data.graph import traverse_dps
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import SharedList, from_dataset
from torchdata_ext._transport import codec

FIXTURE = Path(__file__).parents[1] / "fixtures" / "shared_list_v1.pickle"
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    label: str


class Named(SharedList):
    def __init__(self, records, name):
        super().__init__(records)
        self.name = name


def records(count):
    return ({"index": i, "path": f"images/{i:08}.jpg", "box": [i, i + 0.5]} for i in range(count))


def blobs(mebibytes):
    return SharedList(bytes([i % 256]) * (MIB // 16) for i in range(16 * mebibytes))


def own_bytes():
    gc.collect()
    return shared_bytes([os.getpid()])


@pytest.mark.parametrize("count", [0, 1, 5, 30_000])
def test_it_reads_like_the_list_of_its_records(count):
    plain, shared = list(records(count)), SharedList(records(count))
    assert isinstance(shared, Sequence)
    assert (len(shared), bool(shared), list(shared)) == (count, bool(count), plain)
    assert shared == plain and shared != [*plain, None] and shared != [None] * max(1, count)
    for part in (slice(1, 4), slice(None, None, -7), slice(-2, None), slice(9, 2)):
        assert type(shared[part]) is SharedList
        assert list(shared[part]) == plain[part] and list(shared[part][1:]) == plain[part][1:]
    for index in (count, -count - 1):
        with pytest.raises(IndexError, match=f"{index} is outside a SharedList of {count:,}"):
            shared[index]
    if count:
        assert shared[-1] == shared[np.int64(count - 1)] == shared[torch.tensor(count - 1)] == plain[-1]
        assert plain[0] in shared and shared.index(plain[0]) == 0 and next(reversed(shared)) == plain[-1]


def test_any_picklable_record_comes_back_equal():
    grid = torch.arange(12.0).reshape(3, 4)
    plain = [
        *(None, "", "größe 🙂", b"\0", 2**80, Point(1, 2), Box("cat"), Path("a b"), {1, 2}, len),
        *(np.arange(6, dtype=">i2").reshape(2, 3).T, np.zeros(0), np.float32(1.5), bytes(3 * MIB)),
        *(grid, grid.T, grid[:, 1], grid[0, 0], grid[:0], grid.bfloat16(), grid > 3, (grid * 1j).conj()),
    ]
    assert_same(list(SharedList(plain)), plain)
    tracked, parameter = SharedList([torch.ones(2, requires_grad=True), torch.nn.Parameter(grid)])
    assert tracked.requires_grad and type(parameter) is torch.nn.Parameter


def test_changing_a_record_changes_neither_the_list_nor_an_earlier_record():
    def reused():
        record = {"array": np.zeros(2), "tensor": torch.zeros(2)}
        for _ in range(2):
            yield record
            record["array"] += 1
            record["tensor"] += 1

    shared = SharedList(reused())
    shared[0]["array"][:] = 9
    shared[0]["tensor"][:] = 9
    assert [(r["array"][0], r["tensor"][0]) for r in shared] == [(0, 0), (1, 1)]
    with pytest.raises(TypeError):
        shared[0] = None


def test_a_row_of_a_tensor_is_stored_without_the_other_rows():
    assert SharedList(torch.zeros(256, 1024)).nbytes < 1.1 * MIB


def test_bad_input_is_named():
    with pytest.raises(TypeError, match=r"Record 40000 of a SharedList, \{'lock': <.*cannot pickle '_thread"):
        SharedList([*records(40_000), {"lock": threading.Lock()}])
    with pytest.raises(TypeError, match=r"Record 0 .*lambda"):
        SharedList([lambda: 0])
    with pytest.raises(TypeError, match=r"iterable of records.*'int'"):
        SharedList(3)
    with pytest.raises(ZeroDivisionError):
        SharedList(1 / i for i in (1, 0))
    with pytest.raises(TypeError, match="an integer or a slice as index, not 'path'"):
        SharedList([1])["path"]


def test_building_holds_no_second_copy():
    tracemalloc.start()
    try:
        shared = blobs(32)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB < 32 * MIB < shared.nbytes


def _growth_from_reading(sequence, connection):
    gc.disable()  # a collection would dirty all that the test process holds
    before = [_private_dirty() for _ in range(3)][-1]  # reading it dirties pages too, at first
    for index in range(len(sequence)):
        sequence[index]["path"]
    connection.send(_private_dirty() - before)


def _private_dirty():
    """Shared memory counts as private while one process alone maps it, so that is left out."""
    total, ours = 0, False
    with Path("/proc/self/smaps").open() as lines:
        for line in lines:
            name, value = line.split()[:2]
            ours = ours if name.endswith(":") else "memfd:" in line
            total += 1024 * int(value) if name == "Private_Dirty:" and not ours else 0
    return total


def test_reading_in_a_forked_process_dirties_no_page():
    growth = {}
    for cls in (list, SharedList):
        ours, theirs = multiprocessing.Pipe()
        sequence = cls(records(100_000))  # kept, since freeing it here would make its pages the child's own
        child = multiprocessing.get_context("fork").Process(
            target=_growth_from_reading, args=(sequence, theirs)
        )
        with ours, theirs:
            child.start()
            growth[cls] = ours.recv()
            child.join()
    # The free-threaded allocator spreads new objects over the gaps in all the pages that it has.
    assert growth[SharedList] < growth[list] / (2 if FREE_THREADED else 4)


def test_copies_slices_and_pickles_in_one_process_share_the_buffer():
    before = own_bytes()
    shared = blobs(8)
    twins = [copy.copy(shared), copy.deepcopy(shared), SharedList(shared), shared[:]]
    twins += [pickle.loads(pickle.dumps(shared, protocol)) for protocol in (2, 4, 5)]
    assert all(twin == shared for twin in twins)
    del shared
    assert 8 * MIB < own_bytes() - before < 9 * MIB
    del twins
    assert own_bytes() == before


def test_torchdata_copies_and_searches_a_graph_without_its_records():
    shared = blobs(16)
    tracemalloc.start()
    try:
        for pipe in (IterableWrapper(shared).shuffle(buffer_size=2), SequenceWrapper(shared).shuffle()):
            traverse_dps(pipe)
            loader = StockLoader(pipe)
            assert sum(map(len, loader)) == 16 * MIB
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * MIB


def test_a_pickle_and_a_loaders_state_outlive_the_list():
    before = own_bytes()
    shared = Named(records(5000), "train")
    saved = io.BytesIO()
    torch.save(shared[10:], saved)
    state = StockLoader(IterableWrapper(shared)).state_dict()
    del shared
    assert own_bytes() == before
    again = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    assert (type(again), again.name, list(again)) == (Named, "train", list(records(5000))[10:])
    del again
    assert list(StockLoader.from_state(state, None)) == list(records(5000))


def test_a_version_1_pickle_opens():
    small, large, part = pickle.loads(FIXTURE.read_bytes())
    assert_same(list(small), [{"path": "größe.jpg", "label": 3}, None, torch.tensor([[1, 2]]).short()])
    assert list(large) == [str(digit) * 7000 for digit in range(10)]
    assert list(part) == list(large)[8:2:-2]


def test_a_pickle_of_a_later_version_is_refused():
    restore, (version, *fields) = SharedList([1]).__getstate__()["records"].__reduce_ex__(4)
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        restore(version + 1, *fields)


def test_small_lists_hold_no_descriptor():
    before = len(os.listdir("/proc/self/fd"))
    lists = [SharedList(records(10)) for _ in range(50)]
    assert len(os.listdir("/proc/self/fd")) <= before and lists[-1][9]["index"] == 9


def test_forked_workers_read_the_one_copy(make_loader):
    before = own_bytes()
    loader = make_loader(from_dataset(blobs(32)).shuffle().sharding_filter().map(len))
    assert sum(loader) == 32 * MIB
    assert shared_bytes() - before < 40 * MIB
    ours = anonymous_bytes(os.getpid())
    assert all(anonymous_bytes(pid) < ours + 16 * MIB for pid in loader.reading_service.stats().worker_pids)


def test_a_checkpoint_holds_no_records_and_fits_another_copy_of_them(make_loader):
    def loader():
        return make_loader(from_dataset(SharedList(records(3000))).shuffle().batch(100), num_workers=0)

    first, second = loader(), loader()
    batches = iter(first)
    next(batches)
    state = pickle.dumps(first.state_dict())
    second.load_state_dict(pickle.loads(state))
    assert len(state) < 20_000 and list(second) == list(batches)


@pytest.mark.parametrize("seed", range(10))
def test_a_slice_counts_and_travels_as_its_own_records_alone(seed):
    rng = random.Random(seed)
    records = [rng.randbytes(rng.randrange(3000)) for _ in range(rng.choice([0, 5, 200]))]
    whole = SharedList(records)
    for _ in range(30):
        ends = [rng.choice([None, rng.randint(-len(records) - 2, len(records) + 2)]) for _ in range(2)]
        picked = slice(*ends, rng.choice([1, 1, 2, 7, -1, -3]))
        sent = codec.dumps(whole[picked])
        assert pickle.loads(sent) == records[picked]
        assert whole[picked].nbytes == SharedList(records[picked]).nbytes > len(sent) - 1000


def test_slices_can_be_a_graphs_items(make_loader):
    whole = SharedList(bytes([n % 256]) * 1000 for n in range(4000))
    slices = [whole[start : start + 100] for start in range(0, 4000, 100)]
    loader = make_loader(IterableWrapper(slices).sharding_filter(), prefetch_batches=2)
    assert list(loader) == slices
    assert loader.reading_service.stats().epochs[0].peak_bytes_in_flight < whole.nbytes / 2


class Picky(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def test_a_record_that_does_not_unpickle_is_named():
    records = SharedList([1, Picky(1, 2)])
    with pytest.raises(TypeError, match=r"Record 1 of a SharedList cannot be unpickled.*second"):
        records[1]
