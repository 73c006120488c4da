"""Whatever a graph gives, the consumer gets what one process would."""

import collections
import dataclasses
import io
import os
import pickle
import random
import time

import numpy as np
import pytest
import torch
from support import Filled, assert_same, numbers
from torch.utils.data import default_collate

from torchdata_ext import DataLoader
from torchdata_ext._system import shm
from torchdata_ext._transport import codec, rows
from torchdata_ext._transport.worker_buffers import WorkerBuffers

Pair = collections.namedtuple("Pair", "left right")
LARGE = 70_000  # elements: enough for a shared buffer in any dtype

INTEGERS = "bool uint8 int8 int16 int32 int64 uint16 uint32 uint64"
FLOATS = "float16 bfloat16 float32 float64 complex64 complex128 float8_e4m3fn float8_e5m2"
TORCH_DTYPES = [getattr(torch, name) for name in f"{INTEGERS} {FLOATS}".split() if hasattr(torch, name)]
NUMPY_DTYPES = ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    name: str
    index: int


def ramp(index, *shape):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) + index) % 7


def every_dtype(index):
    tensors = [torch.from_numpy(ramp(index, LARGE)).float().to(dtype) for dtype in TORCH_DTYPES]
    return tensors, [ramp(index, LARGE).astype(dtype) for dtype in NUMPY_DTYPES]


