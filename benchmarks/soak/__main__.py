"""The soak's command line."""

import argparse
import faulthandler
import multiprocessing
import sys
import warnings

from benchmarks import soak
from benchmarks.soak.run import HANG_S, Soak, SoakFailed


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.soak", description=soak.__doc__.partition("\n\n")[2]
    )
    parser.add_argument("--epochs", type=int, default=1000, help="at least so many (default: %(default)s)")
    parser.add_argument("--kills", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", choices=multiprocessing.get_all_start_methods(), default="fork")
    options = parser.parse_args(arguments)
    if options.epochs < 1 or options.kills < 0:
        parser.error("--epochs must be 1 or more, and --kills 0 or more")
    multiprocessing.set_forkserver_preload(["torchdata_ext"])
    faulthandler.dump_traceback_later(HANG_S, exit=True, file=sys.__stderr__)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*It is replaced|In epoch|.*workers idle")
            print("\n".join(Soak(**vars(options)).run()))
    except SoakFailed as failure:
        print(f"FAILED: {failure}", file=sys.stderr)
        return 1
    finally:
        faulthandler.cancel_dump_traceback_later()
    return 0


if __name__ == "__main__":
    sys.exit(main())
