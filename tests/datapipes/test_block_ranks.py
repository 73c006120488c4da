"""The block shuffle on two real ranks, whose global generators differ."""

import importlib.util
import itertools

import pytest
import torch
import torch.distributed as dist
from launches import Forked
from support import restored
from torch.utils import data

from torchdata_ext import (
    BlockShuffleSampler,
    DataLoader,
    DataLoader2,
    MemoryAwareReadingService,
    from_dataset,
)

ITEMS = list(range(48))


def flat(batches):
    return [index for batch in batches for index in batch.tolist()]


def sampler_of_this_rank():
    return BlockShuffleSampler(ITEMS, 4, 2, num_replicas=2, rank=dist.get_rank())


def with_the_sampler():
    return DataLoader(ITEMS, 3, sampler=sampler_of_this_rank())


def under_the_service():
    pipe = from_dataset(ITEMS).block_shuffle(4, 2).sharding_filter().batch(3).collate()
    return DataLoader2(pipe, reading_service=MemoryAwareReadingService(0, distributed=True))


def resumed_from_the_first_ranks_state(make):
    loader = make()
    batches = iter(loader)
    start, state = flat(itertools.islice(batches, 3)), [loader.state_dict()]
    rest = flat(batches)
    dist.broadcast_object_list(state)
    assert flat(restored(make(), state[0])) == rest
    return start + rest


def by_ourselves():
    yield "sampler", lambda: resumed_from_the_first_ranks_state(with_the_sampler)
    yield "service", lambda: resumed_from_the_first_ranks_state(under_the_service)


def under_accelerate():
    import accelerate

    loader = data.DataLoader(ITEMS, 3, sampler=BlockShuffleSampler(ITEMS, 4, 2))
    return flat(accelerate.Accelerator(cpu=True).prepare(loader))


def under_lightning():
    import pytorch_lightning as lightning

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            trained.append(batch)
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trained, model = [], Model()
    model.weight = torch.nn.Parameter(torch.ones(()))
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", strategy="ddp", devices=2, **quiet)
    trainer.fit(model, with_the_sampler())
    assert flat(trained) == list(sampler_of_this_rank())
    return flat(trained)


def under_trainers():
    yield "accelerate", under_accelerate
    yield "lightning", under_lightning


@pytest.mark.parametrize("scenarios", [by_ourselves, pytest.param(under_trainers, marks=pytest.mark.slow)])
def test_the_ranks_get_every_item_once(scenarios, tmp_path):
    if scenarios is under_trainers and not all(
        map(importlib.util.find_spec, ("accelerate", "pytorch_lightning"))
    ):
        pytest.skip("it needs Accelerate and Lightning")
    launch = Forked(tmp_path, scenarios, 2)
    for name, _ in scenarios():
        first, second = launch[name]
        assert len(first) == len(second) and sorted(first + second) == ITEMS, name
