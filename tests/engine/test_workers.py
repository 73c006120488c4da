"""How workers start, and what they find when they have."""

import functools
import json
import multiprocessing
import os
import signal
import sys
import threading
import time
import types

import numpy as np
import pytest
import threadpoolctl
import torch
from mishaps import COUNT, assert_whole, fork_server_pid, graph_for, notices, worker_pids
from support import Log, assert_same, numbers, run_script, slow, wait_until

from torchdata_ext._engine.worker.connection import WorkerConnection
from torchdata_ext._system import threads

# As in a notebook, `__main__` has no file, so a worker cannot import what is defined there.
NOTEBOOK = """
    import collections, dataclasses, json, multiprocessing, signal, sys, warnings
    import torch
    from torch.utils.data import IterDataPipe
    from torchdata_ext import DataLoader2, MemoryAwareReadingService

    del __file__
    warnings.filterwarnings("ignore", ".*function is not supported")
    multiprocessing.set_forkserver_preload(["torchdata_ext"])
    Pair = collections.namedtuple("Pair", "number tensor")
    OFFSET = 100

    class Refusal(Exception):
        pass

    @dataclasses.dataclass
    class Record:
        number: int

    class Source(IterDataPipe):
        def __iter__(self):
            yield from map(Record, range(9))

    def pair(record):
        if record.number == 8:
            raise Refusal("not this one")
        return Pair(record.number + OFFSET, torch.ones(2))

    results = {}
    for method, mode in json.loads(sys.argv[1]):
        pipe = Source().sharding_filter().map(lambda record: pair(record)).batch(4).collate()
        batches = []
        with DataLoader2(pipe, reading_service=MemoryAwareReadingService(1, method, mode=mode)) as loader:
            try:
                batches.extend(loader)
            except Refusal:
                assert all(type(batch) is Pair for batch in batches)
                results[f"{method} {mode}"] = [batch.number.tolist() for batch in batches]
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        results["blocked"] = list(pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, [])))
    print(json.dumps(results))
"""
CELLS = [
    ("fork", "pooled"),
    ("fork", "replicas"),
    ("spawn", "pooled"),
    ("forkserver", "pooled"),
    ("forkserver", "replicas"),
]


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    return json.loads(run_script(tmp_path_factory.mktemp("notebook"), NOTEBOOK, json.dumps(CELLS)))


@pytest.mark.parametrize(("method", "mode"), CELLS)
@pytest.mark.always_spawned
def test_a_notebooks_lambdas_classes_and_exceptions_work(notebook, method, mode):
    assert notebook[f"{method} {mode}"] == [[100, 101, 102, 103], [104, 105, 106, 107]]


def test_the_users_own_processes_can_still_be_interrupted(notebook):
    assert notebook["blocked"] == []


class Counted:
    """A map function that logs when it is pickled, and that can be unpickled only by all workers at once."""

    def __init__(self, log, workers):
        self.log, self.workers = log, workers

    def __call__(self, item):
        return item

    def __getstate__(self):
        self.log("pickled")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.log("unpickled")
        wait_until(lambda: self.log.lines().count("unpickled") >= self.workers)


@pytest.mark.parametrize("plan", ["pooled", "replicas"])
def test_the_graph_is_pickled_once_and_workers_start_side_by_side(make_loader, tmp_path, plan):
    log = Log(tmp_path / "log")
    pipe = graph_for(plan, Counted(log, 3))
    loader = make_loader(pipe, num_workers=3, multiprocessing_context="forkserver", between_epochs="restart")
    for _ in range(2):
        assert_whole(list(loader))
    assert log.lines() == ["pickled"] + ["unpickled"] * 6


def test_forked_workers_need_no_pickling(make_loader):
    lock = threading.Lock()
    pipe = graph_for("pooled", functools.partial(lambda lock, item: item, lock))
    assert_whole(list(make_loader(pipe, multiprocessing_context="fork")))
    loader = make_loader(pipe, multiprocessing_context="forkserver")
    with pytest.raises(TypeError, match=r"cannot be pickled.*lock.*multiprocessing_context='fork'"):
        iter(loader)


def count_in(counter, item):
    with counter.get_lock():
        counter.value += 1
    return item


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_graph_may_hold_multiprocessings_shared_values(make_loader, method):
    context = multiprocessing.get_context(method)
    counter = context.Value("i", 0)
    pipe = graph_for("pooled", functools.partial(count_in, counter))
    assert_whole(list(make_loader(pipe, multiprocessing_context=context)))
    assert counter.value == COUNT


def test_the_start_method_changes_no_batch(make_loader):
    pipe = graph_for("pooled with a head", shuffle=True)
    forked, served = (list(make_loader(pipe, multiprocessing_context=m)) for m in ("fork", "forkserver"))
    assert_same(served, forked)


# ---- native thread pools


def pool_sizes(_):
    sizes = {"torch": torch.get_num_threads()}
    for pool in threadpoolctl.threadpool_info():
        sizes[pool["user_api"]] = max(sizes.get(pool["user_api"], 0), pool["num_threads"])
    return sizes


@pytest.fixture
def three_threads(monkeypatch):
    """The caller's pools have three threads, and no variable says how many a worker's should have."""
    for names in threads._VARIABLES.values():
        for name in names:
            monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    with threadpoolctl.threadpool_limits(3):
        yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("where", ["worker", "head"])
def test_native_pools_have_one_thread_in_a_worker(make_loader, three_threads, method, where):
    pipe = numbers(2).map(pool_sizes)
    loader = make_loader(pipe.sharding_filter() if where == "head" else pipe, multiprocessing_context=method)
    assert [set(sizes.values()) for sizes in loader] == [{1}, {1}]
    assert pool_sizes(None)["torch"] == 3


