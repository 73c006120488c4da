"""Wrong arguments fail at once and name the fix; limits are read from the system; reports are true."""

import dataclasses
import multiprocessing
import os
import re
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from support import MIB, Filled, StockLoader, keep_all, numbers, same, twice, wait_until
from torch.utils.data import IterDataPipe, TensorDataset
from torchdata.dataloader2 import MultiProcessingReadingService

from torchdata_ext import DataLoader2, MemoryAwareReadingService
from torchdata_ext._system import resources
from torchdata_ext._system.sizes import format_size, parse_size

GIB = 1 << 30
NO_LIMIT_V1 = 9223372036854771712


def as_it_is(pipe, *_):
    return pipe


class ShardsItself(IterDataPipe):
    def apply_sharding(self, count, index):
        pass

    def __iter__(self):
        yield from ()


# ---- arguments

WRONG = {  # argument: (a word of the fix, values)
    "num_workers": ("whole number", [-1, 1.5, "2", True]),
    "multiprocessing_context": ("'spawn'", ["thread", 1]),
    "worker_prefetch_cnt": ("whole number", [-1, 2.5]),
    "main_prefetch_cnt": ("whole number", [-1, "many"]),
    "worker_init_fn": ("function", ["seed"]),
    "worker_reset_fn": ("function", [3]),
    "memory_budget": ("512MiB", ["lots", 0, -5, 0.5, None, True, float("nan"), float("inf"), "150%", [1]]),
    "prefetch_batches": ("'auto'", [0, -1, 2.0, "2", None, True]),
    "between_epochs": ("'release'", ["free", None, True]),
    "worker_memory_limit": ("512MiB", ["big", 0]),
    "mode": ("'replicas'", ["replica", 0]),
    "pin_memory": ("True", ["cuda", None]),
    "timeout": ("None", [0, -1, "5", True, float("nan")]),
    "max_restarts": ("whole number", [-1, None, 1.5]),
    "executor": ("get_executor", ["dask", 4, True]),
    "device": ("'cuda:0'", ["gpu", "cuda:x", 1.5, ["cpu"]]),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_argument_is_named_with_its_value_and_the_fix(name):
    fix, values = WRONG[name]
    for value in values:
        with pytest.raises((TypeError, ValueError), match=re.escape(f"{name}={value!r}") + f".*{fix}"):
            MemoryAwareReadingService(**{name: value})


def test_numpy_numbers_and_a_context_object_are_taken(make_loader):
    loader = make_loader(
        numbers(4).map(same),
        num_workers=np.int64(1),
        prefetch_batches=np.int32(2),
        memory_budget=np.float64(2e6),
        timeout=np.float32(100),
        multiprocessing_context=multiprocessing.get_context("fork"),
    )
    assert list(loader) == [0, 1, 2, 3]
    stats = loader.reading_service.stats()
    assert (len(stats.worker_pids), stats.prefetch_batches, stats.memory_budget) == (1, 2, 2_000_000)


def test_the_stock_arguments_come_in_the_stock_order():
    arguments = (3, "spawn", 4, 5, as_it_is, same)
    ours, stock = MemoryAwareReadingService(*arguments), MultiProcessingReadingService(*arguments)
    for name in list(WRONG)[: len(arguments)]:
        assert getattr(ours, name) == getattr(stock, name)
    with pytest.raises(TypeError, match="positional"):
        MemoryAwareReadingService(*arguments, "1GiB")


@pytest.mark.parametrize(
    ("each", "main", "total"), [(3, 1, 7), (3, None, 16), (None, 0, 20), (0, 0, 2)], ids=str
)
def test_the_stock_prefetch_counts_set_one_limit(make_loader, each, main, total):
    loader = make_loader(numbers(4).map(same), worker_prefetch_cnt=each, main_prefetch_cnt=main)
    assert f"and {total} batches" in loader.reading_service.explain()


def test_two_ways_to_limit_batches_conflict():
    with pytest.raises(ValueError, match=r"prefetch_batches=2 conflicts.*alone"):
        MemoryAwareReadingService(worker_prefetch_cnt=3, prefetch_batches=2)


@pytest.mark.parametrize("thing", [[1, 2], TensorDataset()], ids=["list", "dataset"])
def test_what_is_not_a_pipe_is_pointed_to_a_wrapper(make_loader, thing):
    with pytest.raises(TypeError, match=rf"{type(thing).__name__}.*from_dataset.*IterableWrapper"):
        make_loader(thing)


@pytest.mark.parametrize("service", [MemoryAwareReadingService, 4], ids=["class", "number"])
def test_what_is_not_a_service_is_refused(service):
    with pytest.raises(TypeError, match=r"reading_service=.*Pass an instance"):
        DataLoader2(numbers(3), reading_service=service)


@pytest.mark.parametrize("name", ["worker_init_fn", "worker_reset_fn"])
def test_a_worker_function_that_returns_no_pipe_is_named(make_loader, name):
    loader = make_loader(numbers(3).sharding_filter(), **{name: lambda *_: None})
    with pytest.raises(TypeError, match=f"{name} returned NoneType. It must return the DataPipe"):
        list(loader)


# ---- sizes


@pytest.mark.parametrize(
    ("size", "spellings"),
    [
        (512 * MIB, ["512MiB", "512 mib", " 512M ", "512Mi", "0.5GiB", ".5g", "536870912", 536870912]),
        (512_000_000, ["512MB", "512 mb", "512 MBytes", "512_000_000", "512000kB"]),
        (3 * GIB // 2, ["1.5G", "1.5 GiB"]),
        (2_000_000_000, ["2e9", "2E+9", "2 GB", "2.GB", "0.002TB", 2e9]),
        (100, ["100B", "100 bytes", "1e2 b"]),
    ],
    ids=str,
)
def test_sizes_are_read_as_people_type_them(size, spellings):
    assert {text: parse_size(text, "size") for text in spellings} == dict.fromkeys(spellings, size)


def test_a_text_that_only_resembles_a_size_is_refused():
    for text in [
        "",
        "MiB",
        "%",
        "0%",
        "0MB",
        "-1G",
        "1,5G",
        "1.2.3",
        "5 iB",
        "5 GG",
        "1G 2M",
        "1e999",
        "nan",
    ]:
        with pytest.raises(ValueError, match=re.escape(f"size={text!r} is not a size")):
            parse_size(text, "size")


def test_a_size_that_was_printed_can_be_typed_back():
    sizes = [1, 1023, 1536, 5 * MIB, 3 * GIB // 2, 2048 * GIB]
    assert [parse_size(format_size(size), "size") for size in sizes] == sizes


# ---- modes

NOT_POOLED = {  # the reason: the graph
    "filter(keep_all) comes after the sharding point": lambda: (
        numbers(9).sharding_filter().filter(keep_all).batch(2)
    ),
    "flatmap(twice) comes after the sharding point": lambda: numbers(9).sharding_filter().flatmap(twice),
    "shuffle comes after the sharding point": lambda: numbers(9).sharding_filter().shuffle().map(same),
    "zip comes after the sharding point": lambda: (
        numbers(9).sharding_filter().zip(numbers(9).sharding_filter())
    ),
    "the graph ends in filter(keep_all)": lambda: numbers(9).filter(keep_all),
    "ShardsItself does its own sharding": lambda: ShardsItself().map(same),
}


@pytest.mark.parametrize("reason", NOT_POOLED)
def test_a_graph_that_cannot_be_pooled_says_why(make_loader, reason):
    pipe = NOT_POOLED[reason]()
    with pytest.raises(ValueError, match=rf"mode='pooled' .* because {re.escape(reason)}.*mode='auto'"):
        make_loader(pipe, mode="pooled")
    loader = make_loader(pipe, cls=StockLoader, mode="pooled")
    with pytest.raises(ValueError, match=re.escape(reason)):
        iter(loader)
    assert make_loader(pipe).reading_service.explain().startswith(f"Plan: replicas, because {reason}")


@pytest.mark.parametrize("name", ["worker_init_fn", "worker_reset_fn"])
def test_a_worker_function_cannot_be_pooled(make_loader, name):
    with pytest.raises(ValueError, match=f"mode='pooled' .* because {name}"):
        make_loader(numbers(9).sharding_filter().map(same), mode="pooled", **{name: as_it_is})


def test_sharding_twice_is_refused(make_loader):
    with pytest.raises(ValueError, match=r"shards twice.*Remove one"):
        make_loader(numbers(9).sharding_filter().map(same).sharding_filter())


# ---- the system's limits


class System:
    """The files of a machine with 64 GiB, 48 of them free, and 32 CPUs, in the kernel's formats."""

    def __init__(self, root):
        self.root = root

    def write(self, folder, **files):
        (self.root / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (self.root / folder / name.replace("_", ".", 1)).write_text(f"{text}\n")

    def version_2(self, path):
        self.write(
            "proc/self",
            cgroup=f"0::{path}",
            mountinfo="22 28 0:21 / /proc rw,nosuid,nodev,noexec,relatime shared:12 - proc proc rw\n"
            f"35 24 0:30 / {self.root}/cg rw,nosuid,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate",
        )

    def version_1(self, path, mounted="/"):
        self.write(
            "proc/self",
            cgroup=f"11:cpu,cpuacct:{path}\n7:memory:{path}\n3:cpuset:/\n1:name=systemd:{path}\n0::{path}",
            mountinfo=f"31 30 0:27 / {self.root}/unified rw,relatime shared:10 - cgroup2 cgroup2 rw\n"
            f"36 30 0:32 {mounted} {self.root}/cpu rw,relatime master:15 - cgroup cgroup rw,cpu,cpuacct\n"
            f"40 30 0:36 {mounted} {self.root}/memory rw,relatime master:19 - cgroup cgroup rw,memory",
        )


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROC", tmp_path / "proc")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=48 * GIB))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    for name in list(os.environ):
        if name.startswith(("LOCAL_WORLD_SIZE", "OMPI_", "SLURM_")):
            monkeypatch.delenv(name)
    return System(tmp_path)


def test_without_cgroup_limits_the_machine_decides(system):
    found = [(resources.memory(), resources.cpus())]
    system.version_2("/user")
    system.write("cg/user", memory_max="max", memory_high="max", memory_current=GIB, cpu_max="max 100000")
    found.append((resources.memory(), resources.cpus()))
    system.version_1("/user")
    system.write("memory/user", memory_limit_in_bytes=NO_LIMIT_V1, memory_usage_in_bytes=GIB)
    system.write("cpu/user", cpu_cfs_quota_us=-1, cpu_cfs_period_us=100000)
    found.append((resources.memory(), resources.cpus()))
    assert found == [((64 * GIB, 48 * GIB), 32)] * 3


@pytest.mark.parametrize("limit", ["memory_max", "memory_high"])
def test_cgroup_2_counts_page_cache_as_free_but_not_shared_memory(system, limit):
    system.version_2("/")  # a container with a namespace of its own
    stat = f"anon {GIB}\nfile {5 * GIB}\nshmem {2 * GIB}\ninactive_file {2 * GIB}\nactive_file {GIB}"
    limits = {"memory_max": "max", "memory_high": "max", limit: 8 * GIB}
    system.write("cg", memory_current=6 * GIB, memory_stat=stat, cpu_max="250000 100000", **limits)
    assert (resources.memory(), resources.cpus()) == ((8 * GIB, 5 * GIB), 3)


def test_the_tightest_enclosing_cgroup_decides(system):
    system.version_2("/job/step/task")
    system.write("cg/job", memory_max=16 * GIB, memory_current=15 * GIB, cpu_max="400000 100000")
    system.write("cg/job/step", memory_max=8 * GIB, memory_current=2 * GIB, cpu_max="800000 100000")
    system.write("cg/job/step/task", memory_max="max", memory_current=2 * GIB)
    system.write("cg/job/other", memory_max=MIB, memory_current=0, cpu_max="1000 100000")
    assert (resources.memory(), resources.cpus()) == ((8 * GIB, GIB), 4)


@pytest.mark.parametrize(
    ("mounted", "folder"), [("/", "docker/abc"), ("/docker/abc", "")], ids=["host", "in"]
)
def test_cgroup_1_from_the_host_and_from_inside_a_container(system, mounted, folder):
    system.version_1("/docker/abc", mounted)
    stat = f"inactive_file 0\nactive_file 0\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}"
    system.write(f"memory/{folder}", memory_limit_in_bytes=4 * GIB, memory_usage_in_bytes=3 * GIB)
    system.write(f"memory/{folder}", memory_stat=stat)
    system.write(f"cpu/{folder}", cpu_cfs_quota_us=50000, cpu_cfs_period_us=100000)
    assert (resources.memory(), resources.cpus()) == ((4 * GIB, 3 * GIB), 1)


def test_a_percentage_is_of_the_cgroups_limit(system):
    system.version_2("/")
    system.write("cg", memory_max=10 * GIB, memory_current=9 * GIB)
    assert [parse_size(text, "size") for text in ("10%", "100 %", "2.5%")] == [GIB, 10 * GIB, GIB // 4]


@pytest.mark.filterwarnings("ignore:One batch takes")
def test_the_automatic_budget_is_read_afresh_each_epoch(system, make_loader):
    system.version_2("/")
    loader, budgets = make_loader(numbers(6).map(same)), []
    for limit, used in [(8, 4), (8, 7), (16, 0), (8, 9)]:
        system.write("cg", memory_max=limit * GIB, memory_current=used * GIB)
        assert list(loader) == list(range(6))
        budgets.append(loader.reading_service.stats().memory_budget)
    assert budgets == [GIB, GIB // 4, 4 * GIB, 1]


def test_the_ranks_of_a_machine_split_its_cpus_and_memory(system, make_loader, monkeypatch):
    assert MemoryAwareReadingService().num_workers == 32
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert MemoryAwareReadingService().num_workers == 8
    assert "at most 3.0 GiB" in make_loader(numbers(6).map(same)).reading_service.explain()
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))  # each rank is bound to its own
    assert MemoryAwareReadingService().num_workers == 8


@pytest.fixture
def launch(system, monkeypatch):
    """`launch(cpus, **variables)` binds this rank to so many CPUs, and returns its default `num_workers`."""

    def default_workers(cpus, **variables):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return MemoryAwareReadingService().num_workers

    return default_workers


def test_ranks_that_are_bound_to_one_socket_split_it(launch):
    assert launch(16, OMPI_COMM_WORLD_LOCAL_SIZE=4) == 8


@pytest.mark.parametrize("version", [1, 2])
def test_ranks_split_a_cpuset_once(system, launch, version):
    if version == 2:
        system.version_2("/job")
        (system.root / "cg/job").mkdir(parents=True)
        (system.root / "cg/job/cpuset.cpus.effective").write_text("0-5,9,11\n")
    else:
        mount = f"41 30 0:37 / {system.root}/cpuset rw,relatime - cgroup cgroup rw,cpuset"
        system.write("proc/self", cgroup="3:cpuset:/job", mountinfo=mount)
        system.write("cpuset/job", cpuset_effective_cpus="0-5,9,11")
    assert [launch(bound, LOCAL_WORLD_SIZE=4) for bound in (8, 2)] == [2, 2]


def test_ranks_split_a_slurm_allocation_once(launch):
    variables = {"SLURM_CPUS_ON_NODE": 8, "SLURM_STEP_TASKS_PER_NODE": 4}
    assert [launch(bound, **variables) for bound in (32, 8, 2)] == [2, 2, 2]


def test_ranks_with_cpus_of_their_own_still_split_a_quota(system, launch):
    system.version_2("/")
    system.write("cg", cpu_max="800000 100000")
    assert launch(8, LOCAL_WORLD_SIZE=4) == 2


@pytest.mark.parametrize(("allowed", "share"), [("0-7", 2), ("0-31", 8)], ids=["taskset", "bound ranks"])
def test_ranks_split_the_cpus_of_torchrun(system, launch, allowed, share):
    in_rank = "LOCAL_WORLD_SIZE=4\0HOME=/"
    system.write("proc/self", environ=in_rank, status="PPid:\t20\nCpus_allowed_list:\t0-7")
    system.write("proc/20", environ=in_rank, status="PPid:\t10\nCpus_allowed_list:\t0-7")  # a shell script
    system.write("proc/10", environ="HOME=/", status=f"PPid:\t1\nCpus_allowed_list:\t{allowed}")
    assert launch(8, LOCAL_WORLD_SIZE=4) == share


@pytest.mark.parametrize("name", ["STEP_TASKS", "TASKS", "NTASKS"])
@pytest.mark.parametrize(
    ("counts", "shares"),
    [("4(x2),3", [8, 8, 10]), ("1,2(x2)", [32, 16, 16]), ("4", [8, 8, 8]), ("4(x", [32, 32, 32])],
)
def test_slurms_task_counts_are_read_for_this_node(launch, name, counts, shares):
    variables = {f"SLURM_{name}_PER_NODE": counts}
    assert [launch(32, SLURM_NODEID=node, **variables) for node in range(3)] == shares


def test_only_the_tasks_that_srun_started_count(launch):
    assert launch(32, SLURM_JOB_ID=7, SLURM_TASKS_PER_NODE=8, SLURM_NTASKS_PER_NODE=8) == 32
    assert launch(32, SLURM_STEP_ID=0, SLURM_STEP_TASKS_PER_NODE=2) == 16


def test_the_ranks_that_a_slurm_task_starts_count(launch, monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 8)
    assert launch(32, SLURM_STEP_TASKS_PER_NODE="1(x2)", SLURM_STEP_NUM_TASKS=2) == 8
    assert launch(32, SLURM_STEP_TASKS_PER_NODE="1(x8)", SLURM_STEP_NUM_TASKS=8) == 32


# ---- reports


def places(loader):
    """The indented lines of `explain()`, by their heading."""
    found = re.findall(r"^(\S.*):\n((?:    .*\n?)+)", loader.reading_service.explain(), re.MULTILINE)
    return {place: [line.strip() for line in lines.splitlines()] for place, lines in found}


def test_explain_places_every_stage_before_anything_starts(make_loader):
    pipe = numbers(1200).shuffle().sharding_filter().map(same).batch(4, drop_last=True).collate().map(twice)
    head = ["IterableWrapper(range of 1,200)", "shuffle", "sharding_filter"]
    tail = ["map(same)", "batch(4, drop_last=True)", "collate(default_collate)", "map(twice)"]
    pooled = make_loader(
        pipe, num_workers=3, memory_budget="64MiB", prefetch_batches=5, between_epochs="keep", mode="pooled"
    )
    assert places(pooled) == {"Once, in the calling process": head, "In whichever of 3 workers is free": tail}
    assert "at most 64.0 MiB and 5 batches.\nBetween epochs: keep." in pooled.reading_service.explain()
    assert pooled.reading_service.stats().worker_pids == ()
    assert places(make_loader(pipe)) == {"Once, in the calling process": head, "In 2 workers, in turn": tail}
    replicas = make_loader(pipe, mode="replicas")
    assert places(replicas) == {"In each of 2 workers, on its own shard": head + tail}
    assert "holds the batch that it is building" in replicas.reading_service.explain()
    assert places(make_loader(pipe, num_workers=0))["In the calling process"] == tail


def test_the_users_own_service_points_to_the_one_that_runs():
    service = MemoryAwareReadingService(0)
    with StockLoader(numbers(3).map(same), reading_service=service) as loader:
        assert list(loader) == [0, 1, 2]
        assert loader.reading_service.stats().mode == "lanes"
    assert "loader.reading_service.explain()" in service.explain()
    assert (service.stats().mode, service.stats().epochs) == (None, ())


@pytest.mark.parametrize("mode", ["pooled", "replicas"])
def test_stats_has_one_row_for_each_epoch(make_loader, mode):
    pipe = numbers(24).sharding_filter().map(Filled(MIB // 4)).batch(4).collate()
    loader = make_loader(pipe, mode=mode, prefetch_batches=3, memory_budget="1GiB")
    stats = loader.reading_service.stats
    list(loader)
    batches = iter(loader)
    next(batches), next(batches)
    wait_until(lambda: stats().batches_in_flight == 3)
    during = stats()
    assert {psutil.Process(pid) for pid in during.worker_pids} <= set(psutil.Process().children(True))
    assert (during.mode, len(during.worker_pids), during.memory_budget) == (mode, 2, GIB)
    assert during.bytes_in_flight >= MIB
    del batches
    list(loader)

    after = stats()
    assert [(row.epoch, row.complete, row.batches, row.bytes // MIB) for row in after.epochs] == [
        (0, True, 6, 6),
        (1, False, 2, 2),
        (2, True, 6, 6),
    ]
    assert (after.bytes_in_flight, after.batches_in_flight, after.restarts) == (0, 0, 0)
    assert after.epochs[1].peak_batches_in_flight == 3
    assert all(0 < row.wait_seconds <= row.seconds for row in after.epochs)
    assert len(during.epochs) == 2
    assert stats() == after  # the clock of an epoch stops with it
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.mode = None
    loader.shutdown()
    assert (stats().worker_pids, stats().epochs) == ((), after.epochs)
