"""Short runs under Lightning and Accelerate, each resumed from every step and compared with the whole."""

import gc
import random
from pathlib import Path

import torch
from torch.utils import data

from torchdata_ext import DataLoader, DataLoader2, MemoryAwareReadingService, from_dataset

EPOCHS = 2


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def has_ranks():
    return torch.distributed.is_initialized()


class Rows(data.Dataset):
    def __init__(self, count, bad=(), draws=False):
        self.count, self.bad, self.draws = count, bad, draws

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        if row in self.bad:
            raise OSError("damaged")
        return row + random.random() / 2 if self.draws else row


class Stream(data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(100 * rank(), 100 * rank() + self.count))


class StatefulStream(data.IterableDataset):
    """Only its state tells which pass it is in."""

    def __init__(self, count):
        self.count, self.passes, self.row = count, 0, 0

    def __iter__(self):
        while self.row < self.count:
            self.row += 1
            yield 1000 * rank() + 100 * self.passes + self.row - 1
        self.passes, self.row = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "row": self.row}

    def load_state_dict(self, state):
        vars(self).update(state)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def indexed(batches, **arguments):
    rows = Rows(2 * batches * (1 + has_ranks()), draws="num_workers" in arguments)
    return DataLoader(rows, 2, True, **{"generator": seeded(batches + rank()), **arguments})


def sharing(generator, *lengths, **arguments):
    return [indexed(batches, generator=generator, **arguments) for batches in lengths]


def stream(batches, cls=Stream, **arguments):
    return DataLoader(cls(2 * batches), 2, generator=seeded(), **arguments)


def keep(row):
    return True


def graph(batches, sized=True):
    pipe = from_dataset(Rows(2 * batches * (1 + has_ranks()))).shuffle().sharding_filter()
    service = MemoryAwareReadingService(0, distributed=has_ranks())
    loader = DataLoader2((pipe if sized else pipe.filter(keep)).batch(2).collate(), reading_service=service)
    loader.seed(batches)
    return loader


def plain(batch):
    return (
        [plain(part) for part in batch]
        if isinstance(batch, list)
        else batch
        if batch is None
        else batch.tolist()
    )


# ---- Lightning

LOADERS = {
    "one": lambda: [indexed(3)],
    "one stream": lambda: [stream(3, StatefulStream)],
    "workers": lambda: [indexed(3, num_workers=1)],
    "persistent": lambda: [indexed(4, num_workers=1, persistent_workers=True), indexed(2, num_workers=1)],
    "one generator": lambda: sharing(seeded(), 2, 3),
    "one generator, with workers": lambda: sharing(seeded(), 2, 5, num_workers=1),
    "global generator": lambda: sharing(None, 2, 3),
    "global generator, mixed": lambda: [
        *sharing(None, 2),
        stream(4),
        graph(3),
        *sharing(None, 3, num_workers=1),
    ],
    "9 and 3": lambda: [indexed(9), indexed(3)],
    "2 and 5": lambda: [indexed(2), indexed(5)],
    "1 and 3": lambda: [indexed(1, mode="auto"), indexed(3, mode="auto")],
    "streams": lambda: [stream(2), stream(5)],
    "streams with states": lambda: [stream(5, StatefulStream), stream(2, StatefulStream)],
    "mixed": lambda: [indexed(3), stream(4), graph(2)],
    "graphs": lambda: [graph(5), graph(2)],
    "graphs without lengths": lambda: [graph(2, sized=False), graph(5, sized=False)],
    "bad samples": lambda: [DataLoader(Rows(8, bad=(2, 5, 7)), 1, on_error="skip")],
}
WAYS = "max_size_cycle", "max_size", "min_size"
MOMENTS = "on_train_batch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"


