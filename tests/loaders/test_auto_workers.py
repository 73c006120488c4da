"""`num_workers="auto"` with real processes. A test waits for a count, and never for a time."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import time

import psutil
import pytest
import torch
from support import (
    MIB,
    DieOnce,
    Filled,
    Log,
    assert_same,
    draws,
    explained,
    indices,
    is_gone,
    keep_all,
    numbers,
    same,
    seeded,
    wait_until,
)
from torch.utils import data
from toys import Stream

from torchdata_ext import DataLoader, MemoryAwareReadingService, WorkerError, from_dataset
from torchdata_ext._engine.coordinator import resizer
from torchdata_ext._engine.processes import pool
from torchdata_ext._engine.scheduling import worker_count
from torchdata_ext._system import resources

ENDLESS = 20_000


class Remote(data.Dataset):
    """Its samples wait for as long as a file exists."""

    def __init__(self, folder, count=ENDLESS, then=same):
        self.switch, self.count, self.then, self.version = folder / "slow", count, then, 0
        self.switch.touch()

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.switch.exists():
            time.sleep(0.005)
        return {**draws(self.then(index)), "version": self.version}

    def becomes_free(self):
        self.switch.unlink()


@pytest.fixture(autouse=True)
def quick_decisions(monkeypatch):
    """Other programs may make a growth look useless, and a test must not sit out the hold that follows."""
    for name, value in {"_WINDOW_S": 0.03, "_CALM_S": 0.05, "_CALM_STARTS": 0, "_HOLD_S": 0.0}.items():
        monkeypatch.setattr(worker_count, name, value)
    monkeypatch.setattr(worker_count, "_BACK_OFF", 1)


def count(loader):
    return len(loader.stats().worker_pids)


def until(condition, batches, step_s=0.0):
    taken = []
    while not condition():
        taken.append(next(batches))
        time.sleep(step_s)
    return taken


def grow(loader, batches):
    return until(lambda: count(loader) >= 4, batches) + list(itertools.islice(batches, 8))


def shrink(loader, dataset, batches):
    dataset.becomes_free()
    return until(lambda: count(loader) <= 2, batches, 0.005)


def shuffled(dataset, workers, **arguments):
    return DataLoader(dataset, 4, True, num_workers=workers, generator=seeded(), mode="auto", **arguments)


def test_a_loader_grows_and_shrinks_and_gives_the_batches_of_a_fixed_count(tmp_path):
    loader = shuffled(dataset := Remote(tmp_path), "auto")
    assert "Workers: 2, of at most" in explained(loader) and "nothing has been measured" in explained(loader)
    taken = grow(loader, batches := iter(loader))
    pids = loader.stats().worker_pids
    assert "to load," in explained(loader) and "a step takes" in explained(loader)
    taken += shrink(loader, dataset, batches)
    left = set(pids) - set(loader.stats().worker_pids)
    wait_until(lambda: all(map(is_gone, left)))
    assert loader.stats().restarts == 0
    assert_same(taken, list(itertools.islice(shuffled(dataset, 1), len(taken))))


@pytest.mark.parametrize(
    "head", [lambda pipe: pipe, lambda pipe: pipe.filter(keep_all)], ids=["cheap", "process"]
)
def test_a_graph_grows_and_shrinks_and_gives_the_batches_of_a_fixed_count(head, make_loader, tmp_path):
    dataset = Remote(tmp_path)
    pipe = head(numbers(ENDLESS).shuffle()).sharding_filter().map(dataset.__getitem__).batch(4).collate()
    loader = make_loader(pipe, num_workers="auto")
    taken = grow(loader, batches := iter(loader))
    taken += shrink(loader, dataset, batches)
    assert "whichever worker is free" in explained(loader) and "Workers: " in explained(loader)
    assert_same(taken, list(itertools.islice(make_loader(pipe, num_workers=0, mode="auto"), len(taken))))


class Mixed(data.Dataset):
    def __init__(self, size, then, fails):
        self.fill, self.then, self.fails = Filled(size), then, fails

    def __len__(self):
        return 150

    def __getitem__(self, index):
        if self.fails and index % 13 == 0:
            raise OSError("unreadable")
        time.sleep(0.03 if index % 50 == 7 else 0.001)
        return {**self.fill(self.then(index)), **draws(index)}


@pytest.mark.filterwarnings("ignore:.*(It is replaced and|Loading goes on|more than the whole|is replaced.$)")
@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTO_SEEDS", 2))))
def test_no_batch_changes_when_the_count_jumps_about_under_any_other_arguments(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    shared = {
        "on_error": rng.choice(["raise", "skip", "replace"]),
        "collate_fn": rng.choice([None, same]),
        "persistent_workers": True,
    }
    arguments = {
        "between_epochs": rng.choice(["release", "restart", "keep", "prefetch"]),
        "memory_budget": rng.choice(["auto", MIB]),
        "timeout": rng.choice([0, 200]),
        **rng.choice([{}, {"prefetch_factor": 1}, {"prefetch_batches": 5}]),
    }
    size, fails, dies = rng.choice([16, 100_000]), shared["on_error"] != "raise", DieOnce(tmp_path, [41])
    lengths = [rng.choice([None, 2, 20]) for _ in range(3)]

    def jump(choice, *_):
        if rng.random() < 0.05:
            choice.count = rng.randint(1, 5)

    def epochs(loader):
        return [list(itertools.islice(loader, length)) for length in lengths]

    monkeypatch.setattr(worker_count.WorkerCount, "review", jump)
    loader = DataLoader(
        Mixed(size, dies, fails), 4, num_workers="auto", generator=seeded(), **shared, **arguments
    )
    fixed = DataLoader(Mixed(size, same, fails), 4, num_workers=1, mode="auto", generator=seeded(), **shared)
    assert_same(epochs(loader), epochs(fixed))
    assert loader.stats().restarts <= 1


@pytest.mark.filterwarnings("ignore:.*(It is replaced|No worker has moved)")
@pytest.mark.parametrize("seed", range(int(os.environ.get("AUTO_SEEDS", 2))))
def test_workers_that_are_killed_as_they_come_and_go_change_no_batch_and_no_checkpoint(
    seed, make_loader, monkeypatch
):
    rng, step, killed = random.Random(seed), resizer.Resizer.step, set()
    between, lengths = rng.choice(["release", "restart", "prefetch"]), [rng.choice([3, None]), 15]

    def make(workers, **arguments):
        dataset = Mixed(16, same, False)
        if seed % 2:
            pipe = from_dataset(dataset).shuffle().batch(4).collate()
            return make_loader(pipe, num_workers=workers, mode="auto", **arguments)
        return shuffled(dataset, workers, persistent_workers=True, **arguments)

    def jump_and_kill(self, now):
        if rng.random() < 0.05:
            self._choice.count = rng.randint(1, 4)
        is_growing = step(self, now)
        for worker in self._pool.living:
            if (worker.leaving or not worker.ready) and rng.random() < 0.1:
                worker.send_signal(signal.SIGKILL)
                killed.add(worker.pid)
        return is_growing

    monkeypatch.setattr(worker_count.WorkerCount, "review", lambda *_: None)
    monkeypatch.setattr(resizer.Resizer, "step", jump_and_kill)
    loader, fixed = make("auto", between_epochs=between, max_restarts=1000), make(1)
    while lengths or not killed:
        length = lengths.pop(0) if lengths else 15
        batches, expected = iter(loader), iter(fixed)
        assert_same(list(itertools.islice(batches, length)), list(itertools.islice(expected, length)))
    (resumed := make(1)).load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(expected))


class Releases(Remote):
    def release(self):
        self.log(os.getpid())


def test_a_worker_that_leaves_releases_and_reports_as_at_the_end_of_an_epoch(make_loader, tmp_path):
    dataset = Releases(tmp_path)
    dataset.log = Log(tmp_path / "log")
    pipe = from_dataset(dataset).sharding_filter().probe("loaded").batch(4).collate()
    loader = make_loader(pipe, num_workers="auto", hooks=True, prefetch_batches=8)
    taken, pids = grow(loader, batches := iter(loader)), loader.stats().worker_pids
    taken += shrink(loader, dataset, batches)
    assert set(pids) - set(loader.stats().worker_pids) <= set(map(int, dataset.log.lines()))
    loader.shutdown()
    assert loader.stats().epochs[0].probes["loaded"].items >= 4 * len(taken)


@pytest.mark.parametrize(
    ("method", "between"), [("fork", "restart"), ("fork", "keep"), ("fork", "prefetch"), ("spawn", "restart")]
)
def test_later_workers_see_the_dataset_of_the_first_and_the_next_epoch_starts_with_their_count(
    method, between, tmp_path
):
    arguments = {"multiprocessing_context": method, "between_epochs": between}
    loader = shuffled(dataset := Remote(tmp_path), "auto", **arguments)
    batches = iter(loader)
    dataset.version = 1
    assert not any(batch["version"].any() for batch in grow(loader, batches))
    del batches
    batches = iter(loader)
    assert count(loader) > 2
    assert next(batches)["version"].tolist() == [int(between == "restart")] * 4


def test_the_count_is_learned_over_epochs_that_are_each_too_short_to_judge(tmp_path, monkeypatch):
    monkeypatch.setattr(worker_count, "_WINDOW_TAKES", 12)
    loader = shuffled(Remote(tmp_path, 24), "auto")
    while "Workers: 2," in explained(loader):
        assert sorted(indices(loader)) == list(range(24))
    assert len(loader.stats().epochs) > 2


def test_a_break_leaves_the_samplers_generator_where_two_workers_leave_it():
    def epochs(workers):
        loader = shuffled(range(80), workers)
        return [list(itertools.islice(loader, length)) for length in (3, 16, 17, None)]

    assert_same(epochs("auto"), epochs(2))


class OnlyInherited:
    def __getstate__(self):
        multiprocessing.context.assert_spawning(self)
        return {}


@pytest.mark.slow
def test_a_dataset_that_is_pickled_for_each_worker_gets_a_count_that_is_chosen_once(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "cpu_share", lambda: 1)
    dataset = Remote(tmp_path, 32)
    dataset.handle = OnlyInherited()
    loader = shuffled(dataset, "auto", multiprocessing_context="forkserver")
    assert {count(loader) for _ in loader} == {1}
    assert "chosen once" in explained(loader)


class Computing(Remote):
    def __getitem__(self, index):
        done_at = time.thread_time() + 0.002
        while time.thread_time() < done_at:
            pass
        return index


def on_one_cpu(_):
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="it makes the workers share one CPU")
def test_workers_that_stand_in_line_for_a_cpu_do_not_count_as_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "cpu_share", lambda: 2)
    loader = shuffled(Computing(tmp_path), "auto", worker_init_fn=on_one_cpu)
    until(lambda: "the 2 CPUs" in explained(loader), batches := iter(loader))
    assert {count(loader) for _ in itertools.islice(batches, 40)} == {2}


def test_a_containers_memory_limit_caps_the_count_and_a_shortage_lowers_it(tmp_path, monkeypatch):
    (used := tmp_path / "used").write_text(str(900 * MIB))

    def use(mebibytes):
        (tmp_path / "new").write_text(str(mebibytes * MIB))
        (tmp_path / "new").replace(used)

    monkeypatch.setattr(resources, "_memory_limits", lambda _: [(int(used.read_text()), 1000 * MIB)])
    loader = shuffled(Remote(tmp_path), "auto")
    until(lambda: "only 100.0 MiB is free" in explained(loader), batches := iter(loader))
    assert count(loader) == 2
    use(100)
    grow(loader, batches)
    use(1000)
    until(lambda: count(loader) == 1, batches)
    assert "is free" in explained(loader)


def test_torchs_names_tell_of_the_most_workers_that_there_can_be(tmp_path):
    log = Log(tmp_path / "log")

    def init(number):
        log(f"{number} {data.get_worker_info().id} {data.get_worker_info().num_workers}")

    loader = shuffled(Remote(tmp_path), "auto", worker_init_fn=init, prefetch_factor=3)
    assert isinstance(loader.num_workers, int) and loader.num_workers >= 32
    assert "and 6 batches" in explained(loader)
    grow(loader, batches := iter(loader))
    wait_until(lambda: {f"{n} {n} {loader.num_workers}" for n in range(4)} <= set(log.lines()))
    until(lambda: (stats := loader.stats()).prefetch_batches == 3 * len(stats.worker_pids) > 6, batches)
    assert loader._our_epochs().history[0].workers < loader.num_workers  # ``worker_busy`` is a share of these


def test_the_services_prefetch_counts_follow_the_workers(make_loader):
    loader = make_loader(numbers(8).map(abs), num_workers="auto", worker_prefetch_cnt=3, main_prefetch_cnt=1)
    assert list(loader) == list(range(8)) and loader.stats().prefetch_batches == 3 * count(loader) + 1


def test_copies_and_rebuilt_loaders_are_automatic_too():
    loader, later = (
        DataLoader(range(8), 4, num_workers="auto", persistent_workers=True),
        DataLoader(range(8), 4),
    )
    later.num_workers = "auto"
    rebuilt = DataLoader(loader.dataset, 4, num_workers=loader.num_workers)
    for one in (pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), rebuilt, later):
        assert torch.cat(list(one)).tolist() == list(range(8)) and "Workers: 2, of" in one.explain()
    service = pickle.loads(pickle.dumps(MemoryAwareReadingService("auto")))
    service.initialize(numbers(8).map(abs))
    assert service.num_workers == "auto" and "Workers: 2, of" in service.explain()


def test_a_number_in_place_of_auto_starts_that_many_workers():
    loader = DataLoader(range(8), 4, num_workers="auto", persistent_workers=True)
    list(loader)
    loader.num_workers = 3
    assert len(list(loader)) == 2 and count(loader) == 3 and "Workers:" not in loader.explain()


def test_a_checkpoint_is_plain_data_and_resumes_with_any_count(tmp_path):
    loader = shuffled(dataset := Remote(tmp_path), "auto")
    torch.save(loader.state_dict(), tmp_path / "first")
    grow(loader, batches := iter(loader))
    torch.save(loader.state_dict(), tmp_path / "later")
    dataset.becomes_free()
    rest = list(itertools.islice(batches, 5))
    for workers in (0, "auto"):
        other = shuffled(dataset, workers)
        for name in ("first", "later"):
            other.load_state_dict(torch.load(tmp_path / name, weights_only=True))
        assert_same(list(itertools.islice(other, 5)), rest)


def test_an_added_worker_that_dies_is_replaced(tmp_path):
    loader = DataLoader(Remote(tmp_path), 4, num_workers="auto")
    taken = grow(loader, batches := iter(loader))
    os.kill(loader.stats().worker_pids[2], signal.SIGKILL)
    with pytest.warns(UserWarning, match="Worker 2 .* It is replaced"):
        taken += until(lambda: loader.stats().restarts, batches) + list(itertools.islice(batches, 40))
    assert indices(taken) == list(range(4 * len(taken)))


@pytest.mark.parametrize("refusal", ["fork server", "system"])
def test_the_epoch_goes_on_when_no_worker_can_be_added(refusal, tmp_path, monkeypatch):
    def refuse(*_):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    loader = DataLoader(Remote(tmp_path), 4, num_workers="auto")
    monkeypatch.setattr(worker_count, "_WINDOW_S", 1e9)
    batches = iter(loader)
    if refusal == "system":
        monkeypatch.setattr(pool, "WorkerHandle", refuse)
    else:
        others = [p for p in psutil.Process().children() if p.pid not in loader.stats().worker_pids]
        max(others, key=lambda process: (process.create_time(), process.pid)).kill()
    monkeypatch.setattr(worker_count, "_WINDOW_S", 0.03)
    reason = "refused to start another" if refusal == "system" else "forks them has died"
    taken = until(lambda: reason in explained(loader), batches) + list(itertools.islice(batches, 8))
    assert count(loader) == 2 and indices(taken) == list(range(4 * len(taken)))


class HangsOnDemand:
    def __init__(self, path):
        self.path = path

    def __call__(self, index):
        with contextlib.suppress(FileNotFoundError):
            self.path.unlink()
            signal.pause()
        return index


def test_a_timeout_ends_the_wait_for_a_sample_that_hangs(make_loader, tmp_path):
    pipe = from_dataset(Remote(tmp_path, then=HangsOnDemand(tmp_path / "hang"))).batch(4).collate()
    loader = make_loader(pipe, num_workers="auto", timeout=100)
    grow(loader, batches := iter(loader))
    loader.reading_service._epochs.engine.settings.timeout = 0.2  # only now, since the machine may be busy
    (tmp_path / "hang").touch()
    with pytest.raises(WorkerError, match="No batch came within"):
        list(batches)


class RemoteShards(data.IterableDataset):
    """Each pass gives other rows if its copy is kept."""

    def __init__(self, remote):
        self.remote, self.passes = remote, 0

    def __iter__(self):
        info, self.passes = data.get_worker_info(), self.passes + 1
        rows = range(info.id, self.remote.count, info.num_workers)
        return (self.remote[1000 * self.passes + row] for row in rows)


@pytest.fixture(params=["loader", "service"])
def sharded(request, make_loader, monkeypatch):
    monkeypatch.setattr(resources, "cpu_share", lambda: 2)

    def make(remote, workers, between):
        arguments = {"num_workers": workers, "num_shards": 5, "between_epochs": between}
        if request.param == "service":
            return make_loader(from_dataset(RemoteShards(remote)).batch(2).collate(), **arguments)
        return DataLoader(RemoteShards(remote), 2, generator=seeded(), **arguments)

    return make


@pytest.mark.filterwarnings("ignore:.*It is replaced")
def test_shards_move_to_more_and_to_fewer_workers_between_epochs_with_the_same_batches(
    sharded, tmp_path, monkeypatch
):
    remote = Remote(tmp_path, 60, DieOnce(tmp_path, [1047]))
    loader, epochs = sharded(remote, "auto", "restart"), []
    assert "Workers: 2, of at most 5" in explained(loader) and "only between epochs" in explained(loader)

    def count_of_an_epoch():
        first, workers = next(batches := iter(loader)), count(loader)
        epochs.append([first, *batches])
        return workers

    while count_of_an_epoch() == 2:
        pass
    remote.becomes_free()
    monkeypatch.setattr(worker_count.ShardWorkerCount, "_fewer", lambda _: 1)  # a busy machine has no calm
    assert count_of_an_epoch() == 1
    fixed = sharded(remote, 1, "restart")
    assert_same(epochs, [list(fixed) for _ in epochs])


def test_kept_workers_keep_their_shards_and_explain_says_what_would_be_better(sharded, tmp_path):
    loader, epochs = sharded(remote := Remote(tmp_path, 60), "auto", "release"), []
    while "could not keep up" not in explained(loader):
        epochs.append(list(loader))
    pids = loader.stats().worker_pids
    remote.becomes_free()
    epochs.append(list(loader))
    assert loader.stats().worker_pids == pids and "Workers: 2, of" in explained(loader)
    assert "between_epochs='restart' gives to each epoch. It will then be" in explained(loader)
    fixed = sharded(remote, 1, "release")
    assert_same(epochs, [list(fixed) for _ in epochs])


def test_a_checkpoint_of_shards_resumes_with_a_number_and_back(sharded, tmp_path):
    (remote := Remote(tmp_path, 40)).becomes_free()
    taken, state = [], None
    for workers in ("auto", 3, "auto"):
        loader = sharded(remote, workers, "restart")
        if state is not None:
            loader.load_state_dict(state)
        taken += itertools.islice(batches := iter(loader), 6)
        state = loader.state_dict()
    assert_same(taken + list(batches), list(sharded(remote, 1, "restart")))


def test_a_stream_that_cannot_be_copied_fails_at_once_and_not_when_the_count_falls():
    stream = Stream()
    stream.rows = (row for row in range(8))
    with pytest.raises(TypeError, match="num_shards needs a copy"):
        list(DataLoader(stream, num_workers="auto", num_shards=2))


class Stateful:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Stream(), num_workers="auto"),
        lambda: DataLoader(range(8), num_workers="auto", mode="replicas"),
        lambda: DataLoader(Stateful(), 2, num_workers="auto"),
    ],
    ids=["stream", "replicas", "state"],
)
def test_a_loader_whose_batches_depend_on_the_count_is_refused(make):
    with pytest.raises(ValueError, match=r"num_workers='auto'.*depend on the number of workers.*num_shards"):
        make()


def test_a_map_style_dataset_is_told_a_fix_that_it_can_use():
    with pytest.raises(ValueError, match=r"pass mode='pooled'.*Only a stream can use num_shards"):
        DataLoader(Stateful(), 2, num_workers="auto")
    assert len(list(DataLoader(Stateful(), 2, num_workers="auto", mode="pooled"))) == 4


def test_a_graph_whose_batches_depend_on_the_count_is_refused(make_loader):
    with pytest.raises(ValueError, match=r"num_workers='auto'.*filter.*num_shards"):
        make_loader(numbers(8).sharding_filter().filter(keep_all), num_workers="auto")
    with pytest.raises(ValueError, match=r"num_workers='auto'.*worker_init_fn.*num_shards"):
        make_loader(numbers(8).sharding_filter(), num_workers="auto", worker_init_fn=lambda pipe, _: pipe)


def test_a_graph_that_turns_out_to_need_replicas_is_refused_in_every_epoch(make_loader):
    pipe = numbers(8).map(lambda n: (n for _ in "a")).filter(keep_all).sharding_filter().map(next)
    loader = make_loader(pipe, num_workers="auto")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"cannot be pickled.*num_shards"):
            list(loader)


@pytest.mark.parametrize("make", [lambda n: DataLoader([], num_workers=n), MemoryAwareReadingService])
def test_another_text_is_refused_with_the_one_that_is_allowed(make):
    with pytest.raises(ValueError, match=r"num_workers='many' is not valid.*'auto'"):
        make("many")
