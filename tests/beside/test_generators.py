"""A loader whose generator is shared with other code."""

import pytest
import torch

from torchdata_ext import DataLoader


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("taken", range(5))
def test_a_generator_that_training_also_draws_from_goes_on_from_the_save(taken, workers):
    def run(state=None):
        generator, seen, saved = torch.Generator().manual_seed(0), [], None
        loader = DataLoader(range(8), 2, True, num_workers=workers, generator=generator)
        if state is not None:
            loader.load_state_dict(state)
        for _ in range(2):
            batches = iter(loader)
            while True:
                saved = saved or (loader.state_dict() if len(seen) == taken else None)
                if (batch := next(batches, None)) is None:
                    break
                seen.append([batch.tolist(), torch.rand((), generator=generator).item()])
        return seen, saved

    whole, state = run()
    assert run(state)[0] == whole[taken:]
