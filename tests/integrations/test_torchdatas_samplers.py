"""The samplers of torchdata 0.11, whose iterators hold their state."""

from compat.test_versions import beside
from support import run_script

SCRIPT = """
    import itertools, warnings
    warnings.simplefilter("ignore")
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader, sampler as theirs
    from torchdata_ext import DataLoader

    def make(cls, batched, workers=0, **arguments):
        sampler = theirs.RandomSampler(range(8), generator=torch.Generator().manual_seed(1), **arguments)
        if batched:
            return cls(range(8), batch_sampler=theirs.BatchSampler(sampler, 3, False), num_workers=workers)
        return cls(range(8), 3, sampler=sampler, num_workers=workers)

    def two_epochs(loader):
        return [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]

    for batched, workers, replacement in itertools.product([False, True], [0, 1], [False, True]):
        whole = two_epochs(make(DataLoader, batched, workers, replacement=replacement))
        batches = [batch for batch, _ in whole]
        if not workers:
            theirs_whole = two_epochs(make(StatefulDataLoader, batched, replacement=replacement))
            assert batches == [batch for batch, _ in theirs_whole]
        for step in (1, 2, 3):
            loader = make(DataLoader, batched, workers, replacement=replacement)
            loader.load_state_dict(whole[step - 1][1])
            print([batch for batch, _ in two_epochs(loader)] == batches[step:])
"""


def test_the_next_epoch_has_its_own_order_after_a_resume_from_any_batch(tmp_path):
    assert run_script(tmp_path, SCRIPT, env=beside("0.11.0")).split() == ["True"] * 24
