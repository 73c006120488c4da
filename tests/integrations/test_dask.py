"""`executor=` on a real Dask cluster, which a script starts on loopback."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from support import start_script

ROOT = Path(__file__).parents[2]

SCRIPT = """
import collections, os, signal, sys, time, warnings
from pathlib import Path

Sample = collections.namedtuple("Sample", "index noise image")


class Records:
    def __init__(self, deadly=None):
        self.table, self.deadly = bytes(1 << 20), deadly

    def __len__(self):
        return 64

    def __getitem__(self, index):
        import torch

        if index == self.deadly and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if index == 50:
            raise OSError("damaged")
        time.sleep(0.002)
        return Sample(index, torch.rand(()), torch.full((9999,), index))


def hosts():
    return sorted(sys.modules["sitecustomize"].allowed)


def main():
    import torch
    from benchmarks import dask_cluster
    from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, WorkerError, from_dataset

    def torchs(dataset, **options):
        return DataLoader(dataset, 4, True, generator=torch.Generator().manual_seed(0), **options)

    def graphs(dataset, **options):
        pipe = from_dataset(dataset).shuffle().sharding_filter().batch(4).collate()
        loader = DataLoader2(pipe, reading_service=MemoryAwareReadingService(**options))
        loader.seed(0)
        return loader

    def epochs(loader):
        batches = [*loader, *loader]
        assert {type(batch) for batch in batches} == {Sample}
        assert all((batch.image.neg_() == -batch.index[:, None]).all() for batch in batches)
        assert all(batch.image.numpy().flags.aligned for batch in batches)
        return [(batch.index.tolist(), batch.noise.tolist()) for batch in batches]

    warnings.filterwarnings("ignore", "In epoch")
    options = {"num_workers": 2, "on_error": "skip"}
    expected = {make: epochs(make(Records(), mode="pooled", **options)) for make in (torchs, graphs)}
    with dask_cluster.on_loopback(2) as client:
        options["executor"] = client.get_executor()
        for make in (torchs, graphs):
            assert epochs(make(Records(), **options)) == expected[make]
            for _ in range(5):
                assert next(iter(make(Records(), **options))).index.tolist() == expected[make][0][0]
        print("equal")
        try:
            list(torchs(Records(), **{**options, "on_error": "raise"}))
        except OSError as error:
            print(str(error).partition("\\n")[0], "in __getitem__" in str(error))
        print(*{host for found in client.run(hosts).values() for host in found})
        in_mid_epoch = expected[torchs][8][0][1]
        assert epochs(torchs(Records(in_mid_epoch), **options)) == expected[torchs]
        print("survived", Path("died").exists())
    try:
        list(torchs(Records(), **options))
    except WorkerError as error:
        print("closed", "executor=ClientExecutor" in str(error))


if __name__ == "__main__":
    main()
"""


@pytest.mark.skipif(not find_spec("distributed"), reason="needs Dask")
def test_the_batches_are_those_of_a_pool_also_when_a_worker_is_killed(tmp_path):
    paths = {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/hidden'}"}
    with start_script(tmp_path, SCRIPT, env=paths) as process:
        output, errors = process.communicate()
    expected = ["equal", "damaged True", "127.0.0.1", "survived True", "closed True"]
    assert (process.returncode, output.splitlines()) == (0, expected), errors
    assert "not loopback" not in errors and "Exception in callback" not in errors, errors