def multiply(index):
    return float((torch.ones(300, 300) @ torch.ones(300, 300)).exp2().clamp(max=1).sum()) + index


def test_a_forked_worker_can_compute_after_the_callers_pools_have_run(make_loader, three_threads):
    expected = [multiply(index) for index in range(4)]
    assert list(make_loader(numbers(4).map(multiply), multiprocessing_context="fork")) == expected


def test_a_blas_variable_that_the_user_has_set_is_respected(make_loader, three_threads, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "3")
    [sizes] = make_loader(numbers(1).map(pool_sizes), multiprocessing_context="fork")
    assert (sizes["torch"], sizes.get("blas", 3)) == (1, 3)


def two_threads(pipe, info):
    torch.set_num_threads(2)
    return pipe


def test_worker_init_fn_can_ask_for_more_threads(make_loader):
    pipe = numbers(2).sharding_filter().map(pool_sizes)
    loader = make_loader(pipe, multiprocessing_context="fork", worker_init_fn=two_threads)
    assert [sizes["torch"] for _ in range(2) for sizes in loader] == [2] * 4


def opencv_threads(_):
    return sys.modules["cv2"].calls, os.environ["OPENCV_FOR_THREADS_NUM"]


@pytest.mark.parametrize(("variable", "expected"), [(None, ([0], "1")), ("4", ([], "4"))])
def test_opencv_is_limited_unless_the_user_says_otherwise(
    make_loader, three_threads, monkeypatch, variable, expected
):
    calls = []
    monkeypatch.setitem(sys.modules, "cv2", types.SimpleNamespace(calls=calls, setNumThreads=calls.append))
    if variable:
        monkeypatch.setenv("OPENCV_FOR_THREADS_NUM", variable)
    assert list(make_loader(numbers(1).map(opencv_threads), multiprocessing_context="fork")) == [expected]
    assert not calls


# ---- what a worker sheds


def signal_state(_):
    handled = [number for number in signal.valid_signals() if callable(signal.getsignal(number))]
    return [number for number in handled if number != signal.SIGALRM], signal.pthread_sigmask(
        signal.SIG_BLOCK, []
    )


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_worker_runs_none_of_the_callers_handlers_and_ignores_ctrl_c(make_loader, method):
    before = signal.signal(signal.SIGTERM, print)
    try:
        loader = make_loader(numbers(1).map(signal_state), multiprocessing_context=method)
        assert list(loader) == [([], set())]
    finally:
        signal.signal(signal.SIGTERM, before)
    pids = worker_pids(loader)
    with notices() as said:
        for pid in pids:
            os.kill(pid, signal.SIGINT)
        list(loader)
    assert worker_pids(loader) == pids and not said


def test_a_signal_to_the_group_that_the_caller_handles_kills_no_worker(make_loader):
    before = signal.signal(signal.SIGUSR1, print)  # as a scheduler's warning is taken, to save a checkpoint
    try:
        loader = make_loader(graph_for("pooled"), num_workers=4, multiprocessing_context="fork")
        batches = iter(loader)
        first = next(batches)
    finally:
        signal.signal(signal.SIGUSR1, before)
    pids = worker_pids(loader)
    for pid in (fork_server_pid(loader), *pids):
        os.kill(pid, signal.SIGUSR1)
    assert_whole([first, *batches])
    assert worker_pids(loader) == pids


class Prints:
    def __call__(self, item):
        if not hasattr(self, "stream"):
            self.stream = sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115  (buffered, as in a pipe)
        print(f"loaded {item}")
        return np.zeros(1)


def test_what_workers_print_is_flushed_at_shutdown(make_loader, capfd):
    loader = make_loader(numbers(6).map(Prints()), multiprocessing_context="fork")
    list(loader)
    loader.shutdown()
    assert sorted(capfd.readouterr().out.splitlines()) == [f"loaded {item}" for item in range(6)]


def test_a_worker_that_is_slow_to_go_on_after_its_last_message_is_not_killed(make_loader, capfd, monkeypatch):
    send = WorkerConnection.send

    def send_and_lose_the_cpu(self, *message):
        send(self, *message)
        time.sleep(0.05)

    monkeypatch.setattr(WorkerConnection, "send", send_and_lose_the_cpu)
    loader = make_loader(numbers(2).map(Prints()), multiprocessing_context="fork")
    list(loader)
    loader.shutdown()
    assert sorted(capfd.readouterr().out.splitlines()) == ["loaded 0", "loaded 1"]


@pytest.mark.parametrize("context", [slow(None) if sys.version_info < (3, 14) else None, "forkserver"])
def test_workers_under_forkserver_inherit_torch_instead_of_importing_it(tmp_path, context):
    """With None this covers Python's default, which is fork before 3.14."""
    source = f"""
        import sys

        def probe(_):  # the addresses are random in each process that imports for itself
            import os, torchdata_ext._system.forks as module
            return os.getpid(), id(module), id(sys.modules["torch"])

        if __name__ == "__main__":
            from torchdata_ext import DataLoader

            arguments = dict(num_workers=2, mode="torch", multiprocessing_context={context!r})
            loader = DataLoader(range(2), collate_fn=probe, **arguments)
            pids, *addresses = zip(*loader, *loader)
            print(len(set(pids)), *(len(set(column)) for column in addresses))
    """
    assert run_script(tmp_path, source, forks=False) == "4 1 1\n"
