"""How `num_workers="auto"` chooses its count, in a seeded simulation. No process starts and no clock runs."""

import dataclasses
import heapq
import itertools
import math
import os
import random
import statistics

import pytest

from torchdata_ext._engine.scheduling.worker_count import MemoryRoom, ShardWorkerCount, WorkerCount

GIB = 1 << 30
SEEDS = pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULER_SEEDS", 2))))


@dataclasses.dataclass
class World:
    """Times are for one batch. A test may change any of this between two runs."""

    wait_s: float = 0.0
    cpu_s: float = 0.001
    step_s: float = 0.04
    tasks: int = 8
    noise: float = 0.2
    cpus: int = 2
    crowding: float = 1.0  # other programs make computing take this many times as long
    requests: float = float("inf")  # that the storage serves at once
    depth: int | None = None
    start_s: float = 0.02
    free: float = 64 * GIB  # with no worker
    each: float = GIB / 64


class Simulation:
    def __init__(self, seed, **world):
        self.world, self.rng = World(**world), random.Random(seed)
        self.choice = WorkerCount(32, self.world.cpus)
        self.now = self.ready_at = self.asks_at = 0.0
        self.running, self.sent, self.done, self.taken = [], 0, 0, 0
        self.counts, self.waits = [], []  # at each batch

    def _start_tasks(self):
        world, count = self.world, self.choice.count
        while (
            len(self.running) < count and self.sent < (self.taken + (world.depth or count + 2)) * world.tasks
        ):
            size = self.rng.lognormvariate(-(world.noise**2) / 2, world.noise) / world.tasks
            busy = min(count, (world.depth or count) * world.tasks)
            computing = busy * world.cpu_s / (world.cpu_s + world.wait_s)
            cpu_s, blocked_s = world.cpu_s * size, world.wait_s * size * max(1, busy / world.requests)
            busy_s = blocked_s + cpu_s * world.crowding * max(1, computing / world.cpus)
            heapq.heappush(self.running, (max(self.now, self.ready_at) + busy_s, busy_s, cpu_s, blocked_s))
            self.sent += 1

    def run(self, batches):
        """Return the count at each of these batches."""
        world, choice, first = self.world, self.choice, self.taken
        while self.taken < first + batches:
            self._start_tasks()
            is_ready = self.done >= (self.taken + 1) * world.tasks
            take_at = max(self.now, self.asks_at) if is_ready else float("inf")
            self.now, count = min(take_at, self.running[0][0] if self.running else take_at), choice.count
            choice.tick(self.now, self.now >= self.ready_at)
            if self.now == take_at:
                self.waits.append(self.now - self.asks_at)
                self.counts.append(count)
                choice.note_taken(self.now, self.waits[-1])
                self.taken += 1
                self.asks_at = self.now + world.step_s * self.rng.uniform(1 - world.noise, 1 + world.noise)
            else:
                choice.note_task(1 / world.tasks, *heapq.heappop(self.running)[1:])
                choice.note_memory(MemoryRoom(world.free - count * world.each, GIB, world.each))
                self.done += 1
            choice.review(self.now, 0.0 if is_ready else max(0.0, self.now - self.asks_at))
            if choice.count > count:
                self.ready_at = self.now + world.start_s
                choice.note_start(world.start_s)
        return self.counts[first:]


def changes(counts):
    return len(list(itertools.groupby(counts))) - 1


@SEEDS
@pytest.mark.parametrize("tasks", [1, 8])
@pytest.mark.parametrize("crowding", [1, 5])
def test_loading_that_waits_settles_at_its_load_time_over_the_step_time(seed, tasks, crowding):
    simulation = Simulation(seed, wait_s=0.32, tasks=tasks, crowding=crowding)
    simulation.run(150)
    counts = simulation.run(1000)
    assert changes(counts) <= 1 and 9 <= counts[0] <= counts[-1] <= 12
    assert statistics.mean(simulation.waits[150:]) < 0.001
    assert "keep the consumer fed" in simulation.choice.describe()


