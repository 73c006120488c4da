"""The `torchdata-ext` command: arguments and exit statuses only."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchdata_ext._demo import DemoError, Settings, run_demo

_EXIT_INTERRUPTED = 130


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def _demo(options: argparse.Namespace) -> None:
    run_demo(Settings(options.images, options.epochs, options.samples, options.workers))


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
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except DemoError as error:
        print(f"torchdata-ext: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _EXIT_INTERRUPTED
    return 0
