"""Exceptions of every kind and from every place, and timeouts. Each says what and where."""

import errno
import functools
import os
import resource
import sys
import threading
import time

import pytest
import torch
from mishaps import (
    BATCH,
    BOTH_MODES,
    COUNT,
    WITH_A_HEAD,
    At,
    Hooked,
    assert_whole,
    die,
    first_time,
    graph_for,
    hold_the_gil_for_ever,
    refuse,
    restarts,
    sleep_for_ever,
    slowly,
    until_error,
)
from programs import outcomes
from setups import make, rows
from support import (
    DieOnce,
    IterableWrapper,
    assert_same,
    indices,
    is_gone,
    numbers,
    start_script,
)
from torch.utils import data
from toys import Samples, SavesItsPlace, Stream, unreadable_eighths

from torchdata_ext import DataLoader, WorkerError

pytestmark = pytest.mark.filterwarnings("ignore:.*It is replaced")


# ---- exceptions


def test_an_exception_comes_in_order_with_its_traceback_stage_and_item(make_loader, tmp_path, start_method):
    loader = make_loader(
        graph_for("pooled", At(9, refuse, tmp_path / "met")), multiprocessing_context=start_method
    )
    before, text = until_error(loader, ValueError)
    assert indices(before) == list(range(8))
    assert text.startswith("a bad item") and "in refuse" in text and "in map(At), on item 9" in text
    assert_whole(list(loader))
    assert restarts(loader) == 0


@WITH_A_HEAD
def test_an_exception_in_the_head_process(make_loader, tmp_path, plan):
    loader = make_loader(graph_for(plan, head=At(17, refuse, tmp_path / "met")))
    before, text = until_error(loader, ValueError)
    assert_same(before, list(make_loader(graph_for(plan)))[:4])
    assert "the process before the sharding point" in text and "in refuse" in text
    assert_whole(list(loader))


def test_the_first_of_several_exceptions_is_the_one_raised(make_loader, tmp_path):
    later = At(11, refuse, tmp_path / "later")

    def earlier():
        later.pid()
        raise KeyError("the earlier one")

    pipe = numbers(COUNT).map(At(0, earlier)).map(later).map(slowly).batch(16)
    assert "the earlier one" in until_error(make_loader(pipe, mode="pooled"), KeyError)[1]


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("the message")
        self.lock = threading.Lock()


class NeedsArguments(Exception):
    def __init__(self, first="the", *, second):
        super().__init__(f"{first} {second}")


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


ODD_ERRORS = {
    "HoldsALock": HoldsALock,
    "NeedsArguments": functools.partial(NeedsArguments, second="message"),
    "StopIteration": StopIteration,
    "SystemExit": SystemExit,
}


def throw(make):
    raise make()


@pytest.mark.parametrize("name", ODD_ERRORS)
def test_an_exception_that_cannot_be_raised_as_it_is_names_its_type_and_stage(make_loader, name):
    loader = make_loader(graph_for("pooled", At(9, functools.partial(throw, ODD_ERRORS[name]))))
    before, text = until_error(loader, WorkerError)
    assert indices(before) == list(range(8))
    assert f"failed with {name}" in text and "in throw" in text and "in map(At), on item 9" in text


@pytest.mark.parametrize("name", ["HoldsALock", "NeedsArguments", "SystemExit"])
def test_such_an_exception_in_a_replica(make_loader, name):
    loader = make_loader(graph_for("replicas", At(9, functools.partial(throw, ODD_ERRORS[name]))))
    before, text = until_error(loader, WorkerError)
    assert len(before) == 3 and f"failed with {name}" in text and "in throw" in text


@BOTH_MODES
def test_an_exception_that_cannot_be_printed_still_comes_in_order(make_loader, mode):
    loader = make_loader(graph_for("pooled", At(41, functools.partial(throw, Unprintable))), mode=mode)
    before = []
    with pytest.raises((Unprintable, WorkerError)):
        before.extend(loader)
    assert len(before) == (10 if mode == "pooled" else 11)


def test_an_os_error_keeps_its_number_and_file(make_loader, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        list(make_loader(graph_for("pooled", At(9, (tmp_path / "absent").read_bytes))))
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(tmp_path / "absent"))
    assert "on item 9" in str(caught.value.__cause__)


def opened(_):
    return open(__file__, "rb")


