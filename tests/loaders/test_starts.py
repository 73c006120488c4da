"""The work at an epoch's start does not grow with the user's objects. Calls are counted, not seconds."""

import sys

import pytest
from torch.utils.data import ConcatDataset

from torchdata_ext import DataLoader


class Part:
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return index


def calls_at_the_start(parts, workers):
    loader, calls = DataLoader(ConcatDataset([Part() for _ in range(parts)]), 4, num_workers=workers), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        batches = iter(loader)
    finally:
        sys.setprofile(None)
    next(batches)
    return len(calls)


@pytest.mark.parametrize("workers", [0, 2])
def test_ten_times_the_parts_take_no_more_calls(workers):
    calls_at_the_start(10, workers)  # for what is imported or looked up only once
    assert calls_at_the_start(20_000, workers) < calls_at_the_start(2000, workers) + 2000
