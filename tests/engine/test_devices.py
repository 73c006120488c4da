"""``device=``, on the devices that every machine has. test_cuda.py has the checks that need a GPU."""

import collections
import dataclasses
import linecache
import pickle
import sys
import threading
import types

import numpy as np
import pytest
import torch
from mishaps import assert_whole, graph_for, notices
from support import assert_same, draws, numbers, seeded, wait_until
from torch.nn.utils.rnn import pack_sequence
from torch.utils import data
from toys import Samples, Stream

from engine.test_pinning import Device
from torchdata_ext import DataLoader
from torchdata_ext._compat import torch_compat
from torchdata_ext._engine.consumer import devices
from torchdata_ext._engine.consumer.uploader import Uploader
from torchdata_ext._objects.object_scan import NotUserData
from torchdata_ext._rng import generators

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    image: torch.Tensor
    name: str


class MovesInPlace:
    def __init__(self):
        self.tensor = torch.ones(2)

    def to(self, device):
        self.tensor = self.tensor.to(device)


@dataclasses.dataclass
class Quantity:
    metres: float

    def to(self, unit):
        raise AssertionError("this is no move")


def nested(_):
    shared = torch.ones(3)
    return {
        "twice": [shared, (shared, "text")],
        "pair": Pair(torch.ones(1), 7),
        "record": Record(torch.ones(2, 2), "cat"),
        "mappings": [collections.OrderedDict(a=torch.ones(1)), collections.UserDict(a=torch.ones(1))],
        "others": [collections.deque([torch.ones(1)]), types.SimpleNamespace(a=torch.eye(2).to_sparse())],
        "own": MovesInPlace(),
        "packed": pack_sequence([torch.ones(2, 1)]),
        "same": [np.arange(3), None, b"bytes", Quantity(2.0), torch.Size([2]), {1.5}],
    }


