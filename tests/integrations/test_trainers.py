"""Both loaders under a real Lightning Trainer."""

import gc
import json
import socket
import sys
import warnings

import pytest
import torch
from support import draws, is_gone, keep_all, numbers, start_script, wait_until
from torch.utils import data

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

lightning = pytest.importorskip("lightning.pytorch")
ModelCheckpoint = lightning.callbacks.ModelCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
COUNT, STEPS, EPOCHS = 11, 3, 3


class Samples(data.Dataset):
    def __init__(self, count=COUNT):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return draws(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(draws, range(info.id, COUNT, info.num_workers) if info else range(COUNT))


def piped(pipe, workers, **arguments):
    service = MemoryAwareReadingService(workers, "fork", **arguments)
    return DataLoader2(pipe.batch(4).collate(), reading_service=service)


def torch_style(dataset, workers, **arguments):
    context = "fork" if workers else None
    # By default the draws would come from the generators of training, which a checkpoint leaves out.
    arguments.setdefault("mode", None if workers else "auto")
    arguments.setdefault("generator", torch.Generator().manual_seed(torch.initial_seed()))
    return DataLoader(dataset, 4, num_workers=workers, multiprocessing_context=context, **arguments)


def shuffled(count, workers, seed=None, **arguments):
    generator = torch.Generator().manual_seed(torch.initial_seed() if seed is None else seed)
    return torch_style(Samples(count), workers, shuffle=True, generator=generator, **arguments)


LOADERS = {
    "DataLoader2": lambda workers: piped(from_dataset(Samples()).shuffle().sharding_filter(), workers),
    "DataLoader2 without a length": lambda workers: piped(
        numbers(COUNT).shuffle().filter(keep_all).sharding_filter().map(draws), workers
    ),
    "DataLoader": lambda workers: shuffled(COUNT, workers),
    "DataLoader without a length": lambda workers: torch_style(Stream(), workers),
}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        torch.rand(())  # as dropout does
        used = self.trainer.train_dataloader
        self.worker_pids = getattr(used, "reading_service", used).stats().worker_pids
        self.trained.append([self.current_epoch, batch["index"].tolist(), batch["python"].tolist()])
        return (self.weight * batch["torch"] - batch["index"]).square().mean()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated += batch["index"].tolist()


def fit(loader, validation=None, checkpoint=None, model=None, **arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    arguments = {"max_epochs": EPOCHS, "enable_checkpointing": "callbacks" in arguments, **arguments}
    model = model or Model()
    lightning.Trainer(accelerator="cpu", **quiet, **arguments).fit(
        model, loader, validation, None, checkpoint
    )
    return model


def keeping_all(folder, **arguments):
    return [ModelCheckpoint(folder, "{step}", auto_insert_metric_name=False, save_top_k=-1, **arguments)]


@pytest.fixture
def run(nothing_is_left):
    """Fit with new loaders, which only the end of the test shuts down."""
    loaders = []

    def run(name, seed, workers, **arguments):
        torch.manual_seed(seed)
        loaders.extend([LOADERS[name](workers), LOADERS[name](0)])
        return fit(*loaders[-2:], **arguments)

    yield run
    while loaders:
        loaders.pop().shutdown()


@pytest.mark.parametrize("name", LOADERS)
def test_fit_with_validation_sees_every_item_in_every_epoch(name):
    loader, validation = LOADERS[name](2), LOADERS[name](2)
    model = fit(loader, validation)
    epochs = [[row for row in model.trained if row[0] == epoch] for epoch in range(EPOCHS)]
    for batches in epochs:
        assert sorted(index for _, indices, _ in batches for index in indices) == list(range(COUNT))
    assert len({draw for _, _, values in model.trained for draw in values}) == EPOCHS * COUNT
    assert sorted(model.validated) == sorted([*range(COUNT)] * EPOCHS)
    loader.shutdown(), validation.shutdown()


# The arguments of ModelCheckpoint and of the Trainer, and the steps to resume from.
SAVED = {
    "mid-epoch": ({"every_n_train_steps": 1}, {}, [1, 5]),
    "on the last batch": ({"every_n_train_steps": 1}, {}, [3]),
    "at the end of an epoch": ({}, {}, [3, 6]),
    "at the end of an epoch, with max_steps": ({}, {"max_epochs": -1, "max_steps": 9}, [3]),
    "after validation": ({"save_on_train_epoch_end": False}, {}, [3]),
    "after validation in mid-epoch": ({}, {"val_check_interval": 2}, [5]),
    "in shortened epochs": ({"every_n_train_steps": 1}, {"limit_train_batches": 2}, [2, 3]),
}


@pytest.mark.each_value_once
@pytest.mark.parametrize("when", SAVED)
@pytest.mark.parametrize("name", LOADERS)
def test_a_resumed_fit_gets_the_batches_of_the_one_that_never_stopped(run, tmp_path, name, when):
    saving, arguments, steps = SAVED[when]
    workers = 2 if when in ("mid-epoch", "on the last batch") else 0
    whole = run(name, 0, workers, callbacks=keeping_all(tmp_path, **saving), **arguments)
    for step in steps:
        resumed = run(name, step, workers, checkpoint=tmp_path / f"{step}.ckpt", **arguments)
        assert [row[1:] for row in resumed.trained] == [row[1:] for row in whole.trained[step:]], step
        assert resumed.weight.item() == whole.weight.item()


def test_a_hooks_loader_that_shuffles_by_the_global_generator_finishes_its_epoch(tmp_path):
    class WithLoader(Model):
        def train_dataloader(self):
            return torch_style(Samples(), 1, shuffle=True)

    whole = fit(None, model=WithLoader(), callbacks=keeping_all(tmp_path, every_n_train_steps=4))
    resumed = fit(None, model=WithLoader(), checkpoint=tmp_path / "4.ckpt")
    assert resumed.trained[:2] == whole.trained[4:6]
    assert sorted(index for row in resumed.trained[2:] for index in row[1]) == list(range(COUNT))


@pytest.mark.parametrize("name", LOADERS)
def test_an_epoch_that_lightning_closed_early_is_followed_by_a_whole_one(run, tmp_path, name):
    """As after max_time or early stopping: Lightning counts the epoch as done, and resumes with the next."""
    stopped = run(name, 0, 0, callbacks=keeping_all(tmp_path), max_steps=4)
    resumed = run(name, 1, 0, checkpoint=tmp_path / "4.ckpt")
    assert sorted(index for row in resumed.trained for index in row[1]) == list(range(COUNT))
    assert sorted(resumed.validated) == list(range(COUNT))
    assert not {row[2][0] for row in resumed.trained} & {row[2][0] for row in stopped.trained}


def test_a_loader_may_be_changed_at_the_end_of_an_epoch(tmp_path):
    fit(shuffled(COUNT, 0), callbacks=keeping_all(tmp_path), max_epochs=1)
    with warnings.catch_warnings(record=True) as caught:
        assert len(fit(shuffled(16, 0), checkpoint=tmp_path / "3.ckpt").trained) == 8
    assert any("starts anew" in str(one.message) and "length=11" in str(one.message) for one in caught)


# ---- two ranks, which Lightning starts itself

ARGUMENTS = {
    "memory_budget": "3MiB",
    "prefetch_batches": 3,
    "between_epochs": "keep",
    "worker_memory_limit": "1GiB",
    "mode": "pooled",
    "max_restarts": 1,
}
RUNNING = []


class Hooked(Model):
    def train_dataloader(self):
        return shuffled(24, 2, seed=0, **ARGUMENTS)


def on_each_rank():
    """Fit, resume from mid-epoch and from an epoch's end, and leave the loaders running."""
    makers = {
        "argument": lambda: (shuffled(24, 2, seed=0, **ARGUMENTS), Model()),
        "hook": lambda: (None, Hooked()),
        "DataLoader2": lambda: (piped(from_dataset(Samples(25)).shuffle(), 2, distributed=True), Model()),
    }
    seen = {}
    gc.freeze()  # Lightning collects at every fit
    for name, make in makers.items():
        runs = []
        for step in (0, 4, 6):
            start = {"callbacks": keeping_all(name, every_n_train_steps=4) + keeping_all(name)}
            start = {"checkpoint": f"{name}/{step}.ckpt"} if step else start
            loader, model = make()
            validation = torch_style(Samples(8), 0)
            runs.append(fit(loader, validation, model=model, strategy="ddp", devices=2, **start))
        used = runs[0].trainer.train_dataloader
        stats = getattr(used, "reading_service", used).stats()
        RUNNING.append(runs[0].trainer)
        seen[name] = {
            "trained": [model.trained for model in runs],
            "validated": runs[0].validated,
            "ours": isinstance(used, DataLoader),
            "sampler": type(getattr(used, "sampler", None)).__name__,
            "arguments": {key: getattr(used, key, None) for key in ARGUMENTS},
            "budget": stats.memory_budget,
            "workers": runs[0].worker_pids,
        }
    return runs[0].global_rank, seen


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    script = """
        import json, logging, pathlib, warnings
        from integrations.test_trainers import on_each_rank

        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module="lightning")
        rank, seen = on_each_rank()
        pathlib.Path(f"{rank}.json").write_text(json.dumps(seen))
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    environment["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    folder = tmp_path_factory.mktemp("ddp")
    with start_script(folder, script, env=environment) as process:
        try:
            errors = process.communicate(timeout=400)[1]
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)], errors


@pytest.mark.timeout(450)
class TestTwoRanks:
    @pytest.mark.parametrize("name", ["argument", "hook"])
    def test_lightning_adds_its_sampler_and_keeps_our_arguments(self, ddp, name):
        for rank in ddp[0]:
            seen = rank[name]
            assert (seen["ours"], seen["sampler"]) == (True, "DistributedSampler")
            assert seen["arguments"] == ARGUMENTS
            assert (seen["budget"], len(seen["workers"])) == (3 << 20, 2)

    @pytest.mark.parametrize("name", ["argument", "hook", "DataLoader2"])
    def test_the_ranks_divide_each_epoch_and_resume_from_one_checkpoint(self, ddp, name):
        orders = [[] for _ in range(EPOCHS)]
        for rank in ddp[0]:
            whole, from_4, from_6 = rank[name]["trained"]
            assert (len(whole), from_4, from_6) == (EPOCHS * STEPS, whole[4:], whole[6:])
            for epoch, indices, _ in whole:
                orders[epoch] += indices
        assert all(len(set(order)) == len(order) == 24 for order in orders)
        assert len(set(map(tuple, orders))) == EPOCHS
        assert sorted(i for rank in ddp[0] for i in rank[name]["validated"]) == sorted([*range(8)] * EPOCHS)

    def test_the_ranks_split_the_machines_memory(self, ddp, make_loader):
        alone = make_loader(numbers(4).sharding_filter().batch(2))
        list(alone)
        for rank in ddp[0]:
            assert rank["DataLoader2"]["budget"] < 0.7 * alone.reading_service.stats().memory_budget

    def test_the_exit_is_clean_without_a_shutdown(self, ddp):
        ranks, errors = ddp
        assert [line for line in errors.splitlines() if "socket.cpp" not in line] == []
        pids = [pid for rank in ranks for seen in rank.values() for pid in seen["workers"]]
        assert len(pids) == 12
        wait_until(lambda: all(map(is_gone, pids)))


def test_an_automatic_worker_count_trains_as_a_fixed_one_and_survives_a_rebuilt_loader():
    from lightning.pytorch.utilities.data import _update_dataloader

    automatic, fixed = (
        fit(shuffled(COUNT, workers, seed=0, mode="auto"), max_epochs=2) for workers in ("auto", 1)
    )
    assert automatic.trained == fixed.trained and len(automatic.worker_pids) <= 2
    rebuilt = _update_dataloader(shuffled(COUNT, "auto"), data.SequentialSampler(range(COUNT)))
    assert "Workers: 2, of" in rebuilt.explain()