@SEEDS
def test_any_steady_workload_comes_to_rest_at_few_workers_that_feed_it(seed):
    rng = random.Random(seed)
    for _ in range(8):
        step_s, demand = 10 ** rng.uniform(-1.7, 0.5), rng.uniform(0.1, 20)
        world = {"step_s": step_s, "wait_s": demand * step_s, "cpu_s": 1e-5, "noise": rng.uniform(0, 0.5)}
        simulation = Simulation(seed, tasks=rng.choice([1, 4]), start_s=rng.choice([0.02, 0.5]), **world)
        simulation.run(800)
        counts = simulation.run(1000)
        assert changes(counts) <= 1, world
        assert demand <= counts[-1] <= 1.7 * demand + 2, world


@SEEDS
@pytest.mark.parametrize("step_s", [0.0, 0.04])
def test_free_samples_get_at_most_two_workers_however_many_cpus_there_are(seed, step_s):
    assert max(Simulation(seed, cpu_s=0.0002, step_s=step_s, tasks=1, cpus=32).run(8000)) == 2


@SEEDS
@pytest.mark.parametrize(("cpus", "crowding"), [(1, 1), (2, 8), (12, 1), (12, 3)])
def test_loading_that_computes_keeps_to_the_cpus_also_on_a_busy_machine(seed, cpus, crowding):
    simulation = Simulation(seed, cpu_s=2.0, wait_s=0.1, cpus=cpus, crowding=crowding)
    counts = simulation.run(500)
    assert max(counts) <= max(2, cpus) and set(counts[100:]) == {cpus}
    assert f"the {cpus} CPU" in simulation.choice.describe()


@SEEDS
def test_loading_that_computes_for_a_quarter_of_its_time_gets_four_workers_for_each_cpu(seed):
    assert set(Simulation(seed, cpu_s=0.5, wait_s=1.5).run(500)[100:]) == {8}


@SEEDS
def test_the_count_follows_the_work_down_and_up(seed):
    simulation = Simulation(seed, wait_s=0.32)
    assert simulation.run(150)[-1] >= 9
    simulation.world.wait_s = 0.0  # the files are in the page cache now
    assert simulation.run(150)[-1] == 1
    simulation.world.wait_s = 0.2
    assert 6 <= simulation.run(150)[-1] <= 8
    simulation.world.wait_s, simulation.world.cpu_s = 0.0, 0.5
    assert simulation.run(150)[-1] == 2


@SEEDS
def test_a_workload_that_keeps_alternating_is_followed_only_a_few_times(seed):
    simulation = Simulation(seed, tasks=4)
    for wait_s in [0.32, 0.03] * 15:
        simulation.world.wait_s = wait_s
        simulation.run(150)
    assert changes(simulation.counts[1200:]) == 0 and simulation.counts[-1] >= 9


@SEEDS
def test_a_pause_for_validation_changes_nothing(seed):
    simulation = Simulation(seed, wait_s=0.32)
    simulation.run(150)
    for _ in range(10):
        simulation.asks_at += 60
        simulation.run(40)
    assert changes(simulation.counts[150:]) == 0


@SEEDS
def test_workers_that_the_storage_cannot_serve_are_given_back_and_rarely_tried_again(seed):
    simulation = Simulation(seed, wait_s=0.8, requests=4, tasks=4)
    counts = simulation.run(5000)  # 1,000 s
    assert statistics.mean(counts) < 6 and counts[-1] in (4, 5) and changes(counts) <= 10
    assert "little or no faster" in simulation.choice.describe()


@SEEDS
def test_workers_that_the_prefetch_depth_would_leave_idle_are_not_kept(seed):
    simulation = Simulation(seed, wait_s=0.8, tasks=1, depth=2)
    counts = simulation.run(1000)  # 400 s
    assert max(counts) <= 6 and statistics.mean(counts) <= 4 and changes(counts[100:]) <= 4


