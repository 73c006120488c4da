"""``on_error`` keeps a rank's number of steps. A ``DistributedSampler`` says so without a process group."""

import json

import pytest
from support import slow
from torch.utils import data

from integrations.resumes import Rows
from torchdata_ext import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*on_error")

WAYS = [
    {},
    {"mode": "auto"},
    {"concurrency": 2},
    {"num_workers": 1},
    slow({"num_workers": 2}),
    slow({"num_workers": 2, "mode": "pooled"}),
    slow({"num_workers": 1, "between_epochs": "prefetch"}),
]


def of_rank(bad, size=1, rank=0, **arguments):
    rows = Rows(12, bad)
    sampler = data.DistributedSampler(rows, 2, rank, shuffle=False)
    return DataLoader(rows, size, sampler=sampler, **{"on_error": "skip", **arguments})


def rows_of(batches):
    return [[int(row) for row in batch] for batch in batches]


@pytest.mark.parametrize("arguments", WAYS, ids=str)
def test_an_epoch_is_padded_with_its_first_batches_and_resumes_after_any(arguments):
    loader, expected = of_rank([0, 4, 10], **arguments), [[2], [6], [8], [2], [6], [8]]
    states = [json.loads(json.dumps(loader.state_dict())) for _ in loader]
    assert rows_of(loader) == expected and loader.stats().epochs[-1].failed_samples == 3
    for step, state in enumerate(states, 1):
        loader.load_state_dict(state)
        assert rows_of(loader) == expected[step:], step
    loader.shutdown()


def test_a_batch_that_is_only_shorter_needs_no_padding():
    assert rows_of(of_rank([0, 4, 6], size=2)) == [[2], [8, 10], [2]]
    assert rows_of(of_rank([0], size=2)) == [[2], [4, 6], [8, 10]]


def test_a_replacement_that_has_only_its_own_batch_to_choose_from_is_padded_too():
    class Sampler(data.DistributedSampler):
        pass

    sampler = Sampler(range(4), 2, 0, shuffle=False)
    assert rows_of(DataLoader(Rows(4, [0]), 1, sampler=sampler, on_error="replace")) == [[2], [2]]


def test_a_rank_that_has_nothing_to_pad_with_says_so():
    with pytest.raises(RuntimeError, match=r"left out 6 whole batches.*other ranks would wait"):
        list(of_rank(range(12)))


def test_one_rank_is_not_padded():
    assert rows_of(DataLoader(Rows(3, [1]), 1, on_error="skip")) == [[0], [2]]
