"""Every change to another library is a patch that can be undone."""

from support import run_script


def test_undoing_all_patches_leaves_torch_as_it_was(tmp_path):
    source = """
    import warnings
    import torch
    from torch.utils import data
    from torch.utils.data._utils import collate, worker
    from torch.utils.data.datapipes import iter as pipes
    from torch.utils.data.datapipes.utils import common

    def state():
        tables = data.IterDataPipe.functions, data.MapDataPipe.functions, collate.default_collate_fn_map
        owners = data.DataLoader, data.dataloader._BaseDataLoaderIter, pipes, common
        function = worker.get_worker_info
        return [
            *((type(table), dict(table)) for table in tables),
            *(dict(vars(owner)) for owner in owners),
            (function.__code__, function.__kwdefaults__),
            list(warnings.filters),
        ]

    class Stream(data.IterableDataset):
        def __iter__(self):
            yield data.get_worker_info().id

    before = state()
    import torchdata_ext
    from torchdata_ext._compat import patches

    torchdata_ext.install()
    assert list(torchdata_ext.DataLoader(Stream(), None, num_shards=2)) == [0, 1]
    patches.PRIVATE_COLLATION.apply()
    patches.QUIET_TORCHDATA.apply()
    assert sum(old != new for old, new in zip(before, state())) >= 7
    for patch in vars(patches).values():
        if isinstance(patch, patches.Patch):
            patch.undo()
    assert state() == before
    """
    run_script(tmp_path, source)
