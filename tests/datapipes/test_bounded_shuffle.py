import copy
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import MIB, DieOnce, IterableWrapper, StockLoader, numbers, same
from torch.utils.data.graph import traverse_dps
from torchdata.dataloader2 import MultiProcessingReadingService
from torchdata.dataloader2.adapter import Shuffle

from torchdata_ext.datapipes.bounded_shuffle import BoundedShuffle

ITEM = 100_000


class Tracked:
    """Makes arrays of these sizes in turn, and knows how many bytes of them are alive in this process."""

    def __init__(self, *sizes):
        self.sizes, self.alive = sizes or (ITEM,), weakref.WeakValueDictionary()

    def __call__(self, index):
        self.alive[index] = array = np.full(self.sizes[index % len(self.sizes)] // 4, index, np.int32)
        return array

    def bytes(self):
        return sum(array.nbytes for array in self.alive.values())

    def report(self, array):
        return int(array[0]), self.bytes()


def first(array):
    return int(array[0])


def uneven_text(index):
    return index, "é" * (index * 37 % 500)


def test_it_holds_what_fits_whatever_the_number_of_items():
    for sizes in ([ITEM], [ITEM // 10], [400, 3 * ITEM, ITEM]):
        load = Tracked(*sizes)
        pipe = numbers(300).map(load).bounded_shuffle(MIB).set_seed(0)
        order, held = [], []
        for array in pipe:
            order.append(first(array))
            held.append(load.bytes())
            assert pipe.held_bytes <= MIB + 3 * ITEM
        assert order != sorted(order) == list(range(300)) and len(pipe) == 300
        assert 0.9 * MIB < max(held) <= MIB + 2 * max(sizes)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_short_sources_are_complete(count):
    assert sorted(numbers(count).bounded_shuffle(MIB)) == list(range(count))


def test_every_order_is_as_likely_when_all_fits():
    pipe = numbers(3).bounded_shuffle(MIB)
    orders = [tuple(pipe.set_seed(seed)) for seed in range(600)]
    assert len(set(orders)) == 6 and min(map(orders.count, set(orders))) > 70


def test_a_seed_decides_each_later_iteration_and_without_one_torch_does():
    pipe = numbers(50).bounded_shuffle(1000)
    torch.manual_seed(0)
    unseeded = list(pipe)
    torch.manual_seed(0)
    pipe.reset()
    assert list(pipe) == unseeded != list(pipe)
    seeded, then = list(pipe.set_seed(np.int64(3))), list(pipe)
    assert (list(pipe.set_seed(3)), list(pipe)) == (seeded, then)
    assert then != seeded != list(pipe.set_seed(4))


@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 0}, {"mode": "replicas"}, {"cls": StockLoader}], ids=str
)
def test_the_loader_seeds_it(make_loader, arguments):
    pipe = numbers(60).map(uneven_text).bounded_shuffle(20_000).sharding_filter()
    one, again, other = (
        [[index for index, _ in loader] for _ in range(2)]
        for loader in (make_loader(pipe, seed, **arguments) for seed in (1, 1, 2))
    )
    assert one == again and len({tuple(order) for order in one + other}) == 4
    assert all(sorted(order) == list(range(60)) for order in one + other)


def test_shuffling_can_be_turned_off(make_loader):
    pipe = numbers(30).bounded_shuffle(MIB).sharding_filter()
    assert list(make_loader(pipe, adapter=Shuffle(False), num_workers=0)) == list(range(30))
    assert list(torch.utils.data.DataLoader(pipe, None, shuffle=False)) == list(range(30))


def test_replicas_agree_on_items_that_each_has_used_differently(make_loader):
    def use(item):  # leaves a UTF-8 copy in the string, in the one worker that gets it
        return pickle.loads(pickle.dumps(item))[0]

    items = IterableWrapper([uneven_text(index) for index in range(200)], deepcopy=False)
    loader = make_loader(items.bounded_shuffle(30_000).sharding_filter().map(use), mode="replicas")
    assert [sorted(loader) for _ in range(3)] == [list(range(200))] * 3


def test_a_replaced_worker_replays_the_same_order(make_loader, tmp_path):
    def pipe(last):
        return numbers(80).sharding_filter().map(uneven_text).bounded_shuffle(20_000).map(last)

    with pytest.warns(Warning, match="SIGKILL"):
        disturbed = list(make_loader(pipe(DieOnce(tmp_path, {41}, key=lambda item: item[0]))))
    assert disturbed == list(make_loader(pipe(same)))