COLLATED = {
    "every dtype": every_dtype,
    "nested": lambda i: {
        "pair": Pair(ramp(i, LARGE), [torch.full((2, 3), i), (ramp(i, 3), "text")]),
        7: collections.OrderedDict(b=ramp(i, 5), a=i / 2),
        "plain": [i, {"flag": i > 3, "scalar": np.float32(i), "bytes": b"x" * i}],
    },
    "views": lambda i: (
        torch.from_numpy(ramp(i, 200, 100, 3)).permute(2, 0, 1),
        ramp(i, 300, 300)[::2, 1:].T,
    ),
    "empty and scalar": lambda i: (np.zeros((0, 4)), torch.zeros(3, 0), np.array(i), torch.tensor(i)),
    "only empty": lambda i: np.zeros(0),
    "strings by key": lambda i: {"x": ramp(i, 3), "path": f"{i}.jpg", "raw": b"x", "name": np.str_(i)},
    "no arrays": lambda i: (i, str(i)),
    "shape by batch": lambda i: ramp(i, LARGE + i // 4),
    "dtype by sample": lambda i: ramp(i, LARGE).astype("f4" if i % 5 else "f8"),
    "array or tensor": lambda i: torch.from_numpy(ramp(i, LARGE)) if i % 4 == 3 else ramp(i, LARGE),
    "key order": lambda i: dict(
        sorted({"a": ramp(i, LARGE), "b": ramp(i + 1, LARGE)}.items(), reverse=i % 3 == 0)
    ),
    "long strings": lambda i: (ramp(i, 8), "é" * 40_000 * (i % 3)),
    "subclass": lambda i: torch.full((LARGE,), i).as_subclass(Tagged),
    "other mapping": lambda i: collections.UserDict(x=ramp(i, LARGE)),
}
ALONE = {
    "every dtype": every_dtype,
    "objects": lambda i: [Record("a", i), None, {i}, np.array([{"a": i}, None], object)],
    "odd arrays": lambda i: [
        ramp(i, LARGE).astype(dtype) for dtype in (">f4", "M8[s]", "U3", [("a", "i2"), ("b", "f8")])
    ],
    "strides": lambda i: [
        np.asfortranarray(ramp(i, 300, 300)),
        ramp(i, LARGE)[::-1],
        torch.ones(1).expand(LARGE),
    ],
    "conjugate": lambda i: torch.full((LARGE,), 1j * i).conj(),
    "ragged": lambda i: torch.arange(i * 9000),
    "large bytes": lambda i: bytes([i]) * 200_000,
}


def slowly(make):
    def load(index):
        time.sleep(0.01)  # so that workers share each batch
        return make(index)

    return load


@pytest.mark.each_value_once
@pytest.mark.parametrize("plan", ["whole", "shared", "replicas"])
@pytest.mark.parametrize("name", COLLATED)
def test_default_collation_equals_torchs(make_loader, name, plan):
    make = COLLATED[name]
    pipe = numbers(22).sharding_filter().map(slowly(make) if plan == "shared" else make).batch(4).collate()
    loader = make_loader(pipe, **({"mode": "replicas", "num_workers": 1} if plan == "replicas" else {}))
    expected = [default_collate([make(i) for i in range(s, min(s + 4, 22))]) for s in range(0, 22, 4)]
    assert_same(list(loader), expected)


def random_structure(rng, depth=3):
    """A function from an index to a sample."""
    if not depth or rng.random() < 0.3:
        leaves = [
            str,
            int,
            float,
            bool,
            np.int16,
            np.str_,
            torch.tensor,
            lambda i: b"x" * i,
            lambda i: ramp(i, 2),
        ]
        return rng.choice(leaves)
    parts = [random_structure(rng, depth - 1) for _ in range(2)]
    keyed = [
        lambda values, cls=cls: cls(zip("ab", values, strict=True)) for cls in (dict, collections.OrderedDict)
    ]
    container = rng.choice([list, tuple, Pair._make, *keyed])
    return lambda i: container(part(i) for part in parts)


@pytest.mark.parametrize("seed", range(150))
def test_rows_of_any_structure_equal_torchs_collation(seed):
    samples = list(map(random_structure(random.Random(seed)), range(3)))
    layout = rows.layout(rows.describe(samples[0]))
    memory = np.zeros(layout.size(3), np.uint8)

    def read(offset, size):
        return memory[offset : offset + size]

    plain = list(map(rows.Rows(layout, 3, read).write, range(3), samples))
    assert_same(layout.batch(read, plain), default_collate(samples))


@pytest.mark.parametrize("name", ALONE)
def test_other_items_arrive_as_they_were(make_loader, name):
    pipe = numbers(9).sharding_filter().map(ALONE[name])
    for graph in (pipe, pipe.batch(4), pipe.batch(4).collate(tuple)):
        assert_same(list(make_loader(graph)), list(graph))


def test_a_batch_map_may_change_the_rows_in_place(make_loader):
    pipe = numbers(22).map(slowly(Filled(100_000))).batch(4).collate().map(lambda batch: batch["data"].neg_())
    assert_same(list(make_loader(pipe)), list(pipe))


def test_samples_that_do_not_stack_fail_as_in_one_process(make_loader):
    batches = iter(make_loader(numbers(16).map(slowly(lambda i: ramp(i, 5 + (i == 9)))).batch(4).collate()))
    assert [next(batches).shape for _ in range(2)] == [(4, 5)] * 2
    with pytest.raises(RuntimeError, match="stack expects each tensor to be equal size"):
        next(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_flipped_arrays_collate(make_loader, workers):
    loader = make_loader(numbers(8).map(lambda i: ramp(i, 6)[::-1]).batch(4).collate(), num_workers=workers)
    assert torch.cat(list(loader)).tolist() == [ramp(i, 6)[::-1].tolist() for i in range(8)]


def test_a_changed_default_collate_is_respected(make_loader, monkeypatch):
    handlers = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(handlers, torch.Tensor, lambda batch, collate_fn_map: torch.cat(batch))
    pipe = numbers(8).map(lambda i: torch.full((2,), i)).batch(4).collate()
    assert [batch.shape for batch in make_loader(pipe)] == [(8,), (8,)]


def test_memory_format_and_gradients_survive(make_loader):
    def make(_):
        return torch.rand(2, 3, 64, 64).to(memory_format=torch.channels_last), torch.ones(
            2, requires_grad=True
        )

    ((images, weights),) = make_loader(numbers(1).map(make))
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert weights.requires_grad


def test_a_local_class_comes_back_as_itself(make_loader, start_method):
    local = collections.namedtuple("local", "data index")
    pipe = numbers(8).map(lambda i: local(ramp(i, 3), i)).batch(4).collate()
    assert {type(batch) for batch in make_loader(pipe, multiprocessing_context=start_method)} == {local}


def test_each_field_has_a_storage_of_its_own_and_can_be_written(make_loader):
    for first, second in make_loader(
        numbers(12).map(lambda i: (ramp(i, LARGE), ramp(i, LARGE))).batch(4).collate()
    ):
        assert first.untyped_storage().nbytes() == first.numel() * first.element_size()
        expected = second.clone()
        first.zero_()
        assert torch.equal(second, expected)


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
@pytest.mark.parametrize("library", [torch, np], ids=["torch", "numpy"])
def test_only_the_visible_bytes_of_a_view_are_sent_and_counted(make_loader, mode, library):
    whole = library.arange(25_000_000, dtype=library.int32)
    pipe = numbers(10).sharding_filter().map(lambda i: whole[i : i + 25_000])
    loader = make_loader(pipe, mode=mode, prefetch_batches=2)
    assert [int(item[0]) for item in loader] == list(range(10))
    (epoch,) = loader.reading_service.stats().epochs
    assert 1_000_000 <= epoch.bytes < 1_010_000
    assert epoch.peak_bytes_in_flight < 1_000_000


OVERLAPPING = {  # a view of a 300 by 300 grid, and how many different elements it shows
    "expand": (lambda grid: grid.expand(20, -1, -1), 90_000),
    "expand of one element": (lambda grid: grid[7, 7].expand(500, 500), 1),
    "expand of a slice": (lambda grid: grid[5:9, None, 10:20:2].expand(-1, 1000, -1), 20),
    "unfold": (lambda grid: grid[3].unfold(0, 100, 2), 300),
    "unfold of a column": (lambda grid: grid[:, 3].unfold(0, 100, 1), 300),
    "patches of a crop": (lambda grid: grid[9:49, 9:49].unfold(0, 8, 1).unfold(1, 8, 1), 1600),
    "subclass": (lambda grid: grid[1].expand(300, -1).as_subclass(Tagged), 300),
}


@pytest.mark.parametrize("name", OVERLAPPING)
def test_a_view_that_repeats_its_elements_is_sent_at_its_real_size(name):
    view, count = OVERLAPPING[name]
    samples = [view(torch.arange(90_000.0).view(300, 300) + index) for index in range(4)]
    received = list(DataLoader(samples, batch_size=None, num_workers=2))
    assert_same(received, samples)
    assert {sample.untyped_storage().nbytes() for sample in received} == {4 * count}


def test_an_expanded_tensor_keeps_its_gradient_flag_and_its_conjugation():
    tensor = torch.tensor([1j, 2j], requires_grad=True).expand(100_000, 2).conj()
    data = codec.dumps(tensor)
    copy = pickle.loads(data)
    assert len(data) < 1000 and copy.requires_grad and copy.is_leaf
    assert_same(copy, tensor)


def test_a_view_with_any_strides_keeps_its_values():
    rng, memory = random.Random(0), torch.arange(1000)
    for _ in range(2000):
        axes = range(rng.randrange(5))
        shape, strides = [rng.randrange(6) for _ in axes], [rng.choice([0, 1, 2, 3, 4, 6, 30]) for _ in axes]
        view = memory.as_strided(shape, strides, rng.randrange(9))
        copy = pickle.loads(codec.dumps(view))
        assert_same(copy, view)
        assert copy.untyped_storage().nbytes() <= 8 * view.numel()


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_a_batch_of_many_small_arrays_is_one_message(make_loader, mode):
    pipe = numbers(50).sharding_filter().map(lambda i: {key: ramp(i, 16) for key in range(100)})
    loader = make_loader(pipe, mode=mode, num_workers=1, prefetch_batches=1)
    assert len(list(loader)) == 50
    assert loader.reading_service.stats().epochs[0].messages <= 51  # a replica also says when it has ended


def huge_pages_are_offered():
    if not shm.HUGE_PAGE:
        return False
    with shm.create(shm.HUGE_PAGE) as file:
        return shm.Mapping(file).make_huge(0)


def test_huge_pages_keep_what_is_written_and_are_freed_in_part():
    if not huge_pages_are_offered():
        pytest.skip("the kernel gives no huge pages")
    huge, buffers = shm.HUGE_PAGE, WorkerBuffers()
    with shm.create(2 * huge + 3 * shm.PAGE) as file:
        mapping = shm.Mapping(file)
        mapping.view(huge + 5, 3)[:] = 7
        buffers.attach(0, io.FileIO(os.dup(file.fileno()), "r+"))
        buffers.prepare(0, huge - (1 << 16), 1 << 17)
        if os.fstat(file.fileno()).st_blocks * 512 != 2 * huge:
            assert not huge_pages_are_offered()
        assert buffers.read(0, huge, 10).tolist() == [0] * 5 + [7] * 3 + [0] * 2
        mapping.punch(huge + shm.PAGE, huge - shm.PAGE)
        assert os.fstat(file.fileno()).st_blocks * 512 <= huge + shm.PAGE
        assert mapping.view(0, mapping.size).sum() == 21


def test_a_kernel_that_refuses_huge_pages_is_seldom_asked(monkeypatch):
    asked, buffers = [], WorkerBuffers()
    monkeypatch.setattr(shm, "HUGE_PAGE", 1 << 16)
    monkeypatch.setattr(shm.Mapping, "make_huge", lambda _, number: asked.append(number))
    buffers.attach(0, shm.create(100 << 16))
    buffers.prepare(0, 0, 100 << 16)
    assert asked == [0, 2, 6, 14, 30, 62]
