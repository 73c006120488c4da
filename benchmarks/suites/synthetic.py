"""Our loaders and their peers on the synthetic workloads: speed, memory and waits."""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.benchmark import Benchmark, Column, Figures, Scratch, Table, Verdict
from benchmarks.consumer import loader_case
from benchmarks.loaders import LOADERS
from benchmarks.options import PHOTO, SCALE, SERVICE, WORKERS, Option, output, selection
from benchmarks.photo import photograph
from benchmarks.runner.results import Results
from benchmarks.suites import peer_settings
from benchmarks.targets import TARGETS, UNDER_INSTALL, judge
from benchmarks.workloads import SPEED_WORKLOADS, WORKLOADS, Workload

_WITH_PEERS = [name for name in LOADERS if name != "installed"]
_WITHOUT_PEERS = ["torch", "stock", "ours", "dataloader", "torchmode"]
_COLUMNS = [
    Column("Samples/s", "speed"),
    Column("Peak MiB", "peak_mib"),
    Column("Idle MiB", "idle_mib"),
    Column("Step waits", "wait_share", ".1%"),
    Column("p95 wait, ms", "wait_p95_ms", ",.1f"),
    Column("Peak MiB by epoch", "epoch_peaks_mib"),
]
_INTRODUCTION = """\
Medians, with the ratio to torch in brackets. Times leave out the first epoch. Memory is the machine's
rise in AnonPages + Shmem, which other programs disturb. Each loader that has figures delivered every item
exactly once in every epoch."""


def _prepare(name: str, options: Namespace, scratch: Scratch) -> Workload:
    workload = WORKLOADS[name].scaled(options.scale)
    if workload.shards:
        workload = workload.with_shards(scratch.folder())
    if workload.needs_photo:
        workload = workload.with_photo(photograph(options.photo))
    if options.workers is not None:
        workload = replace(workload, workers=options.workers)
    arguments = workload.service_arguments | dict(options.service)
    return replace(workload, service_arguments=arguments, peer_settings=peer_settings.saved(name))


def _note(workload: Workload) -> str:
    step = f"a step of {workload.step_s * 1000:g} ms" if workload.step_s else "no step"
    text = f"{workload.items:,} items, batches of {workload.batch_size}, {workload.workers} workers, "
    text += f"{step}, {workload.epochs} epochs."
    if arguments := [f"{name}={value!r}" for name, value in workload.service_arguments.items()]:
        text += f" `ours` and `dataloader` have `{', '.join(arguments)}`."
    if settings := [f"{peer}: {setting}" for peer, setting in workload.peer_settings.items()]:
        text += f"\nPeers' settings: {'; '.join(settings)}."
    return text


def _default_loaders(name: str) -> list[str]:
    loaders = _WITH_PEERS if name in SPEED_WORKLOADS else _WITHOUT_PEERS
    return [*loaders, "installed"] if name in UNDER_INSTALL else loaders


def _tables(options: Namespace, scratch: Scratch) -> Iterator[Table]:
    for name in options.workloads:
        workload = _prepare(name, options, scratch)
        cases = [loader_case(loader, workload) for loader in options.loaders or _default_loaders(name)]
        yield Table(f"`{name}`", cases, _COLUMNS, _note(workload), reference="torch", watches_memory=True)


def _verdicts(title: str, medians: dict[str, Figures], results: Results) -> list[Verdict]:
    return [judge(target, medians) for target in TARGETS if f"`{target.workload}`" == title]


def _picture(text: str) -> Path:
    if not text.endswith((".png", ".svg")):
        raise ArgumentTypeError(f"{text} must end in .png or .svg")
    return output(text)


def _draw(results: Results, options: Namespace) -> None:
    if options.chart:
        from benchmarks import chart  # matplotlib is slow to import

        chart.draw(results, options.chart)


BENCHMARK = Benchmark(
    _tables,
    [
        selection("--workloads", "any of", WORKLOADS),
        selection("--loaders", "in place of each workload's usual ones, any of", LOADERS, default=None),
        Option("--chart", "draw speed against memory", changes_figures=False, type=_picture, metavar="FILE"),
        *(SCALE, WORKERS, SERVICE, PHOTO),
    ],
    defaults={"rounds": 3, "timeout": 120},
    verdicts=_verdicts,
    introduction=_INTRODUCTION,
    finish=_draw,
)