def test_workers_divide_the_limit(make_loader):
    load = Tracked()
    pipe = numbers(200).sharding_filter().map(load).bounded_shuffle(12.5 * ITEM).map(load.report)
    torchs = torch.utils.data.DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork")
    for loader, fitting in [(torchs, 6), *((make_loader(pipe, num_workers=n), 12 // n) for n in (1, 4))]:
        order, held = zip(*loader, strict=True)
        assert sorted(order) == list(range(200))
        assert fitting * ITEM <= max(held) <= (fitting + 1) * ITEM


def test_workers_divide_the_limit_of_a_pipe_that_is_added_at_each_epoch(make_loader):
    load = Tracked()

    def add_shuffle(pipe, *_):
        return pipe.bounded_shuffle(12.5 * ITEM).map(load.report)

    loader = make_loader(numbers(200).sharding_filter().map(load), num_workers=4, worker_reset_fn=add_shuffle)
    assert 3 * ITEM <= max(held for _, held in loader) <= 4 * ITEM


def test_it_works_under_the_stock_service():
    pipe = numbers(50).bounded_shuffle(500).sharding_filter()
    with StockLoader(pipe, reading_service=MultiProcessingReadingService(2, "fork")) as loader:
        order = list(loader)
    assert order != sorted(order) == list(range(50))


def test_it_is_empty_after_an_epoch_a_break_an_error_and_a_reset():
    load = Tracked()
    pipe = numbers(30).map(load).bounded_shuffle(MIB)
    assert len(list(map(first, pipe))) == 30 and load.bytes() == 0
    for _ in map(first, pipe):
        assert load.bytes() > 5 * ITEM
        break
    assert load.bytes() == pipe.held_bytes == 0

    with pytest.raises(ZeroDivisionError) as caught:
        list(numbers(30).map(lambda i: load(i // (i != 5))).bounded_shuffle(MIB))
    assert load.bytes() <= ITEM and caught.traceback

    items = map(first, pipe)
    next(items)
    pipe.reset()
    assert load.bytes() <= 2 * ITEM and pipe.held_bytes == 0
    with pytest.raises(RuntimeError, match="was reset while this iterator was in use"):
        next(items)


def test_the_service_empties_it_after_a_break(make_loader):
    load = Tracked()
    loader = make_loader(numbers(30).map(load).bounded_shuffle(MIB).map(first), num_workers=0)
    for _ in loader:
        assert load.bytes() > 5 * ITEM
        break
    assert load.bytes() == 0 and sorted(loader) == list(range(30))


def test_copies_and_searches_leave_the_buffer_out():
    pipe = IterableWrapper([ITEM] * 30).map(bytes).bounded_shuffle(MIB)
    items = iter(pipe)
    next(items)
    assert len(pickle.dumps(pipe)) < 2000 and copy.deepcopy(pipe).held_bytes == 0 < pipe.held_bytes
    assert list(traverse_dps(pipe)[id(pipe)][1]) == [id(pipe.source)]
    assert len(list(items)) == 29


def test_an_item_larger_than_the_limit_passes_with_one_warning():
    pipe = IterableWrapper([1, 2, MIB, 3, MIB]).map(bytes).bounded_shuffle(1000).map(len)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        order = list(pipe)
    assert order[:2] == [MIB, MIB] and sorted(order[2:]) == [1, 2, 3]
    assert len(caught) == 1 and "item of 1.0 MiB unshuffled" in str(caught[0].message)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="max_bytes='lots' is not a size"):
        numbers(1).bounded_shuffle("lots")
    with pytest.raises(TypeError, match="bounded_shuffle reads an IterDataPipe, but got range"):
        BoundedShuffle(range(3), MIB)


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_an_epoch_resumes_in_the_same_order(make_loader, mode):
    pipe = numbers(80).map(uneven_text).bounded_shuffle(20_000).bounded_prefetch(MIB).sharding_filter()
    running, resumed = (make_loader(pipe.cached_map(same, MIB).batch(4), seed, mode=mode) for seed in (1, 2))
    batches = iter(running)
    for _ in range(7):
        next(batches)
    resumed.load_state_dict(running.state_dict())
    assert list(resumed) == list(batches) and list(resumed) == list(running)
