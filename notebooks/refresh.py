"""Execute notebooks in place, and save them without local paths or metadata that changes with each run.

python notebooks/refresh.py [NOTEBOOK...]
"""

import argparse
import asyncio
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

FOLDER = Path(__file__).resolve().parent
_CELL_TIMEOUT_S = 240
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def execute(path: Path) -> nbformat.NotebookNode:
    """Run a notebook in a new kernel of this interpreter, whichever kernels the user has installed."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as sockets:
        kernel = AsyncKernelManager(
            kernel_name="python3",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            transport="ipc",
            ip=str(Path(sockets, "kernel")),
        )
        client = NotebookClient(
            notebook, kernel, timeout=_CELL_TIMEOUT_S, record_timing=False, coalesce_streams=True
        )
        # Torchdata imports Hugging Face's datasets if that is installed, which then warns about widgets.
        env = {"PYTHONWARNINGS": "ignore:IProgress not found", **os.environ}
        return asyncio.run(client.async_execute(cleanup_kc=True, cwd=str(path.parent), env=env))


def clean(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    notebook.metadata = nbformat.from_dict(_METADATA)
    for cell in notebook.cells:
        cell.metadata = nbformat.NotebookNode()
        for output in cell.get("outputs", ()):
            if "text" in output:
                output.text = _without_folders(output.text)
            for kind, content in output.get("data", {}).items():
                if kind.startswith("text/"):
                    output.data[kind] = _without_folders(content)
    return notebook


def _without_folders(text: str) -> str:
    """Shorten each path on this machine to its last part."""
    roots = {sys.prefix, sys.base_prefix, tempfile.gettempdir(), str(Path.home()), str(FOLDER.parent)} - {"/"}
    starts = "|".join(map(re.escape, sorted(roots, key=len, reverse=True)))
    return re.sub(rf"(?<![\w/])(?:{starts})/(?:[\w.+@-]+/)*", "", text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all in this folder")
    paths = parser.parse_args().notebooks or sorted(FOLDER.glob("*.ipynb"))
    for path in paths:
        if not path.is_file():
            parser.error(f"{path} is not a file")
    failed = []
    for path in paths:
        started = time.perf_counter()
        try:
            nbformat.write(clean(execute(path)), path)
        except CellExecutionError as error:
            print(error, file=sys.stderr)
            failed.append(path.name)
        else:
            print(f"{path.name}: {time.perf_counter() - started:.0f} s", flush=True)
    if failed:
        sys.exit(f"Failed, and left unchanged: {', '.join(failed)}")


if __name__ == "__main__":
    main()