@BOTH_MODES
def test_an_open_file_as_the_output_names_its_type_and_stage(make_loader, mode):
    _, text = until_error(make_loader(numbers(8).sharding_filter().map(opened), mode=mode), WorkerError)
    assert "BufferedReader from map(opened)" in text


@pytest.mark.parametrize("hook", ["init", "set_epoch", "release"])
def test_an_exception_in_a_hook_is_raised_and_the_next_epoch_works(make_loader, tmp_path, hook):
    hooks = Hooked(At(hook, refuse, tmp_path / "met"))
    loader = make_loader(graph_for("replicas", hooks), worker_init_fn=hooks.init, hooks=True)
    before, text = until_error(loader, ValueError)
    assert "in refuse" in text
    assert len(before) == COUNT // BATCH if hook == "release" else len(before) < COUNT // BATCH
    assert_whole(list(loader))


def test_an_exception_in_the_release_of_a_wrapped_item_does_not_hang(make_loader, tmp_path):
    loader = make_loader(
        IterableWrapper([Hooked(At("release", refuse, tmp_path / "met"))]).map(callable), hooks=True
    )
    assert until_error(loader, ValueError)[0] == [True]
    assert list(loader) == [True]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_module_that_fails_to_import_in_a_worker_shows_that_traceback(
    make_loader, tmp_path, monkeypatch, method
):
    (tmp_path / "fragile.py").write_text(
        f"import os\nif os.getpid() != {os.getpid()}:\n    import a_missing_library\n"
        "def stage(item):\n    return item\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "fragile", __import__("fragile"))
    loader = make_loader(graph_for("pooled", sys.modules["fragile"].stage), multiprocessing_context=method)
    before, text = until_error(loader, ModuleNotFoundError)
    assert not before and 'fragile.py", line 3' in text and "a_missing_library" in text
    assert restarts(loader) == 0


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    source = """
        from support import numbers, same
        from torchdata_ext import DataLoader2, MemoryAwareReadingService

        list(DataLoader2(numbers(8).map(same), reading_service=MemoryAwareReadingService(1, "spawn")))
    """
    with start_script(tmp_path, source) as process:
        last = process.communicate()[1].splitlines()[-1]
    assert last.startswith("torchdata_ext.WorkerError") and "if __name__ == '__main__'" in last


def use_cuda_after_a_fork():
    import torch.cuda

    # What torch finds in a child that was forked after CUDA started. The error is then torch's own.
    torch.cuda._initialized, torch.cuda._is_in_bad_fork = False, lambda: True
    torch.cuda.init()


@BOTH_MODES
def test_cuda_in_a_forked_worker_names_multiprocessing_context(make_loader, mode):
    _, text = until_error(
        make_loader(graph_for("pooled", At(9, use_cuda_after_a_fork)), mode=mode), RuntimeError
    )
    assert "multiprocessing_context='spawn'" in text


def test_running_out_of_descriptors_is_an_error_that_the_next_epoch_gets_over(make_loader):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    loader = make_loader(graph_for("pooled"), between_epochs="restart")
    list(loader)
    outcomes = set()
    for spare in range(0, 16, 2):
        with open(os.devnull) as lowest_free:
            limit = lowest_free.fileno() + spare
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        try:
            batches = list(loader)
        except OSError as error:
            assert "open files" in str(error)
            batches = None
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        outcomes.add(batches is None)
        assert_whole(batches or list(loader))
    assert True in outcomes


MODES = pytest.mark.parametrize("mode", ["auto", "torch"])


WORKERS = pytest.mark.parametrize("workers", [0, 2])


def all_outcomes(batches, steps=None):
    return outcomes(batches, steps, list)


@pytest.mark.each_value_once
@MODES
@WORKERS
@pytest.mark.parametrize(
    "dataset", [Samples(unreadable_eighths, 64), Stream(unreadable_eighths)], ids=["map", "stream"]
)
def test_a_loop_that_skips_errors_gets_the_other_batches_and_resumes(dataset, workers, mode):
    expected = all_outcomes(iter(data.DataLoader(dataset, 3, num_workers=workers)))
    loader, resumed = (DataLoader(dataset, 3, num_workers=workers, mode=mode) for _ in range(2))
    batches = iter(loader)
    first = all_outcomes(batches, 5)
    resumed.load_state_dict(loader.state_dict())
    assert OSError in first
    assert_same(first + all_outcomes(batches), expected)
    assert_same(first + all_outcomes(iter(resumed)), expected)
    assert loader.stats().epochs[0].batches == sum(one is not OSError for one in expected)


@MODES
def test_the_loop_also_goes_on_after_an_error_in_collating_plain_values(mode):
    dataset = Samples(lambda index: (torch.zeros(20_000), [1, 2, 3][: 2 + (index == 9)]), 24)
    batches, found = iter(DataLoader(dataset, 4, num_workers=2, mode=mode)), []
    for _ in range(6):
        try:
            found.append(len(next(batches)[0]))
        except RuntimeError as error:
            found.append("equal size" in str(error))
    assert found == [4, 4, True, 4, 4, 4] and next(batches, None) is None


def test_errors_come_in_order_and_deaths_are_survived(tmp_path):
    def indices_then_error():
        yield from range(7)
        raise KeyError("sampler")

    batches = iter(
        DataLoader(
            Samples(DieOnce(tmp_path, [3])), 2, sampler=indices_then_error(), num_workers=2, mode="auto"
        )
    )
    with pytest.warns(UserWarning, match="item 3"):
        assert [next(batches).tolist() for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(KeyError, match="sampler"):
        next(batches)


def test_an_error_names_its_shard(make_loader):
    pipe = numbers(40).sharding_filter().map(lambda row: 1 // (row - 22)).batch(2)
    before, text = until_error(make_loader(pipe, num_shards=4), ZeroDivisionError)
    assert len(before) == 10 and "shard 2" in text


# ---- timeout


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_timeout_shows_the_item_and_the_stack(make_loader, tmp_path, method):
    stuck = At(9, sleep_for_ever, tmp_path / "met")
    loader = make_loader(graph_for("pooled", stuck), multiprocessing_context=method, timeout=2)
    before, text = until_error(loader, WorkerError)
    assert indices(before) == list(range(8))
    assert "timeout=2 s" in text and "loading item 9 " in text and "in sleep_for_ever" in text
    assert "fork_server.py" not in text  # nor the caller's frames at the time of the fork, which lie below
    assert is_gone(stuck.pid())
    assert_whole(list(loader))


@pytest.mark.parametrize(
    ("plan", "where", "who"),
    [
        ("replicas", "stage", "Worker 1"),
        ("pooled with a head", "head", "The process before the sharding point"),
        ("replicas with dispatch", "head", "The process before the sharding point"),
    ],
)
def test_a_timeout_shows_native_code_that_holds_the_gil(make_loader, tmp_path, plan, where, who):
    stuck = At(1, hold_the_gil_for_ever, tmp_path / "met")
    loader = make_loader(graph_for(plan, **{where: stuck}), timeout=0.5, prefetch_batches=1)
    batches = iter(loader)
    pid = stuck.pid()
    _, text = until_error(batches, WorkerError)
    assert f"{who} (pid {pid})" in text and "in hold_the_gil_for_ever" in text


def test_a_timeout_does_not_count_the_time_that_the_consumer_takes(make_loader):
    batches = iter(make_loader(graph_for("pooled"), timeout=1, prefetch_batches=1))
    first = next(batches)
    time.sleep(1.2)
    assert_whole([first, *batches])


class SlowerOnReplay:
    def __init__(self, marker):
        self.marker = marker

    def __call__(self, item):
        if item == 40 and first_time(self.marker):
            die()
        if item < 40 and self.marker.exists():
            time.sleep(0.05)
        return item


@pytest.mark.parametrize("plan", ["replicas", "pooled with a head"])
def test_a_replay_that_makes_progress_may_take_longer_than_the_timeout(make_loader, tmp_path, plan):
    where = "stage" if plan == "replicas" else "head"
    pipe = graph_for(plan, **{where: SlowerOnReplay(tmp_path / "died")})
    assert_whole(list(make_loader(pipe, num_workers=1, timeout=1.5)))


def test_after_a_timeout_a_stream_with_a_state_goes_on(tmp_path):
    stream = SavesItsPlace(At(14, sleep_for_ever, tmp_path / "met"), 40)
    loader = make("persistent", stream, 1, 1, timeout=2)
    assert rows(until_error(loader, WorkerError)[0]) + rows(loader) == list(range(40))


def test_the_batches_that_are_left_after_a_break_each_get_the_whole_timeout():
    dataset = Samples(lambda index: time.sleep(0.3) or index, 8)
    loader = make("persistent", dataset, None, 1, mode="torch", prefetch_factor=8, timeout=1.5)
    first = iter(loader)
    assert next(first) == next(iter(loader)) == 0
    loader.shutdown()
