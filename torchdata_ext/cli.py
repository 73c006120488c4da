"""The `torchdata-ext` command: arguments and exit statuses only."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from torchdata_ext._run.launch import launch
from torchdata_ext.monitor._command import watch_command, watch_pid
from torchdata_ext.monitor._outputs import CommandError, Outputs
from torchdata_ext.monitor._publishing import reports_of
from torchdata_ext.monitor.memory_monitor import INTERVAL_S, checked_interval

_EXIT_INTERRUPTED = 130
_EVERY_S = 0.1, 86_400
_CONSTANTS = {"none": None, "true": True, "false": False}
_DEMO_EXTRA = {"PIL": "pillow", "tqdm": "tqdm"}  # module: distribution
_RUN_OPTIONS = {
    "mode": (
        "MODE",
        "torch keeps the program's batches (default); auto declares that samples are independent",
    ),
    "memory_budget": ("SIZE", "for each loader's batches that are loading or waiting, as in 2GiB"),
    "prefetch_batches": ("N", "the most batches that are loading or waiting"),
    "between_epochs": ("WHAT", "for persistent workers: release, keep, or with --mode auto also prefetch"),
    "worker_memory_limit": ("SIZE", "the growth at which a worker is replaced"),
    "max_restarts": ("N", "worker deaths to survive in one epoch"),
    "hooks": ("BOOL", "whether to call the dataset's set_epoch and release"),
    "device": ("DEVICE", "hand batches over on this device"),
    "on_error": ("WHAT", "with --mode none or auto, skip or replace a sample that raises"),
    "max_errors": ("N", "the most samples that may fail in one epoch"),
    "concurrency": ("N", "with --mode auto, the samples that each worker loads at once, on threads"),
    "exact_resume": ("BOOL", "false goes on after a worker's death, even if items may be lost or repeated"),
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _interval(text: str) -> float:
    try:
        return checked_interval(_value(text))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _every(text: str) -> float:
    least, most = _EVERY_S
    with contextlib.suppress(ValueError):
        if least <= float(text) <= most:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds from {least} to {most:,}, not {text!r}")


def _demo(options: argparse.Namespace) -> int:
    missing = [name for module, name in _DEMO_EXTRA.items() if find_spec(module) is None]
    if missing:
        raise CommandError(f"the demo needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`")
    from torchdata_ext._demo.comparison import compare

    compare(options.images, options.epochs, options.samples, options.workers)
    return 0


def _monitor(options: argparse.Namespace) -> int:
    command = options.watched[1:] if options.watched[:1] == ["--"] else options.watched
    if bool(command) == (options.pid is not None):
        raise CommandError("give either a command, as in `monitor -- python train.py`, or `--pid N`", 2)
    outputs = Outputs(options.plot, options.csv, options.json)
    if command:
        return watch_command(command, outputs, options.interval)
    return watch_pid(options.pid, outputs, options.interval)


def _value(text: str) -> object:
    """An option's value as Python would read it, where it is a number, None, True or False."""
    with contextlib.suppress(ValueError):
        return _CONSTANTS[text.lower()] if text.lower() in _CONSTANTS else json.loads(text)
    return text


def _run(options: argparse.Namespace) -> int:
    script = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not (script or options.module):
        raise CommandError("give a script, as in `run train.py`, or a module, as in `run -m train`", 2)
    given = {name: vars(options)[name] for name in _RUN_OPTIONS if name in options}
    program = ["-m", *options.module, *options.script] if options.module else script
    launch(program, given, {"json": options.json, "trace": options.trace}, options.every)


def _report(options: argparse.Namespace) -> int:
    reports = reports_of(options.pid)
    text = "\n\n".join(f"Process {pid}\n{text}" if len(reports) > 1 else text for pid, text in reports)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchdata-ext", description="A data loader for PyTorch that holds little memory."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run an unchanged training script on this engine, and report what slows its loaders",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENTS...]",
        description="Run a Python program with torch's DataLoader and torchdata's DataLoader2 on this "
        "engine. At the end, and at SIGTERM, standard error gets a report: for each loader its waits, its "
        "peak memory and what to change.",
        epilog="With several ranks: torchrun --nproc-per-node 2 -m torchdata_ext run train.py",
        allow_abbrev=False,
    )
    run.set_defaults(run=_run)
    run.add_argument(
        "--json", metavar="FILE", help="keep the report in a JSON file; later ranks get FILE.rankN"
    )
    run.add_argument("--every", type=_every, metavar="SECONDS", help="also print the report this often")
    run.add_argument("--trace", metavar="FILE", help="save a timeline of steps and workers, for Perfetto")
    for name, (metavar, meaning) in _RUN_OPTIONS.items():
        flag = f"--{name.replace('_', '-')}"
        run.add_argument(flag, type=_value, default=argparse.SUPPRESS, metavar=metavar, help=meaning)
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")

    report = commands.add_parser(
        "report",
        help="show the report of a job of yours that is running",
        description="Show the report of a process that runs under `torchdata-ext run` or install(), and "
        "those of its descendants, such as the ranks of a torchrun.",
    )
    report.set_defaults(run=_report)
    report.add_argument("pid", type=_count, metavar="PID", help="the job's process id")

    demo = commands.add_parser(
        "demo",
        help="train a small model with torchdata's reading service and with this one, and compare them",
        description="Train a small segmentation model with torchdata's MultiProcessingReadingService and "
        "then with MemoryAwareReadingService, and show the memory and time of each epoch side by side.",
        epilog="The mask of images/a/x.jpg is masks/a/x.png; that of any x.jpg may also be x_mask.png beside "
        "it. Non-zero pixels are the object. Without masks, the model learns to mark the brighter areas.",
    )
    demo.set_defaults(run=_demo)
    demo.add_argument(
        "--images", type=Path, metavar="DIR", help="a folder of photographs (default: generated pictures)"
    )
    for name, default, meaning in (
        ("epochs", 4, "epochs for each service"),
        ("samples", 512, "samples in an epoch, rounded up to whole batches for every worker"),
        ("workers", 4, "worker processes"),
    ):
        demo.add_argument(
            f"--{name}", type=_count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )

    monitor = commands.add_parser(
        "monitor",
        help="show the memory of a command or a running process, with all its workers",
        usage="%(prog)s [--interval S] [--plot FILE] [--csv FILE] [--json FILE] (-- COMMAND... | --pid N)",
        description="Show the memory of a process and its descendants: a live table on a terminal, plain "
        "lines otherwise. The files are written at the end.",
        epilog="A command keeps standard output to itself, so its report goes to standard error. Signals "
        "are passed on to it, and its exit status is returned. With --pid, Ctrl-C ends only the watching.",
        allow_abbrev=False,
    )
    monitor.set_defaults(run=_monitor)
    monitor.add_argument("--pid", type=_count, metavar="N", help="watch a process that is running already")
    monitor.add_argument(
        "--interval",
        type=_interval,
        default=INTERVAL_S,
        metavar="S",
        help=f"seconds between samples (default: {INTERVAL_S})",
    )
    monitor.add_argument("--plot", metavar="FILE", help="draw memory over time (.png, .svg or .pdf)")
    monitor.add_argument("--csv", metavar="FILE", help="save the history as CSV")
    monitor.add_argument("--json", metavar="FILE", help="save the history as JSON")
    monitor.add_argument("watched", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command to run")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        return options.run(options)
    except CommandError as error:
        print(f"torchdata-ext: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _EXIT_INTERRUPTED
