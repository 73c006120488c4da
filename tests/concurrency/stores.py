"""Datasets that wait on cue, as an ordinary function and as a coroutine, and loaders of them."""

import asyncio
import threading

import numpy as np
import pytest
import torch
from support import wait_until

from torchdata_ext import DataLoader, from_dataset, rng


class Store:
    """Its samples show their index and their draws. ``holds(index)`` keeps one waiting while it is true."""

    def __init__(self, length=40, bad=(), holds=None, before=None, size=4):
        self.length, self.bad, self.holds, self.before, self.size = length, bad, holds, before, size
        self.running, self.begun, self.peak = set(), [], 0

    def __len__(self):
        return self.length

    def _enter(self, index):
        self.running.add(index)
        self.begun.append(index)
        self.peak = max(self.peak, len(self.running))
        if self.before is not None:
            self.before(index)
        return rng().random()

    def _is_held(self, index):
        return self.holds is not None and self.holds(self, index)

    def _sample(self, index, first):
        if index in self.bad:
            raise OSError(f"file {index} is damaged")
        data = np.full(self.size, index, np.int32)
        sample = {"index": index, "data": data, "draws": np.array([first, rng().random()])}
        return sample | {"peak": self.peak} if self.holds else sample  # it would make a replay differ

    def __getitem__(self, index):
        try:
            first = self._enter(index)
            wait_until(lambda: not self._is_held(index))
            return self._sample(index, first)
        finally:
            self.running.discard(index)


class AsyncStore(Store):
    async def __getitem__(self, index):
        try:
            first = self._enter(index)
            await asyncio.sleep(0)
            while self._is_held(index):
                await asyncio.sleep(0.002)
            return self._sample(index, first)
        finally:
            self.running.discard(index)


either_store = pytest.mark.parametrize("store", [Store, AsyncStore], ids=["threads", "coroutines"])
here_or_in_a_worker = pytest.mark.parametrize("workers", [0, 1])


def loader_of(dataset, workers=0, batch=4, **options):
    seed = torch.Generator().manual_seed(0)
    return DataLoader(dataset, batch, num_workers=workers, generator=seed, **{"mode": "auto", **options})


def graph_of(dataset, batch=4):
    return from_dataset(dataset).shuffle().sharding_filter().batch(batch).collate()


def content(batches):
    """All that must not depend on how the samples were loaded."""
    return [(batch["index"].tolist(), batch["data"].tolist(), batch["draws"].tolist()) for batch in batches]


def our_threads():
    names = "torchdata_ext sample", "torchdata_ext event loop"
    return [thread for thread in threading.enumerate() if thread.name.startswith(names)]
