"""Small real trainings on torch's own loader. Each returns its numbers, which install() must not change."""

import contextlib
import gc
import io
import json
import os
import random
import socket
import sys
import tarfile
from pathlib import Path

import numpy as np
import torch
from support import start_script
from torch.utils import data

import torchdata_ext


class Noisy(data.Dataset):
    """Each sample draws from all three global generators."""

    def __len__(self):
        return 22

    def __getitem__(self, index):
        features = torch.tensor([index / 22, random.random(), np.random.rand(), float(torch.rand(()))])
        return {"features": features, "labels": index % 2, "index": index}


class NoisyStream(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return map(Noisy().__getitem__, range(info.id, 22, info.num_workers) if info else range(22))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 2))

    def forward(self, features, labels, index=None):
        logits = self.layers(features)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def seed_everything(seed=0):
    random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)


def weights(model):
    return torch.cat([parameter.flatten() for parameter in model.parameters()]).tolist()


def with_trainer(folder, resume=None, **workers):
    import transformers

    seed_everything()
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    arguments = transformers.TrainingArguments(
        str(folder),
        **{f"dataloader_{name}": value for name, value in workers.items()},
        **{"num_train_epochs": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01, "use_cpu": True},
        **{"save_steps": 4, "logging_steps": 1, "eval_strategy": "epoch", "dataloader_pin_memory": False},
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=Tokens(22), eval_dataset=Tokens(9))
    trainer.train(resume)
    logged = [row.get("loss", row.get("eval_loss")) for row in trainer.state.log_history]
    return [loss for loss in logged if loss is not None], weights(model)


class Tokens(data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        tokens = [index, random.randrange(32), int(np.random.randint(32)), *torch.randint(32, (5,)).tolist()]
        return {"input_ids": tokens, "labels": tokens}


def with_accelerate(dataset=Noisy, **workers):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    seed_everything()
    model, loader = Net(), data.DataLoader(dataset(), 4, dataset is Noisy, **workers)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    losses = []
    for batches in (loader, accelerator.skip_first_batches(loader, 1), loader):
        for batch in batches:
            loss = model(**batch)["loss"]
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    return losses, weights(model)


def with_lightning(ranks=1, **workers):
    import lightning.pytorch as lightning

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def train_dataloader(self):
            return data.DataLoader(Noisy(), 4, shuffle=True, **workers)

        def training_step(self, batch):
            losses.append((loss := self.net(**batch)["loss"]).item())
            return loss

        validation_step = training_step

    lightning.seed_everything(0, workers=True, verbose=False)
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    strategy = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    trainer, model = lightning.Trainer(accelerator="cpu", max_epochs=2, **quiet, **strategy), Model()
    trainer.fit(model, val_dataloaders=data.DataLoader(Noisy(), 8, **workers))
    del os.environ["PL_GLOBAL_SEED"], os.environ["PL_SEED_WORKERS"]
    return losses, weights(model)


def write_shards(folder):
    for shard in range(4):
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for index in range(6 * shard, 6 * shard + 6):
                member, text = tarfile.TarInfo(f"{index}.cls"), str(index).encode()
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))
    return [str(folder / f"{shard}.tar") for shard in range(4)]


def with_webdataset(paths, **workers):
    import webdataset

    seed_everything()
    stream = webdataset.WebDataset(paths, shardshuffle=4, detshuffle=True, seed=1).decode()
    stream = stream.map(lambda row: Noisy()[row["cls"]]).to_tuple("features", "labels").batched(3)
    loader = (
        webdataset.WebLoader(stream, batch_size=None, **workers).unbatched().shuffle(5, seed=2).batched(4)
    )
    model, losses = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for features, labels in (batch for _ in range(2) for batch in loader):
        loss = model(features, torch.as_tensor(labels))["loss"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, weights(model)


def compared(training, **arguments):
    """Its numbers without install() and with it, what the engine ran, and the report."""
    runs = []
    for context in (contextlib.nullcontext, torchdata_ext.install):
        with context() as installed:
            runs.append(training(**arguments))
        gc.collect()  # trainers hold their loaders in cycles
    return *runs, [(stats.mode, len(stats.epochs)) for stats in installed.stats()], installed.report()


def on_two_ranks(folder, script, *launcher):
    """Run a script under torchrun, over loopback, and return its standard error."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--monitor_interval=0.2"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={port}", *launcher]
    environment = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with start_script(folder, script, launcher=torchrun, env=environment) as process:
        try:
            errors = process.communicate(timeout=400)[1]
        finally:
            process.terminate()
    assert process.returncode == 0, errors
    return errors


def save_for_this_rank(results):
    Path(f"{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def saved_by_ranks(folder):
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
