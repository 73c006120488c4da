"""The public names and signatures. Adding one adds to the table; changing or removing one breaks programs."""

import dataclasses
import functools
import inspect
import re
import typing

from torch.utils.data import IterDataPipe

import torchdata_ext
from torchdata_ext import DataLoader, MemoryMonitor, VideoFrames, from_dataset

API = """
BlockShuffleSampler(dataset, block_size=256, window=32, ordered=False, seed=None, num_replicas=1, rank=0)
    .__iter__
    .__len__
    .load_state_dict(state_dict)
    .set_epoch(epoch)
    .state_dict()
CachedDataset(dataset, max_bytes, folder=None)
    .__getitem__
    .__len__
    .cache_info()
DataLoader(dataset, batch_size=1, shuffle=None, sampler=None, batch_sampler=None, num_workers=0,
        collate_fn=None, pin_memory=False, drop_last=False, timeout=0, worker_init_fn=None,
        multiprocessing_context=None, generator=None, *, prefetch_factor=None, persistent_workers=False,
        pin_memory_device='', in_order=True, memory_budget='auto', prefetch_batches='auto',
        between_epochs=None, worker_memory_limit='auto', mode=None, max_restarts=3, hooks=None,
        device=None, num_shards=None, distributed=False, even_ranks=True, on_error='raise', max_errors=100,
        concurrency=None, exact_resume=True, executor=None, **newer_arguments)
    .__iter__
    .__len__
    .check_worker_number_rationality()
    .diagnose()
    .explain()
    .load_state_dict(state_dict)
    .multiprocessing_context
    .shutdown()
    .state_dict()
    .stats()
DataLoader2(datapipe, datapipe_adapter_fn=None, reading_service=None)
    .__iter__
    .__len__
    .diagnose()
    .explain()
    .from_state(state, reading_service)
    .load_state_dict(state_dict)
    .shutdown()
    .state_dict()
    .stats()
HandleCache(open_fn, max_open=32)
    .__contains__
    .__getitem__
    .__iter__
    .__len__
    .close()
MemmapArray(path, dtype=None, shape=None, *, offset=0, advice='normal')
    .__getitem__
    .__len__
    .dtype
    .shape
MemoryAwareReadingService(num_workers=None, multiprocessing_context=None, worker_prefetch_cnt=None,
        main_prefetch_cnt=None, worker_init_fn=None, worker_reset_fn=None, *, memory_budget='auto',
        prefetch_batches='auto', between_epochs='release', worker_memory_limit='auto', mode=None,
        pin_memory=False, timeout=None, max_restarts=3, distributed=False, even_ranks=True, hooks=None,
        device=None, num_shards=None, on_error='raise', max_errors=100, concurrency=None, exact_resume=True,
        executor=None)
    .checkpoint()
    .diagnose()
    .explain()
    .finalize()
    .finalize_iteration()
    .initialize(datapipe)
    .initialize_iteration(seed_generator, iter_reset_fn=None)
    .restore(datapipe, serialized_state)
    .stats()
MemoryMonitor(pid=None, *, interval=0.25)
    .__enter__
    .__exit__
    .history
    .mark(label)
    .marks
    .plot(path=None)
    .save(path)
    .snapshot()
    .table()
SharedList(iterable=())
    .__getitem__
    .__iter__
    .__len__
    .nbytes
    .open(path)
    .save(path)
VideoFrames(paths, *, num_frames=None, random_frames=False, pad=False, labels=None, clip_length=None,
        clip_step=None, stride=1, fps=None, size=None, rotate=True, max_open=8, on_error='raise',
        scan_cache=None)
    .__getitem__
    .__len__
    .close()
    .frame_counts
    .frame_rates
    .locate(index)
    .skipped
WorkerError: RuntimeError
from_dataset(dataset)
install(**options)
rng()
pipe.block_shuffle(block_size=256, window=32, ordered=False)
    .__iter__
    .__len__
    .load_state_dict(state_dict)
    .sharding_filter(sharding_group_filter=None)
    .shuffle(*, buffer_size=None, unbatch_level=0)
    .state_dict()
pipe.bounded_prefetch(max_bytes)
    .__iter__
    .__len__
    .held_bytes
    .load_state_dict(state_dict)
    .reset()
    .state_dict()
pipe.bounded_shuffle(max_bytes)
    .__iter__
    .__len__
    .held_bytes
    .load_state_dict(state_dict)
    .reset()
    .set_seed(seed)
    .set_shuffle(shuffle=True)
    .state_dict()
pipe.cached_map(fn, max_bytes, key=None, folder=None)
    .__iter__
    .__len__
    .cache_info()
    .load_state_dict(state_dict)
    .state_dict()
pipe.probe(name)
    .__iter__
    .__len__
    .stats()
from_dataset(map_style)
    .__iter__
    .__len__
    .load_state_dict(state_dict)
    .sharding_filter(sharding_group_filter=None)
    .shuffle(*, buffer_size=None, unbatch_level=0)
    .state_dict()
install()
    .__enter__
    .__exit__
    .report()
    .stats()
    .uninstall()
stats() has mode, worker_pids, memory_budget, prefetch_batches, bytes_in_flight, batches_in_flight, epochs
    .restarts
    .wait_seconds
stats().epochs[n] has epoch, complete, batches, bytes, seconds, wait_seconds, longest_wait_seconds,
        worker_busy, stage_seconds, probes, peak_bytes_in_flight, peak_batches_in_flight, peak_memory,
        released_memory, minor_faults, major_faults, messages, restarts, dropped_batches, prefetched,
        failed_samples, failures
    .metrics()
stats().epochs[n].failures[n] has item, stage, error
stats().epochs[n].probes[name] has items, bytes, seconds
diagnose()[n] has cause, summary, evidence, change
cache_info() has entries, bytes, max_bytes
snapshot() has time, processes, total_pss, unmapped, shm_used, shm_size, cgroup_used, cgroup_limit,
        estimated
snapshot().processes[n] has pid, ppid, name, rss, pss, uss, anonymous, file, shared, swap, job, loader
marks[n] has time, label
locate(index) has video, path, frame, time
"""


