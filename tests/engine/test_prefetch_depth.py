"""How many batches are in flight when the user has not said."""

import time

import numpy as np

import torchdata_ext
from torchdata_ext._engine.scheduling.prefetch_depth import PrefetchDepth

BATCH_BYTES = 100 << 20


def take(window, waits_s, step_s=0.01):
    now = 0.0
    window.begin_epoch()
    for waited_s in waits_s:
        now += step_s + waited_s
        window.note_batch(BATCH_BYTES)
        window.note_taken(now, waited_s, 0)
    return window.size


def test_a_consumer_that_is_fed_gets_no_spare_batch():
    assert take(PrefetchDepth(None, 4, 1), [0.5] + [1e-5] * 1000) == 1


def test_a_rare_short_wait_is_put_up_with():
    assert take(PrefetchDepth(None, 4, 1), ([1e-5] * 99 + [0.008]) * 10) == 1


def test_a_consumer_that_waits_gets_a_spare_batch_at_once_and_keeps_it():
    window = PrefetchDepth(None, 4, 1)
    assert take(window, [0.02] * 4) == 2
    assert take(window, [0.0] * 10_000) == 2


def test_a_long_calm_does_not_excuse_a_stall():
    assert take(PrefetchDepth(None, 4, 1), [0.0] * 100_000 + [0.1]) == 2


def test_a_fixed_window_stays():
    assert take(PrefetchDepth(1, 4, 1), [0.02] * 100) == 1


class Slow:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.02)
        return np.zeros(1 << 20, np.uint8)


def test_a_loader_that_is_the_bottleneck_overlaps_its_batches():
    loader = torchdata_ext.DataLoader(Slow(), batch_size=3, num_workers=2)
    assert len(list(loader)) == 8
    assert loader.stats().epochs[0].peak_batches_in_flight >= 2
