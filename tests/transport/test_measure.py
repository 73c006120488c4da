import array
import collections
import dataclasses
import functools
import io
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from torchdata_ext._transport.measure import size_of

SIZE = 120_000


@dataclasses.dataclass(slots=True)
class Slotted:
    data: object


@dataclasses.dataclass(slots=True)
class Derived(Slotted):
    label: int = 0


class Lazy:
    @functools.cached_property
    def text(self):
        return "x" * 100


def data():
    return np.zeros(SIZE, np.uint8)


HOLDERS = {
    "array": data,
    "view of an array": lambda: np.zeros(10 * SIZE, np.uint8)[::10],
    "view of a tensor": lambda: torch.zeros(SIZE)[: SIZE // 4],
    "sparse tensor": lambda: torch.eye(1000, 6).repeat(1000, 1).to_sparse(),
    "bytes": lambda: bytes(SIZE),
    "bytearray": lambda: bytearray(SIZE),
    "memoryview": lambda: memoryview(bytes(SIZE)),
    "array.array": lambda: array.array("f", bytes(SIZE)),
    "text": lambda: "x" * SIZE,
    "stream": lambda: io.BytesIO(bytes(SIZE)),
    "picture": lambda: Image.new("L", (SIZE // 100, 100)),
    "nested": lambda: {"a": [(collections.deque([data()]),)]},
    "object array": lambda: np.array([data(), None], object),
    "user dict": lambda: collections.UserDict(a=data()),
    "attributes": lambda: types.SimpleNamespace(a=data()),
    "inherited slots": lambda: Derived(data()),
    "with its dataset": lambda: (data(), torch.utils.data.TensorDataset(torch.zeros(SIZE)), np, Lazy),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_data_is_counted_wherever_it_lies(kind):
    assert SIZE <= size_of(HOLDERS[kind]()) < SIZE + 2000


def test_empty_things_are_not_free():
    assert min(map(size_of, [np.zeros(0), torch.zeros(0), "", b"", (), {}, None, object()])) > 0


def test_cycles_and_deep_nesting_end():
    nodes = [types.SimpleNamespace(data=data()) for _ in range(6)]
    for node in nodes:
        node.neighbours = nodes
    assert 6 * SIZE < size_of(nodes[0]) < 7 * SIZE
    assert size_of(functools.reduce(lambda inner, _: [inner], range(5000), [])) > 0


def test_the_size_does_not_depend_on_an_items_history():
    def item():
        return {"list": [1, 2, 3], "text": "".join(["é"] * 50), "path": Path("a", "b"), "lazy": Lazy()}

    used = item()
    used["list"] += range(100)
    del used["list"][3:]
    used.update(dict.fromkeys(range(100)))
    for key in range(100):
        del used[key]
    pickle.dumps(used), hash(used["path"]), str(used["path"]), used["lazy"].text
    assert size_of(used) == size_of(item()) == size_of(pickle.loads(pickle.dumps(item())))
