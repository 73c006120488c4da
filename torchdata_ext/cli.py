"""The `torchdata-ext` command: arguments and exit statuses only."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchdata_ext._demo import DemoError, Settings, run_demo
from torchdata_ext.monitor._command import watch_command, watch_pid
from torchdata_ext.monitor._outputs import MonitorError, Outputs

_EXIT_INTERRUPTED = 130


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _demo(options: argparse.Namespace) -> int:
    run_demo(Settings(options.images, options.epochs, options.samples, options.workers))
    return 0


def _monitor(options: argparse.Namespace) -> int:
    command = options.watched[1:] if options.watched[:1] == ["--"] else options.watched
    if bool(command) == (options.pid is not None):
        raise MonitorError("give either a command, as in `monitor -- python train.py`, or `--pid N`", 2)
    outputs = Outputs(options.plot, options.csv, options.json)
    return watch_command(command, outputs) if command else watch_pid(options.pid, outputs)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchdata-ext", description="Memory-aware loading for DataLoader2."
    )
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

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
    for name, meaning in (
        ("epochs", "epochs for each service"),
        ("samples", "samples in an epoch, rounded up to whole batches for every worker"),
        ("workers", "worker processes"),
    ):
        default = getattr(Settings, name)
        demo.add_argument(
            f"--{name}", type=_count, default=default, metavar="N", help=f"{meaning} (default: {default})"
        )

    monitor = commands.add_parser(
        "monitor",
        help="show the memory of a command or a running process, with all its workers",
        usage="%(prog)s [--plot FILE] [--csv FILE] [--json FILE] (-- COMMAND... | --pid N)",
        description="Show the memory of a process and its descendants: a live table on a terminal, plain "
        "lines otherwise. The files are written at the end.",
        epilog="A command keeps standard output to itself, so its report goes to standard error. Signals "
        "are passed on to it, and its exit status is returned. With --pid, Ctrl-C ends only the watching.",
        allow_abbrev=False,
    )
    monitor.set_defaults(run=_monitor)
    monitor.add_argument("--pid", type=_count, metavar="N", help="watch a process that is running already")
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
    except (DemoError, MonitorError) as error:
        print(f"torchdata-ext: {error}", file=sys.stderr)
        return error.status if isinstance(error, MonitorError) else 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _EXIT_INTERRUPTED
