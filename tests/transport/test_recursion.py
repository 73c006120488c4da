"""What could end in a bare RecursionError either works or gets an error that names the cause."""

import io
import json
import pickle

import pytest
import torch
from support import IterableWrapper, assert_same, numbers, twice
from torch.utils.data import default_collate
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata_ext import DataLoader, WorkerError
from torchdata_ext._transport import codec

TOO_DEEP = 200_000  # on every version of Python


def nested(depth, value=None):
    for _ in range(depth):
        value = [value]
    return value


def dispatched(pipe):
    return pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)


def read(entry):
    return entry[1].read()


@pytest.mark.parametrize("mode", ["auto", "pooled", "replicas"])
def test_files_opened_before_a_dispatcher_are_named_and_the_fix_works(make_loader, tmp_path, mode):
    (tmp_path / "file").write_text("text")
    paths = IterableWrapper([str(tmp_path / "file")] * 4)
    with pytest.raises(WorkerError, match=r"TextIOWrapper.*sharding_round_robin_dispatch\(\) before"):
        list(make_loader(dispatched(paths.open_files()).map(read), mode=mode))
    assert list(make_loader(dispatched(paths).open_files().map(read))) == ["text"] * 4


class Proxy:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class SlottedProxy:
    __slots__ = ("inner",)
    __init__, __getattr__ = Proxy.__init__, Proxy.__getattr__


@pytest.mark.parametrize("wrapper", [Proxy, SlottedProxy, StreamWrapper])
def test_a_wrapper_that_forwards_attributes_crosses_processes(make_loader, wrapper):
    pipe = numbers(4).map(lambda i: (i, wrapper(io.StringIO(str(i)))))
    assert list(map(read, make_loader(pipe))) == list("0123")
    assert list(make_loader(pipe.sharding_filter().map(read))) == list("0123")
    assert sorted(make_loader(dispatched(pipe).map(read).flatmap(twice))) == list("00112233")


class Attributes(dict):
    __getattr__ = dict.__getitem__

    def __getstate__(self):
        return vars(self)


def test_a_forwarding_container_keeps_its_items_and_its_cycles():
    value = Attributes(a=1)
    value.itself = value
    copy = pickle.loads(codec.dumps(value))
    assert copy.a == 1 and copy.itself is copy


class ProxyDataset(Proxy):
    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


def test_a_dataset_that_forwards_attributes_reaches_its_workers():
    loader = DataLoader(ProxyDataset([1, 2]), None, num_workers=1, multiprocessing_context="forkserver")
    assert list(loader) == [1, 2]


@pytest.mark.parametrize("depth", [31, 32, 33, 250])
def test_deep_samples_collate_as_in_torch(depth):
    samples = [nested(depth, torch.full((2,), index)) for index in range(12)]
    expected = [default_collate(samples[start : start + 2]) for start in range(0, 12, 2)]
    assert_same(list(DataLoader(samples, 2, num_workers=2)), expected)


def test_a_sample_that_is_too_deep_to_send_is_named(make_loader):
    with pytest.raises(
        WorkerError, match=r"list from map.* nested too deeply for pickle.* 150 levels.* Flatten it"
    ):
        list(make_loader(numbers(2).map(lambda _: nested(TOO_DEEP))))


def test_a_dataset_that_is_too_deep_to_send_is_named():
    dataset = ProxyDataset([0])
    dataset.tree = nested(TOO_DEEP)
    with pytest.raises(TypeError, match=r"nested too deeply.* 150 levels deep. Flatten it, or pass .*'fork'"):
        list(DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver"))
    assert list(DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")) == [0]


def test_a_state_that_is_too_deep_is_refused(make_loader):
    for loader in (DataLoader([0, 1], None), make_loader(numbers(2), num_workers=0)):
        state = loader.state_dict()
        text = json.dumps(state)[:-1] + ', "more": ' + "[" * TOO_DEEP + "]" * TOO_DEEP + "}"
        for damaged in ({**state, "more": nested(TOO_DEEP)}, text):
            with pytest.raises(ValueError, match=r"nested too deeply.*Load another checkpoint"):
                loader.load_state_dict(damaged)
        assert list(loader) == [0, 1]
    with pytest.raises(ValueError, match="nested too deeply"):
        loader.reading_service.restore(numbers(2), text.encode())
