"""Checks the command's options, and replaces this process with a Python that runs the script itself.

So the script's arguments, ``__main__``, tracebacks, signals and exit code are Python's own, and it can still
set variables such as ``OMP_NUM_THREADS`` before torch is imported. ``startup/`` does the rest.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import torchdata_ext
from torchdata_ext import installation
from torchdata_ext._integrations.loader_log import LoaderLog
from torchdata_ext._report.trace import Trace
from torchdata_ext.monitor import _report
from torchdata_ext.monitor._outputs import CommandError, writable_path

_USAGE_STATUS = 2
_STARTUP = Path(__file__).with_name("startup")


def launch(
    program: list[str], options: dict[str, Any], files: dict[str, str | None], every_s: float | None
) -> NoReturn:
    """``program`` is what would follow ``python``, and ``files`` has the names for "json" and "trace"."""
    try:
        installation.checked(options)
    except ValueError as error:
        raise CommandError(str(error), _USAGE_STATUS) from None
    paths = {
        kind: None if name is None else str(writable_path(f"--{kind}", name, _USAGE_STATUS))
        for kind, name in files.items()
    }
    if (
        paths["json"]
        and paths["trace"]
        and os.path.realpath(paths["json"]) == os.path.realpath(paths["trace"])
    ):
        raise CommandError("--json and --trace name the same file; give each its own", _USAGE_STATUS)
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise CommandError("`run` cannot work under Python's -E, -I or -S; leave that out", _USAGE_STATUS)
    request = {
        "options": options,
        **paths,
        "every": every_s,
        "pid": os.getpid(),
        "executable": sys.executable,
    }
    empty = {"json": _report.as_json(LoaderLog(options)), "trace": Trace().as_json({})}
    # For a program that never imports torch.
    request["empty"] = {path: empty[kind] for kind, path in paths.items() if path}
    folders = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": folders, "TORCHDATA_EXT_RUN": json.dumps(request)}
    if torchdata_ext._CPUS_BEFORE_TORCH:
        os.sched_setaffinity(0, torchdata_ext._CPUS_BEFORE_TORCH)
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *program], environment)


def _interpreter_flags() -> list[str]:
    """Those that this Python was given, such as torchrun's ``-u``, without a final ``-m`` or ``-c``."""
    flags = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if flags and flags[-1].startswith("-") and flags[-1][1] not in "WX":
        flags[-1] = flags[-1].rstrip("mc")
    return [flag for flag in flags if flag != "-"]
