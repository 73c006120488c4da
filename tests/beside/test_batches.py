"""Whatever torch lets one do to a batch works or raises, and never crashes or changes it."""

import pytest
import torch
from support import run_script

from torchdata_ext import DataLoader
from torchdata_ext._system import resources


def test_a_batch_survives_all_that_torch_can_do_to_it(tmp_path):
    """In a process of its own, since a failure is a segmentation fault."""
    source = """
    import contextlib, copy, io, itertools
    import numpy as np, torch
    from torchdata_ext import DataLoader

    class Rows(torch.utils.data.Dataset):
        def __init__(self, size):
            self.size = size

        def __len__(self):
            return 16

        def __getitem__(self, index):
            return torch.full((self.size,), float(index))

    def saved(batch):
        torch.save(batch, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    def queued(batch):
        queue = torch.multiprocessing.SimpleQueue()
        queue.put(batch)
        return queue.get()

    def resized(batch):
        with contextlib.suppress(RuntimeError):
            batch.view(-1).resize_(4 * batch.numel())
        return batch

    def stacked(samples):
        return torch.stack(samples)

    uses = [torch.Tensor.share_memory_, saved, queued, resized, torch.from_dlpack, copy.deepcopy]
    for mode, size, collate in itertools.product([None, "pooled"], [8, 1 << 16], [None, stacked]):
        kept = []
        loader = DataLoader(Rows(size), 2, num_workers=1, mode=mode, collate_fn=collate)
        for use, batch in zip(itertools.cycle(uses), loader):
            kept.append([batch.numpy(), np.from_dlpack(batch), use(batch)])
        del loader, batch
        for number, views in enumerate(kept):
            expected = np.repeat([[2.0 * number], [2.0 * number + 1]], size, 1)
            assert all(np.array_equal(view, expected) for view in views), (mode, size, number)
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_datasets_tensors_travel_as_torch_sends_them(method):
    many = [torch.zeros(2) for _ in range(300)]  # more than a fork server passes descriptors for
    dataset = [tensor[1:] for tensor in many] + [tensor[:1] for tensor in many]
    loader = DataLoader(dataset, 600, num_workers=1, persistent_workers=True, multiprocessing_context=method)
    assert [batch.flatten().tolist() for batch in loader] == [[0] * 600]
    for number, tensor in enumerate(many):
        tensor.add_(number)
    assert [batch.flatten().tolist() for batch in loader] == [[*range(300)] * 2]


def test_more_tensors_than_descriptors_are_copied_where_torch_fails(monkeypatch):
    monkeypatch.setattr(resources, "descriptor_limit", lambda: 1024)
    dataset = [torch.full((1,), number) for number in range(2000)]
    loader = DataLoader(dataset, 2000, num_workers=1, multiprocessing_context="forkserver")
    with pytest.warns(UserWarning, match=r"gets a copy.* it has 2,000 .* raise ulimit -n"):
        assert [batch.flatten().tolist() for batch in loader] == [[*range(2000)]]
    assert not any(tensor.is_shared() for tensor in dataset)
