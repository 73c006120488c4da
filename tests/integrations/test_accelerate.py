"""Our own ``DataLoader`` after ``accelerator.prepare()``."""

import gc
import itertools
import json

import pytest
import torch
from mishaps import notices
from support import MIB, run_script
from torch.utils import data

from integrations import trainings
from integrations.trainings import Noisy, NoisyStream
from torchdata_ext import DataLoader

accelerate = pytest.importorskip("accelerate")

EPOCHS = 3
CASES = {  # the dataset, our loader's arguments, and Accelerate's
    "plain": (Noisy, {"num_workers": 2}, {}),
    "no workers": (Noisy, {"mode": "auto"}, {}),
    "seedable": (Noisy, {"num_workers": 1, "persistent_workers": True}, {"use_seedable_sampler": True}),
    "torch mode": (Noisy, {"num_workers": 1, "mode": "torch"}, {}),
    "dispatched stream": (NoisyStream, {"num_workers": 2}, {}),
    "sharded stream": (NoisyStream, {"num_workers": 1}, {"dispatch_batches": False}),
    "stateful": (Noisy, {"num_workers": 1}, {"use_stateful_dataloader": True}),
}


def prepared(name, state=None):
    dataset, arguments, settings = CASES[name]
    configuration = accelerate.DataLoaderConfiguration(**settings)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    torch.manual_seed(0)
    loader = DataLoader(dataset(), 2, dataset is Noisy, memory_budget=3 * MIB, **arguments)
    if state is not None:
        loader.load_state_dict(state)
    return accelerator, accelerator.prepare(loader)


def steps(loader, first_epoch=0):
    """Each batch, with the state that is saved after it."""
    for epoch in range(first_epoch, EPOCHS):
        for batch in loader:
            yield epoch + loader.end_of_dataloader, batch["features"].tolist(), loader.state_dict()


def resumed_runs(name):
    """The unbroken run's batches, and for some of its steps those of a run that is resumed after it."""
    whole = list(steps(loader := prepared(name)[1]))
    stats, length, rests = loader.stats(), len(whole) // EPOCHS, {}
    for step in (2, length, length + 1, 2 * length - 1):
        epoch, _, state = whole[step - 1]
        loader = prepared(name)[1]
        loader.load_state_dict(json.loads(json.dumps(state)))
        rests[step] = [batch for _, batch, _ in steps(loader, epoch)]
    del loader
    gc.collect()
    return [batch for _, batch, _ in whole], rests, stats.memory_budget, len(stats.epochs)


def assert_resumed(name, whole, rests, budget, epochs):
    assert (budget, epochs) == (3 * MIB if "num_workers" in CASES[name][1] else 0, EPOCHS)
    for step, rest in rests.items():
        assert rest == whole[int(step) :], step


def indices(batches):
    return [round(row[0] * 22) for batch in batches for row in batch]


@pytest.mark.parametrize("name", CASES)
def test_it_keeps_its_engine_and_options_and_resumes_after_any_step(name):
    with notices() as said:
        whole, *rest = resumed_runs(name)
    assert_resumed(name, whole, *rest)
    assert sorted(indices(whole)) == sorted([*range(22)] * EPOCHS) and not said


def test_it_gives_the_items_that_it_gives_alone():
    loader = prepared("plain")[1]
    found = indices(batch for _, batch, _ in steps(loader))
    torch.manual_seed(0)
    alone = DataLoader(Noisy(), 2, True, num_workers=2)
    assert found == indices(batch["features"].tolist() for _ in range(EPOCHS) for batch in alone)
    assert isinstance(loader, DataLoader) and "pooled" in loader.explain().lower()


def test_a_state_that_was_loaded_before_prepare_is_kept():
    whole = list(steps(prepared("plain")[1]))
    assert [row[1] for row in steps(prepared("plain", whole[13][2])[1], 1)] == [row[1] for row in whole[14:]]


@pytest.mark.parametrize("name", ["stateful", "plain"])
def test_save_state_includes_it_if_that_was_asked_for(tmp_path, name):
    accelerator, loader = prepared(name)
    if name == "plain":
        accelerator.register_for_checkpointing(loader)
    rest = []
    for step, batch in enumerate(loader, 1):
        rest += [batch["features"].tolist()] * (step > 3)
        if step == 3:
            accelerator.save_state(tmp_path)
    accelerator, loader = prepared(name)
    if name == "plain":
        accelerator.register_for_checkpointing(loader)
    accelerator.load_state(tmp_path)
    assert [batch["features"].tolist() for batch in loader] == rest


def test_skip_first_batches_stays_on_the_engine():
    accelerator, loader = prepared("seedable")
    expected = [batch["index"].tolist() for batch in itertools.islice(prepared("seedable")[1], 4, None)]
    skipping = accelerator.skip_first_batches(loader, 4)
    assert [batch["index"].tolist() for batch in skipping] == expected
    assert skipping.stats().memory_budget == 3 * MIB


def test_torchs_loader_is_prepared_as_before():
    accelerator, _ = prepared("no workers")
    loader = accelerator.prepare(data.DataLoader(range(4), 2))
    assert type(loader.base_dataloader) is data.DataLoader and len(list(loader)) == 2


def test_accelerate_may_be_imported_after_the_loader_is_made(tmp_path):
    script = """
        from torchdata_ext import DataLoader

        loader = DataLoader(range(4), 2, device="meta")
        from accelerate.data_loader import prepare_data_loader

        loader = prepare_data_loader(loader)
        print(*(batch.device for batch in loader), loader.stats().epochs[0].batches)
    """
    assert run_script(tmp_path, script) == "meta meta 2\n"


ON_RANKS = ["plain", "seedable", "dispatched stream", "sharded stream"]


@pytest.mark.timeout(450)
def test_two_ranks_divide_each_epoch_and_resume(tmp_path):
    script = """
        from integrations.test_accelerate import ON_RANKS, gc, resumed_runs, trainings

        if __name__ == "__main__":
            gc.freeze()
            trainings.save_for_this_rank({name: resumed_runs(name) for name in ON_RANKS})
    """
    assert "UserWarning" not in trainings.on_two_ranks(tmp_path, script)
    ranks = trainings.saved_by_ranks(tmp_path)
    for name in ON_RANKS:
        for runs in ranks:
            assert_resumed(name, *runs[name])
        first, second = (indices(runs[name][0][:5]) for runs in ranks)
        assert len({*first, *second}) == 20


def test_an_automatic_worker_count_stays_automatic():
    loader = accelerate.Accelerator(cpu=True).prepare(DataLoader(Noisy(), 2, num_workers="auto"))
    assert indices(batch["features"].tolist() for batch in loader) == list(range(len(Noisy())))
    assert "Workers: " in loader.explain()
    assert "Workers: " in accelerate.skip_first_batches(loader, 1).explain()
    del loader
    gc.collect()
