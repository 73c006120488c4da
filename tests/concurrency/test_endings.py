"""Leaving an epoch early, and what is left afterwards."""

import asyncio
import signal
import sys
import threading
import time

import pytest
from support import Log, indices, start_script, wait_until

from torchdata_ext import DataLoader, from_dataset

from .stores import AsyncStore, Store, either_store, here_or_in_a_worker, loader_of, our_threads

as_dataset_or_stream = pytest.mark.parametrize(
    "wrap", [lambda same: same, from_dataset], ids=["dataset", "stream"]
)


def test_a_break_does_not_wait_for_threads_which_end_with_their_calls():
    over = threading.Event()
    dataset = Store(400, holds=lambda _, index: index >= 4 and not over.is_set())
    for _ in loader_of(dataset, concurrency=6):
        wait_until(lambda: len(dataset.running) == 6)
        break
    assert len(dataset.running) == 6
    over.set()
    wait_until(lambda: not our_threads())
    assert len(dataset.begun) == 4 + 6  # those that were queued never began


@here_or_in_a_worker
def test_a_break_cancels_coroutines_and_the_next_epoch_is_whole(workers, tmp_path):
    marker = tmp_path / "free"
    dataset = AsyncStore(holds=lambda _, index: index >= 4 and not marker.exists())
    loader = loader_of(dataset, workers, concurrency=6, persistent_workers=bool(workers))
    for _ in loader:
        pids = loader.stats().worker_pids
        break
    wait_until(lambda: not (our_threads() or dataset.running))
    marker.touch()
    assert indices(loader) == list(range(40)) and loader.stats().worker_pids == pids


@either_store
@as_dataset_or_stream
def test_an_interrupt_stops_loading_although_the_iterator_lives_on(store, wrap):
    over = threading.Event()
    dataset = store(400, holds=lambda _, index: index >= 4 and not over.is_set())
    batches = iter(loader_of(wrap(dataset), concurrency=6))
    next(batches)
    threading.Thread(target=_interrupt_the_wait).start()
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    over.set()
    wait_until(lambda: not our_threads())
    assert len(dataset.begun) <= 4 + 6


def _interrupt_the_wait():
    main = threading.main_thread().ident
    wait_until(lambda: sys._current_frames()[main].f_code.co_name == "nap")
    signal.pthread_kill(main, signal.SIGINT)


class Releasing(Store):
    def release(self):
        self.log(f"{len(self.running)} running")


@here_or_in_a_worker
@as_dataset_or_stream
def test_release_comes_after_the_running_calls(workers, wrap, tmp_path):
    dataset = Releasing(400, before=lambda index: time.sleep(0.02 * (index >= 4)))
    dataset.log = log = Log(tmp_path / "log")
    next(iter(loader_of(wrap(dataset), workers, concurrency=6, hooks=True)))
    assert log.lines() == ["0 running"]


@either_store
@here_or_in_a_worker
@as_dataset_or_stream
def test_it_works_inside_a_running_event_loop(store, workers, wrap):
    async def cell():
        return indices(loader_of(wrap(store()), workers, concurrency=4))

    assert asyncio.run(cell()) == list(range(40))


class Client:
    """As aiohttp's session, it belongs to the loop on which it was first used."""

    loop = None

    def __len__(self):
        return 8

    async def __getitem__(self, index):
        if self.loop is None:
            self.loop = asyncio.get_running_loop()
            self.background = asyncio.create_task(asyncio.Event().wait())
        return self.loop is asyncio.get_running_loop()


def test_all_epochs_and_loaders_share_one_loop_which_the_last_of_them_closes():
    dataset = Client()
    one, other = DataLoader(dataset, 4), DataLoader(dataset, 2)
    assert all(batch.all() for batch in [*one, *other, *one])
    assert all(a.all() and b.all() for a, b in zip(one, other, strict=False))
    wait_until(lambda: not our_threads())
    one.shutdown()
    assert not dataset.loop.is_closed()
    del other
    wait_until(lambda: not our_threads())
    assert dataset.loop.is_closed() and dataset.background.cancelled()


def test_a_worker_keeps_its_loop_from_epoch_to_epoch():
    loader = DataLoader(Client(), 4, num_workers=1, persistent_workers=True)
    assert all(batch.all() for batch in [*loader, *loader])


def test_ctrl_c_ends_a_program_whose_calls_never_return(tmp_path):
    source = """
        import threading
        from torchdata_ext import DataLoader

        class Stuck:
            def __len__(self):
                return 64

            def __getitem__(self, index):
                if index == 0:
                    print("waiting", flush=True)
                threading.Event().wait()

        list(DataLoader(Stuck(), 4, concurrency=8))
    """
    with start_script(tmp_path, source) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        errors = process.communicate()[1]
    assert errors.rstrip().endswith("KeyboardInterrupt") and errors.count("Traceback") == 1
