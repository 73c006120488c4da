"""A torch from which the DataPipes have been removed."""

import os
import subprocess
import sys
from pathlib import Path

import torch

REMOVAL = """
import sys

gone = "torch.utils.data.datapipes", "torch.utils.data.graph"
for name, value in list(globals().items()):
    if str(getattr(value, "__module__", getattr(value, "__name__", ""))).startswith(gone):
        del globals()[name]
sys.modules.update({name: None for name in sys.modules if name.startswith(gone)})
"""

PROGRAM = """
import multiprocessing

import pytest
from torch.utils import data

import torchdata_ext
from torchdata_ext import DataLoader, SharedList


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(info.id, 12, info.num_workers) if info else range(12))


def rows(loader):
    return sorted(row for batch in loader for row in batch.tolist())


multiprocessing.set_start_method("fork")  # Python 3.14's default would run this script again
assert not hasattr(data, "IterDataPipe")
for dataset, more in [(SharedList(range(12)), {"concurrency": 2}), (Stream(), {"num_shards": 4})]:
    for options in [{}, more]:
        for workers in (0, 2):
            first, second = (DataLoader(dataset, 2, num_workers=workers, **options) for _ in range(2))
            batches = iter(first)
            taken = [next(batches)]
            second.load_state_dict(first.state_dict())
            del batches
            assert rows([*taken, *second]) == rows(second) == list(range(12))
            assert second.explain() and second.diagnose() is not None
with pytest.raises(ImportError, match="needs DataPipes, which this torch no longer has"):
    torchdata_ext.DataLoader2
assert rows(data.DataLoader(Stream(), 2, num_workers=2)) == list(range(12))
print("It works.")
"""


def link_torch_into(folder):
    """All of torch's files but one, which removes the DataPipes once torch's loader has imported them."""
    real = Path(torch.__file__).parent.parent
    for name in ("torch", "utils", "data"):
        real, folder = real / name, folder / name
        folder.unlink(missing_ok=True)
        folder.mkdir()
        for entry in real.iterdir():
            (folder / entry.name).symlink_to(entry)
    for name in ("__pycache__", "__init__.py"):
        (folder / name).unlink(missing_ok=True)
    (folder / "__init__.py").write_text((real / "__init__.py").read_text() + REMOVAL)


def test_the_loader_and_the_command_work(tmp_path):
    link_torch_into(tmp_path)
    (tmp_path / "train.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, "-m", "torchdata_ext", "run", tmp_path / "train.py"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.stdout == "It works.\n", done.stderr
    assert "17 loaders ran" in done.stderr
