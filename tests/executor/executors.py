"""Executors that watch or spoil the calls on their way to real processes, and loaders to run on them."""

import threading
from concurrent.futures import Executor, Future

import pytest
from setups import make
from support import numbers, same, slow

from torchdata_ext import DataLoader2, MemoryAwareReadingService

FRONTS = ["new workers", slow("persistent"), slow("service"), "service, head"]
EACH_FRONT = pytest.mark.parametrize("front", FRONTS)
BOTH_FRONTS = pytest.mark.parametrize("front", ["new workers", "service"])


class Watched(Executor):
    """Deals the calls to its executors in turn, and notes their arguments."""

    def __init__(self, *executors):
        self.executors, self.arguments, self.futures = executors, [], []
        self.most_at_once = 0

    def submit(self, fn, /, *args):
        executor = self.executors[len(self.arguments) % len(self.executors)]
        self.arguments.append(args)
        self.futures.append(future := self.pass_on(executor, fn, args))
        self.most_at_once = max(self.most_at_once, sum(not one.done() for one in self.futures))
        return future

    def pass_on(self, executor, fn, args):
        return executor.submit(fn, *args)

    def shutdown(self, wait=True, *, cancel_futures=False):
        raise AssertionError("The executor is the user's to shut down.")

    def larger_than(self, size):
        return sum(sum(len(one or b"") for one in args) > size for args in self.arguments)


class Losing(Watched):
    """The calls of these numbers fail, or are cancelled."""

    def __init__(self, executor, failing=(), cancelled=()):
        super().__init__(executor)
        self.failing, self.cancelled = failing, cancelled

    def pass_on(self, executor, fn, args):
        future, number = Future(), len(self.futures)
        if number in self.failing:
            future.set_exception(ConnectionError("the machine is gone"))
        elif number in self.cancelled:
            future.cancel()
        else:
            return super().pass_on(executor, fn, args)
        return future


class Silent(Watched):
    def __init__(self):
        super().__init__(None)

    def pass_on(self, executor, fn, args):
        return Future()


class AtOnce(Executor):
    def submit(self, fn, /, *args):
        (future := Future()).set_result(fn(*args))
        return future


class TwoThreads(Executor):
    """Runs each call twice at the same time, as a process with several threads may run two."""

    def __init__(self, executor):
        self.executor = executor

    def submit(self, fn, /, *args):
        return self.executor.submit(_on_two_threads, fn, args)


class SendsLate(TwoThreads):
    """Sends a result only after its process has run the call once more, as Dask may."""

    def submit(self, fn, /, *args):
        return self.executor.submit(_twice, fn, args)


def _twice(fn, args):
    return [fn(*args), fn(*args)][0]


def _on_two_threads(fn, args):
    results = []
    threads = [threading.Thread(target=lambda: results.append(fn(*args))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results[-1]


def loader_of(front, dataset, executor, size=4, workers=2, **options):
    """Without an executor, it is the local pool whose batches those on one must equal."""
    options = {**({"executor": executor} if executor else {"mode": "pooled"}), **options}
    if front == "service, head":
        pipe = numbers(len(dataset)).map(same).shuffle().sharding_filter().map(dataset.__getitem__)
        loader = DataLoader2(pipe.batch(size).collate(), None, MemoryAwareReadingService(workers, **options))
        loader.seed(0)
        return loader
    return make(front, dataset, size, workers, **options)
