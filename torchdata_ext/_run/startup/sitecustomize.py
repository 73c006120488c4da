"""Python imports this as it starts, in the process of ``torchdata-ext run`` and in those that it starts.

The package imports torch, so it is left alone until the program has imported torch itself.
"""

import atexit
import importlib.machinery
import importlib.util
import json
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _InstallAfterImport:
    """A finder on ``sys.meta_path``. It calls ``install()`` once neither package is still being imported."""

    def __init__(self, request: dict[str, Any]) -> None:
        self._request, self._importing = request, 0
        self._is_finding = self._is_installed = False
        self._report: Callable[[], None] | None = None
        self._why_none = "no loader ran, since the program did not import torch."

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("torch", "torchdata_ext") or self._is_finding or self._is_installed:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            vars(loader)["exec_module"] = lambda module: self._execute(loader, module)
        return spec

    def _execute(self, loader: importlib.machinery.SourceFileLoader, module: ModuleType) -> None:
        del vars(loader)["exec_module"]
        self._importing += 1
        try:
            loader.exec_module(module)
        finally:
            self._importing -= 1
        if not (self._importing or self._is_installed):
            self._install()

    def _install(self) -> None:
        self._is_installed = True
        if importlib.util.find_spec("torchdata_ext") is None:  # the command was run in a clone
            sys.path.append(os.path.normpath(os.path.join(_HERE, *[os.pardir] * 3)))
        try:
            self._report = importlib.import_module("torchdata_ext._run.reporter").Reporter(self._request).end
        except Exception as error:  # the program's ``import torch`` must not fail for it
            self._why_none = (
                f"the engine could not be imported ({error!r}), so torch's own ran. Does a file of the "
                "program's have the name of a standard module?"
            )

    def at_exit(self) -> None:
        if self._report is not None:
            self._report()
        elif os.getpid() == self._request["pid"]:
            print(f"torchdata-ext: {self._why_none}", file=sys.stderr)
            for path, text in self._request["empty"].items():
                with open(path, "w") as file:
                    file.write(text)


def _start() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    request = json.loads(os.environ.get("TORCHDATA_EXT_RUN", "{}"))
    executable = request.get("executable")
    if executable and os.path.dirname(sys.executable) == os.path.dirname(executable):
        finder = _InstallAfterImport(request)
        sys.meta_path.insert(0, finder)
        atexit.register(finder.at_exit)  # the first to be registered is the last to run
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is not None:  # the system's own, which this file has hidden
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