@SEEDS
def test_workers_that_something_else_keeps_idle_leave_although_the_consumer_waits(seed):
    simulation = Simulation(seed, wait_s=0.8, tasks=1)
    assert simulation.run(500)[-1] > 20
    simulation.world.depth = 2  # as when the batches outgrow the memory budget
    assert set(simulation.run(1000)[500:]) <= {4, 5}
    assert "more would not help" in simulation.choice.describe()


def test_workers_are_added_while_the_first_batch_is_still_awaited():
    assert Simulation(0, wait_s=60.0, tasks=256).run(1)[0] >= 16


@SEEDS
def test_the_workers_stay_within_free_memory_and_leave_when_it_runs_short(seed):
    simulation = Simulation(seed, wait_s=0.8, free=8.2 * GIB, each=GIB)
    counts = simulation.run(500)
    assert max(counts) == counts[100] == counts[-1] == 6
    assert "each takes 1.0 GiB and only 2.2 GiB is free" in simulation.choice.describe()
    simulation.world.free = 4.2 * GIB
    assert set(simulation.run(500)[1:]) == {3}
    simulation.world.free = 0
    assert simulation.run(5)[-1] == 1


def test_new_workers_start_from_the_last_count_as_far_as_memory_allows():
    simulation = Simulation(0, wait_s=0.32)
    count = simulation.run(150)[-1]
    choice = simulation.choice.copy()
    choice.fit(MemoryRoom(64 * GIB, GIB, GIB))
    assert choice.count == count
    choice.fit(MemoryRoom(5 * GIB, GIB, GIB))
    assert (choice.count, simulation.choice.count) == (4, count)


def stream_epoch(choice, phases, computing=0.0, requests=math.inf):
    """Each phase has its batches, a batch's load time and the step. Return the epoch's count."""
    choice.note_new_workers()
    choice.begin_epoch()
    count, now = choice.count, 0.0
    side_by_side = choice.shards / math.ceil(choice.shards / count)
    for batches, load_s, step_s in phases:
        busy_s = load_s * max(1, side_by_side / requests)
        for _ in range(batches):
            now += (period_s := max(step_s, busy_s / side_by_side))
            choice.tick(now, choice.count == count)
            choice.note_task(1, busy_s, busy_s * computing, busy_s * (1 - computing))
            choice.note_taken(now, period_s - step_s)
            choice.review(now)
    return count


@pytest.mark.parametrize(
    ("shards", "cpus", "load_s", "computing", "expected"),
    [
        (24, 2, 0.26, 0.0, [2, 8, 8, 8]),
        (24, 16, 0.001, 1.0, [12, 1, 1, 1]),
        (24, 4, 0.8, 1.0, [4, 4, 4, 4]),
        (5, 4, 0.1, 0.0, [3, 5, 5, 5]),  # on 3 or 4 workers, one has two of the five shards
        (4, 2, 0.8, 0.0, [2, 4, 4, 4]),
        (1, 8, 0.8, 0.0, [1, 1, 1, 1]),
    ],
)
def test_a_stream_gets_its_count_in_the_second_epoch(shards, cpus, load_s, computing, expected):
    choice = ShardWorkerCount(shards, cpus, shards)
    assert [stream_epoch(choice, [(300, load_s, 0.04)], computing) for _ in expected] == expected


@pytest.mark.parametrize("order", [1, -1], ids=["at the start", "at the end"])
def test_some_slow_steps_do_not_take_a_streams_workers_for_a_whole_epoch(order):
    choice, phases = ShardWorkerCount(8, 8, 8), [(40, 0.26, 0.5), (2000, 0.26, 0.04)][::order]
    assert [stream_epoch(choice, phases) for _ in range(3)] == [8, 8, 8]


def test_a_stream_rarely_tries_more_workers_than_its_storage_serves_however_long_an_epoch_is():
    choice = ShardWorkerCount(16, 2, 16)
    counts = [stream_epoch(choice, [(100, 80.0, 4.0)], requests=2) for _ in range(40)]
    assert set(counts) == {2, 16} and changes(counts) <= 6 and counts.count(2) >= 32
