"""A program that leaves its loaders running ends in silence."""

import pytest
from support import run_script

PROGRAM = """
    import sys
    {imports}
    import torchdata_ext  # this reference makes Python empty the package's modules before the loaders go
    from torchdata_ext import DataLoader2, MemoryAwareReadingService, from_dataset
    from torchdata_ext._compat import worker_info
    from torch.utils.data import IterableDataset
    from torchdata import dataloader2
    from torchdata.datapipes.iter import IterableWrapper

    class Stream(IterableDataset):
        def __iter__(self):
            yield from range(50)

    def twice(item):
        return [item, item]

    def graphs():
        yield IterableWrapper(range(50)).shuffle().sharding_filter().batch(4).collate()
        if workers == 0:  # these run their own clean-up in this process
            yield IterableWrapper(range(50)).sharding_filter().bounded_shuffle(999).bounded_prefetch(999)
            yield from_dataset(Stream()).flatmap(twice)

    if __name__ == "__main__":
        kept, workers = [], int(sys.argv[1])
        for cls in (DataLoader2, dataloader2.DataLoader2):
            for graph in graphs():
                service = MemoryAwareReadingService(workers, sys.argv[2])
                for advance, reader in ((list, service), (next, service), (next, None)):
                    batches = iter(cls(graph, reading_service=reader))
                    advance(batches)
                    kept.append(batches)
        kept.append(worker_info.iterate(Stream(), None))  # as a rank without workers reads its stream
        next(kept[-1])
        print(len(kept))
"""


@pytest.mark.parametrize("imports", ["", "import numpy, torch, unittest.mock"], ids=["alone", "after others"])
def test_loaders_without_workers_need_no_shutdown(tmp_path, imports):
    assert run_script(tmp_path, PROGRAM.format(imports=imports), 0, "fork") == "19\n"


def test_loaders_with_workers_need_no_shutdown(tmp_path, start_method):
    assert run_script(tmp_path, PROGRAM.format(imports=""), 1, start_method) == "7\n"
