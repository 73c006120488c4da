"""Large items that a graph makes before its sharding point reach the workers in files."""

import os
import pickle

import numpy as np
import pytest
import torch
from mishaps import kill, notices
from support import MIB, assert_same, numbers, wait_until

from torchdata_ext._system import resources
from torchdata_ext._transport import item_file, items

MODES = pytest.mark.parametrize("mode", [None, "pooled"])


def mixed(index):
    return [
        np.full(MIB // 2, index, np.uint8),
        {"image": torch.full((3, 256, 256), index).permute(1, 2, 0), "name": str(index)},
        bytes([index]) * MIB,
        np.full(5000, index),
        index,
    ][index % 5]


def large(index):
    return np.full(MIB, index, np.uint8)


def raised_in_place(item):
    item += 1
    return int(item[-1])


@MODES
def test_items_of_any_size_arrive_as_they_were_made(make_loader, mode):
    loader = make_loader(numbers(23).map(mixed).sharding_filter().batch(4), mode=mode)
    assert_same([item for batch in loader for item in batch], list(map(mixed, range(23))))


@MODES
def test_a_dead_workers_items_are_read_again_unchanged(make_loader, mode):
    pipe = numbers(40).map(large).sharding_filter().map(raised_in_place).batch(2)
    loader, found = make_loader(pipe, mode=mode, prefetch_batches=3), []
    with notices():
        for batch in loader:
            found += batch
            if len(found) == 8:
                kill(loader.reading_service.stats().worker_pids[0])
    assert found == list(range(1, 41))
    assert loader.reading_service.stats().restarts == 1
    wait_until(lambda: not item_file._alive)


def test_a_deep_queue_takes_few_descriptors(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "descriptor_limit", lambda: 160)
    pipe = numbers(80).map(large).sharding_filter().map(raised_in_place)
    counts = [len(item_file._alive) for _ in make_loader(pipe, prefetch_batches=60, mode="pooled")]
    assert len(counts) == 80 and 0 < max(counts) <= 10 + 16  # and those that were asked for before


def test_the_files_that_many_workers_keep_for_a_replay_do_not_stop_prefetching(make_loader, monkeypatch):
    monkeypatch.setattr(resources, "descriptor_limit", lambda: 144)
    pipe = numbers(60).map(large).sharding_filter().map(raised_in_place)
    loader = make_loader(pipe, num_workers=9, prefetch_batches=6)
    for found in loader:
        if found == 40:
            wait_until(lambda: loader.reading_service.stats().batches_in_flight >= 4)


def seldom_large(index):
    return np.full(20_000, index % 200, np.uint8) if index % 64 == 0 else np.full(1, index % 200, np.uint8)


def test_small_entries_with_a_large_item_hold_no_descriptor_once_they_are_sent(make_loader):
    pipe = numbers(64 * 60).map(seldom_large).sharding_filter().map(raised_in_place).batch(64)
    loader, found, counts = make_loader(pipe, prefetch_batches=3), [], []
    for batch in loader:
        found += batch
        counts.append(len(item_file._alive))
    assert found == [index % 200 + 1 for index in range(64 * 60)]
    assert max(counts) < 16 and not item_file._alive


@MODES
@pytest.mark.parametrize("between_epochs", ["release", "keep"])
def test_no_file_outlives_an_epoch_that_is_left(make_loader, mode, between_epochs):
    pipe = numbers(40).map(large).sharding_filter().map(raised_in_place).batch(2)
    loader = make_loader(pipe, mode=mode, between_epochs=between_epochs)
    for batch in loader:
        if batch[0] > 8:
            break
    wait_until(lambda: not item_file._alive)


def test_outside_a_channel_the_bytes_travel():
    boxed = items.EntryBoxer(1).box(large(7))
    copy = pickle.loads(pickle.dumps(boxed))
    assert os.fstat(copy.file.file.fileno()).st_ino != os.fstat(boxed.file.file.fileno()).st_ino
    assert_same(items.unbox(copy), large(7))