def kinds(batch):
    return [type(batch[key]) for key in batch], list(map(type, batch["mappings"] + batch["others"]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("front", ["auto", "torch", "pooled", "replicas"])
def test_nested_tensors_move_and_all_else_stays(make_loader, front, workers):
    if front in ("auto", "torch"):
        loader = DataLoader(range(3), num_workers=workers, collate_fn=nested, mode=front, device="meta")
    else:
        pipe = numbers(3).sharding_filter().map(nested)
        loader = make_loader(pipe, num_workers=workers, mode=front, device=torch.device("meta"))
    batches = list(loader)
    assert len(batches) == 3
    for batch in batches:
        on_the_cpu = [tensor for tensor in devices.tensors_in(batch) if not tensor.is_meta]
        assert list(map(id, on_the_cpu)) == [id(batch["packed"].batch_sizes)]  # torch needs those there
        assert batch["record"].image.is_meta and batch["own"].tensor.is_meta and batch["others"][1].a.is_meta
        assert kinds(batch) == kinds(nested(0)) and batch["twice"][0] is batch["twice"][1][0]
        assert (batch["twice"][1][1], batch["pair"].second, batch["record"].name) == ("text", 7, "cat")
        assert_same(batch["same"], nested(0)["same"])


def test_what_the_dataset_holds_stays_where_it_is():
    held = nested(0) | {"frozen": types.MappingProxyType({"a": torch.ones(1)})}
    (batch,) = DataLoader([0], collate_fn=lambda _: held, mode="torch", device="meta")
    assert batch["frozen"]["a"].is_meta and not any(tensor.is_meta for tensor in devices.tensors_in(held))


class Fields(collections.abc.MutableMapping):
    def __init__(self):
        self.fields = {"a": torch.ones(1)}

    __getitem__ = property(lambda self: self.fields.__getitem__)
    __iter__, __len__ = (
        property(lambda self: self.fields.__iter__),
        property(lambda self: self.fields.__len__),
    )
    __delitem__ = None

    def __setitem__(self, key, value):
        self.fields[key] = value


class MovesItsFields(Fields):
    def to(self, device):
        self["a"] = self["a"].to(device)
        return self


class AttributeDict(dict):
    def __init__(self):
        super().__init__(a=torch.ones(1))
        self.__dict__ = self


@pytest.mark.parametrize("cls", [Fields, MovesItsFields, AttributeDict])
def test_an_object_that_keeps_its_tensors_in_a_dict_moves_whole_and_the_original_stays(cls):
    batch = devices.moved(held := cls(), torch.device("meta"))
    assert [tensor.is_meta for tensor in devices.tensors_in([held])] == [False]
    assert [tensor.is_meta for tensor in devices.tensors_in([batch])] == [True]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_tensor_has_plain_parts_that_cover_it():
    dense, rows = torch.eye(4), [torch.ones(2), torch.ones(3)]
    kinds = [(dense, [64]), (dense.to_sparse(), [16, 64]), (dense.to_sparse_csr(), [16, 40, 32])]
    kinds += [(torch.nested.nested_tensor(rows), [20])]
    kinds += [(torch.quantize_per_tensor(dense, 0.1, 0, torch.quint8), [16])]
    if torch.__version__ >= "2.3":
        kinds.append((torch.nested.nested_tensor(rows, layout=torch.jagged), [20, 24]))
    for tensor, sizes in kinds:
        parts = list(devices.plain_parts(tensor))
        assert [size for part in parts if (size := part.numel() * part.element_size())] == sizes
        assert not any(p.is_nested or p.is_quantized or p.layout is not torch.strided for p in parts)


@pytest.mark.parametrize("dataset", [Samples, Stream])
def test_the_cpu_changes_nothing_and_a_checkpoint_does_not_depend_on_the_device(dataset):
    def make(device):
        return DataLoader(dataset(), 4, num_workers=2, generator=seeded(), device=device)

    expected, moving, resumed = list(make(None)), make("meta"), make("cpu")
    assert next(devices.tensors_in(next(iter(moving)))).is_meta
    resumed.load_state_dict(moving.state_dict())
    with notices() as said:
        assert_same(list(resumed), expected[1:])
    assert not said


def test_the_callers_own_pipes_work_on_the_cpu_and_their_results_move(make_loader):
    class Doubles(data.IterDataPipe):
        def __init__(self, source):
            self.source = source

        def is_replicable(self):
            return False

        def __iter__(self):
            return (torch.tensor(batch["index"].tolist() * 2) for batch in self.source)

    batches = list(
        make_loader(Doubles(numbers(8).sharding_filter().map(draws).batch(4).collate()), device="meta")
    )
    assert [(batch.device.type, len(batch)) for batch in batches] == [("meta", 8)] * 2


def test_a_device_that_is_absent_is_named_before_a_worker_starts(make_loader):
    arguments = {"num_workers": 1, "device": "cuda:99"}
    for loader in (DataLoader(range(4), **arguments), make_loader(numbers(4).sharding_filter(), **arguments)):
        with pytest.raises(RuntimeError, match="device='cuda:99' cannot be used here"):
            iter(loader)


def test_a_subclasss_own_attribute_of_that_name_moves_nothing():
    class Loader(DataLoader):
        def __init__(self):
            super().__init__(range(2))
            self.device = "meta"

    plain = DataLoader(range(2))
    plain.device = "meta"
    assert not any(batch.is_meta for batch in Loader()) and all(batch.is_meta for batch in plain)
    assert next(iter(pickle.loads(pickle.dumps(DataLoader(range(2), device="meta"))))).is_meta


# ---- the copy ahead, with a stand-in for CUDA's stream


class StandIn:
    def __init__(self):
        self.uploaded, self.handed, self.threads, self.fails_at = [], [], set(), None

    def pin(self, batch):
        return batch

    def upload(self, batch):
        self.threads.add(threading.current_thread())
        self.uploaded.append(first := int(batch["index"][0]))
        if first == self.fails_at:
            raise MemoryError("on the device")
        return batch

    def hand_over(self, batch):
        self.handed.append(int(batch["index"][0]))


@pytest.fixture
def stream(monkeypatch):
    stream = StandIn()
    monkeypatch.setattr(Uploader, "to", lambda device: stream)
    monkeypatch.setattr(torch_compat.Accelerator, "current", lambda wanted=None: Device())
    return stream


@pytest.mark.parametrize("plan", ["pooled", "replicas"])
def test_the_copy_runs_exactly_one_batch_ahead_on_another_thread(make_loader, stream, plan):
    loader = make_loader(graph_for(plan), device="cpu", prefetch_batches=4)
    for step, _ in enumerate(loader, 1):
        wait_until(lambda step=step: len(stream.uploaded) > step)
        wait_until(lambda: loader.reading_service.stats().batches_in_flight == 4)
        assert len(stream.uploaded) == step + 1 and stream.handed == stream.uploaded[:-1]
        if step == 3:
            break
    assert threading.current_thread() not in stream.threads
    assert_whole(batches := list(loader))
    assert len(batches) == len(stream.handed) - 3


def test_a_batch_that_was_copied_ahead_is_not_moved_again(make_loader, stream):
    arguments = {"num_workers": 1, "device": "meta"}
    for loader in (DataLoader(Samples(), 4, **arguments), make_loader(graph_for("pooled"), **arguments)):
        assert {batch["index"].device.type for batch in loader} == {"cpu"}  # as the stand-in has left them


def test_a_copy_that_fails_costs_its_own_batch_alone(stream):
    stream.fails_at = 4
    batches = iter(DataLoader(Samples(), 4, num_workers=2, device="cpu"))
    next(batches)
    with pytest.raises(MemoryError, match="on the device"):
        next(batches)
    assert [int(batch["index"][0]) for batch in batches] == [8, 12, 16, 20]


def test_a_gpus_generator_in_a_worker_is_seeded_for_each_sample(monkeypatch):
    waiting, gpu = [], NotUserData()  # or the loader would take its generator for the user's own
    gpu.generator = torch.Generator()
    monkeypatch.setattr(torch_compat, "when_a_device_starts", waiting.append)

    def draw(_):
        while waiting:  # the device starts at its first use
            waiting.pop()([gpu.generator])
        return torch.rand((), generator=gpu.generator).item()

    def epoch(workers):
        arguments = {"num_workers": workers, "multiprocessing_context": "fork", "generator": seeded()}
        return list(DataLoader(Samples(draw), None, mode="pooled", **arguments))

    assert epoch(1) == epoch(3) and len(set(epoch(2))) == 22
    assert generators._torchs == [torch.default_generator]


@pytest.mark.parametrize("limit", [None, 5])
def test_waiting_for_a_gpu_reads_no_source_files(monkeypatch, limit):
    tracker, given = type(torch.cuda._lazy_seed_tracker)(), []
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", tracker)
    monkeypatch.setattr(torch.cuda, "_is_compiled", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    if limit:
        monkeypatch.setattr(sys, "tracebacklimit", limit, raising=False)
    linecache.clearcache()
    torch_compat.when_a_device_starts(given.append)
    assert __file__ not in linecache.cache and vars(sys).get("tracebacklimit") == limit
    [(call, _)] = filter(None, tracker.get_calls())
    call()
    assert given == [torch.cuda.default_generators]