def fit(name, way, folder, checkpoint=None, moments=(), counts_steps=False, validation=None, **arguments):
    """The batches that were trained on, and each checkpoint with the number of those before it."""
    from lightning import pytorch as lightning

    trained, checkpoints = [], {}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def configure_optimizers(self):
            assert not counts_steps or self.trainer.estimated_stepping_batches
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch):
            trained.append(plain(batch))
            torch.rand(())  # as dropout does
            return self.weight.square()

        def validation_step(self, batch):
            pass

    def save(moment):
        def hook(self, trainer, *_):
            path = Path(folder, f"{moment}-{len(trained)}.ckpt")
            checkpoints[path] = len(trained)
            trainer.save_checkpoint(path)

        return hook

    saving = type("Saving", (lightning.Callback,), {moment: save(moment) for moment in moments})
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    quiet |= {"enable_checkpointing": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    on_ranks = {"strategy": "ddp", "devices": 2} if has_ranks() else {}
    arguments = {"max_epochs": EPOCHS, **quiet, **on_ranks, **arguments}
    trainer = lightning.Trainer(callbacks=[saving()], **arguments)
    loaders = lightning.utilities.CombinedLoader(LOADERS[name](), way)
    torch.manual_seed(checkpoint is not None)
    validation = DataLoader(Rows(2), 2, generator=seeded()) if validation is None else validation
    trainer.fit(Model(), loaders, validation, ckpt_path=checkpoint)
    for loader in loaders.flattened:
        loader.shutdown()
    return trained, checkpoints


def lightning_differences(name, way, folder, moments=MOMENTS, **arguments):
    """The number of steps, and each checkpoint after which a run gets other batches than the whole one."""
    whole, checkpoints = fit(name, way, folder, moments=moments, **arguments)
    differences = {}
    for path, step in checkpoints.items():
        if step < len(whole) and (rest := fit(name, way, folder, path, **arguments)[0]) != whole[step:]:
            differences[path.stem] = rest, whole[step:]
    gc.collect()
    return len(whole), differences


# ---- Accelerate

PREPARED = {  # the loaders, and Accelerate's configuration
    "indexed": (lambda: [indexed(3)], {}),
    "workers": (lambda: [indexed(3, num_workers=1)], {}),
    "out of order": (lambda: [indexed(3, num_workers=1, in_order=False, mode="pooled")], {}),
    "global generator": (lambda: [DataLoader(Rows(6), 2, True) for _ in range(2)], {}),
    "two": (lambda: [indexed(2), indexed(3)], {"use_seedable_sampler": True}),
    "split": (lambda: [indexed(2)], {"split_batches": True}),
    "dispatched": (lambda: [indexed(3)], {"dispatch_batches": True}),
    "dispatched with a rest": (lambda: [stream(5, StatefulStream)], {}),
    "dispatched pipe": (lambda: [DataLoader(from_dataset(Rows(12)).shuffle(), 2, generator=seeded())], {}),
    "sharded stream": (lambda: [stream(4)], {"dispatch_batches": False}),
    "bad samples": (lambda: [DataLoader(Rows(8, bad=(2, 5, 7)), 1, on_error="skip")], {}),
}


class Progress(dict):
    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update


def train(name, stateful, folder, checkpoint=None, saving_ranks=(0, 1)):
    """The loaders are read one after another, each followed by validation. Every step is saved."""
    import accelerate

    make, settings = PREPARED[name]
    configuration = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful, **settings)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=configuration)
    torch.manual_seed(0)
    *loaders, validation = accelerator.prepare(*make(), DataLoader(Rows(4), 2))
    progress, trained = Progress(passes=0), []
    accelerator.register_for_checkpointing(progress, *([] if stateful else loaders))
    if checkpoint is not None:
        accelerator.load_state(f"{folder}/{checkpoint}")
    for number in range(progress["passes"], EPOCHS * len(loaders)):
        for batch in (loader := loaders[number % len(loaders)]):
            trained.append(batch.tolist())
            torch.rand(())  # as dropout does
            if loader.end_of_dataloader:
                progress["passes"] = number + 1
                assert list(validation)
            if checkpoint is None and rank() in saving_ranks:
                accelerator.save_state(f"{folder}/{len(trained)}")
    accelerator.wait_for_everyone()
    return trained


def accelerate_differences(name, stateful, folder, **arguments):
    whole, differences = train(name, stateful, folder, **arguments), {}
    for step in range(1, len(whole)):
        if (rest := train(name, stateful, folder, step)) != whole[step:]:
            differences[step] = rest, whole[step:]
    gc.collect()
    return len(whole), differences
