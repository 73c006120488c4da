"""What importing the package does, and leaves undone. Each test needs a process of its own."""

import json
from importlib.metadata import version

import pytest
from support import run_script


def test_the_dataloader_and_our_pipes_need_no_torchdata_and_leave_the_process_as_it_was(tmp_path):
    source = """
    import os, signal, sys, warnings
    import torch
    from torch.utils.data.datapipes.iter import IterableWrapper

    def settings():
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        return dict(os.environ), list(warnings.filters), list(sys.meta_path), handlers

    def check():
        assert not {"torchdata", "datasets"} & sys.modules.keys()
        for now, then in zip(settings(), before):
            assert now == then, (now, then)

    before = settings()
    from torchdata_ext import DataLoader, from_dataset
    check()
    ours = from_dataset(range(8)).sharding_filter().cached_map(abs, "1MiB").bounded_shuffle("1MiB")
    ours = ours.probe("loaded").bounded_prefetch("1MiB")
    assert sorted(ours) == [*range(8)]
    for dataset in (range(8), IterableWrapper(range(8)).shuffle().sharding_filter().map(abs), ours):
        loader = DataLoader(dataset, 2, num_workers=2, multiprocessing_context="fork")
        assert sorted(torch.cat(list(loader)).tolist()) == [*range(8)]
        check()
    """
    run_script(tmp_path, source)


def test_torchdata_imports_in_silence_and_registers_the_forms_that_are_listed(tmp_path):
    source = """
    import json, torchdata_ext
    from torch.utils.data import IterDataPipe, MapDataPipe
    from torchdata_ext._compat.torchdata_forms import FUNCTIONAL_FORMS

    def forms():
        return {(cls, name) for cls in (IterDataPipe, MapDataPipe) for name in cls.functions}

    listed, before = dir(torchdata_ext), forms()
    import torchdata.datapipes, torchdata.dataloader2
    registered = [name for _, name in forms() - before]

    starred = {}
    exec("from torchdata_ext import *", starred)
    assert {"DataLoader", "DataLoader2", "MemoryAwareReadingService"} <= {*torchdata_ext.__all__}
    assert starred.keys() - {"__builtins__"} == {*torchdata_ext.__all__} <= {*listed}
    print(json.dumps([registered, list(FUNCTIONAL_FORMS)]))
    """
    registered, listed = map(set, json.loads(run_script(tmp_path, source)))
    assert "header" in registered
    assert not registered - listed
    assert not listed - registered or not version("torchdata").startswith("0.9.")


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_torchdatas_forms_work_in_silence_after_importing_only_this_package(tmp_path, context):
    """The worker starts before any form is used, so each process imports torchdata by its own pipe."""
    source = """
    import sys
    from torch.utils.data.datapipes.map import SequenceWrapper
    from torchdata_ext import DataLoader, from_dataset

    def first(count):
        assert "torchdata" not in sys.modules
        return list(SequenceWrapper(range(9)).to_iter_datapipe().header(count))

    def load(pipe):
        return list(DataLoader(pipe, None, num_workers=1, multiprocessing_context=sys.argv[1]))

    if __name__ == "__main__":
        assert load(from_dataset([2]).map(first)) == [[0, 1]]
        assert "torchdata" not in sys.modules
        assert load(from_dataset(range(9)).header(3)) == [0, 1, 2]
    """
    run_script(tmp_path, source, context)