def signature(function, skip=0):
    """Without annotations, and without the first ``skip`` parameters."""
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    return inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])


def is_ours(value):
    return value.__module__.partition(".")[0] == "torchdata_ext"


def members(cls):
    """The methods and properties that this package defines, with the special methods that programs use."""
    special = "__len__ __iter__ __getitem__ __getitems__ __contains__ __call__ __enter__ __exit__ __array__"
    names = {name for base in cls.__mro__ if is_ours(base) for name in vars(base)}
    for name in sorted(name for name in names if name[0] != "_" or name in special.split()):
        member = inspect.getattr_static(cls, name)
        if isinstance(member, property | functools.cached_property) or name[0] == "_":
            yield f"    .{name}"
        elif inspect.isroutine(getattr(cls, name)):
            yield f"    .{name}{signature(getattr(cls, name), inspect.isfunction(member))}"


def records():
    """The records that the API returns, each under the expression that gives it."""
    probed = from_dataset(range(4)).probe("items")
    loader = DataLoader(probed)
    list(loader)
    with MemoryMonitor() as monitor:
        monitor.mark("start")
    (finding,) = typing.get_args(type(loader.diagnose()).__orig_bases__[0])[:1]
    row = type(loader.stats().epochs[0])
    return {
        "stats()": type(loader.stats()),
        "stats().epochs[n]": row,
        "stats().epochs[n].failures[n]": typing.get_args(typing.get_type_hints(row)["failures"])[0],
        "stats().epochs[n].probes[name]": type(loader.stats().epochs[0].probes["items"]),
        "diagnose()[n]": finding,
        "cache_info()": type(probed.cached_map(abs, "1KiB").cache_info()),
        "snapshot()": type(monitor.snapshot()),
        "snapshot().processes[n]": type(monitor.snapshot().processes[0]),
        "marks[n]": type(monitor.marks[0]),
        "locate(index)": typing.get_type_hints(VideoFrames.locate)["return"],
    }


def public_api():
    for name in sorted(torchdata_ext.__all__):
        value = getattr(torchdata_ext, name)
        if not isinstance(value, type):
            yield f"{name}{signature(value)}"
        elif issubclass(value, Exception):
            yield f"{name}: {value.__base__.__name__}"
        else:
            yield f"{name}{signature(value.__init__, 1)}"
            yield from members(value)
    for name, form in sorted(IterDataPipe.functions.items()):
        if is_ours(cls := form.args[0]):
            yield f"pipe.{name}{signature(cls.__init__, 2)}"
            yield from members(cls)
    yield "from_dataset(map_style)"
    yield from members(type(from_dataset([0])))
    yield "install()"
    yield from members(typing.get_type_hints(torchdata_ext.install)["return"])
    for expression, cls in records().items():
        fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
        yield f"{expression} has {', '.join(fields)}"
        yield from members(cls)


def test_the_public_names_and_signatures_are_those_of_the_table():
    assert list(public_api()) == re.sub(r"\n {8}", " ", API).strip().splitlines()
