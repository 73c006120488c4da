"""Random graphs, under torchdata's service and under ours. `ORACLE_PROGRAMS=1000 pytest` tries more."""

import multiprocessing
import os

import pytest
from graphs import make_graph
from mishaps import notices
from support import assert_same, seeds
from torchdata.dataloader2 import MultiProcessingReadingService, reading_service

from torchdata_ext import MemoryAwareReadingService

COUNT = int(os.environ.get("ORACLE_PROGRAMS", 10))
pytestmark = [
    pytest.mark.torchdata_makes_cycles,
    pytest.mark.filterwarnings("ignore:Please use `InProcessReadingService`", "ignore:Some child DataPipes"),
]


@pytest.mark.parametrize("seed", seeds(COUNT, max(COUNT, 60)))
def test_mode_torch_equals_stock_and_the_default_gives_each_item_once_and_one_output(seed, monkeypatch):
    graph = make_graph(seed)
    print(graph)
    # Stock's dispatching process sometimes misses the request to end. Stock waits for it, and then leaves it.
    monkeypatch.setattr(reading_service, "default_dl2_worker_join_timeout_in_s", 1)
    expected = graph.run(MultiProcessingReadingService)
    for process in multiprocessing.active_children():
        process.kill()
        process.join()
    assert_same(graph.run(MemoryAwareReadingService, mode="torch"), expected)

    with notices() as said:
        found = graph.run(MemoryAwareReadingService)
    assert [text for text in said if "no sharding point" not in text] == []
    assert_same(graph.run(MemoryAwareReadingService, prefetch_batches=3, memory_budget="64KiB"), found)
    assert [graph.numbers(epoch) for epoch in found[0]] == [graph.each_once()] * 3
