"""``explain()`` shows a graph as a tree, in the words that the program has used."""

import random
import textwrap

import pytest
from support import IterableWrapper, keep_all, numbers, same, seeds
from torch.utils.data import IterDataPipe
from torchdata.datapipes.map import SequenceWrapper

from torchdata_ext import DataLoader
from torchdata_ext._pipes.outline import outline


def parity(number):
    return number % 2


class NoiseIterDataPipe(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        yield from self.source


TREE = """\
    ┌─ NoiseIterDataPipe
    │  sharding_filter
    │  demux(parity)[0]
    │  map(same)
    ├─ demux(parity)[1], as above
    │  filter(keep_all)
    zip
"""


@pytest.mark.parametrize("front", ["service", "stock's batches", "DataLoader"])
def test_a_zip_of_a_demux(front, make_loader):
    even, odd = NoiseIterDataPipe(range(8)).sharding_filter().demux(2, parity)
    pipe = even.map(same).zip(odd.filter(keep_all))
    mode = None if front == "service" else "torch"
    loader = DataLoader(pipe, num_workers=2) if front == "DataLoader" else make_loader(pipe, mode=mode)
    text = loader.explain()
    assert TREE in text and "_Child" not in text
    assert textwrap.dedent(TREE).strip() in text._repr_html_()


def test_namesakes_are_numbered_and_a_look_up_stands_for_its_dataset(make_loader):
    one, rest = SequenceWrapper(list(range(8))).shuffle().sharding_filter().fork(2)
    two, three = rest.fork(2)
    expected = """\
    ┌─ indices
    │  shuffle
    │  sharding_filter
    │  SequenceWrapper[index]
    │  fork[0] #1
    ├─ ┌─ fork[1] #1, as above
    │  │  fork[0] #2
    │  ├─ fork[1] #2, as above
    │  mux
    concat
    """
    assert expected.rstrip() in make_loader(one.concat(two.mux(three))).explain()


@pytest.mark.parametrize("seed", seeds(10, 100))
def test_each_pipe_of_a_random_graph_is_named_once(seed):
    rng, pipes, written = random.Random(seed), [numbers(4), IterableWrapper("ab")], ["IterableWrapper"] * 2
    for _ in range(30):  # written out in full, such a graph could have 2**15 lines
        pipe, word = pipes.pop(rng.randrange(len(pipes))), rng.choice(["fork", "zip", "shuffle"])
        word = word if pipes else "fork"
        pipes += (
            pipe.fork(2) if word == "fork" else [pipe.zip(pipes.pop()) if word == "zip" else pipe.shuffle()]
        )
        written += [word] * (1 + (word == "fork"))
    lines = outline(numbers(1).concat(*pipes))
    found = [line.lstrip("┌├─│ ").partition("[")[0] for line in lines]
    assert sorted(found) == sorted([*written, "IterableWrapper", "concat"])
    assert sum(line.endswith("as above") for line in lines) == written.count("fork") // 2
