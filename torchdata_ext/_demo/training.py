"""One training run, as a user would write it. The two runs differ only in `_loader`."""

import pickle
import sys
import time
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm

import torchdata_ext  # before torchdata, whose version differences it fixes
from torchdata_ext._demo.records import BATCH_SIZE, Row, Training
from torchdata_ext._demo.samples import load

# isort: split
from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper


def _loader(run: Training) -> DataLoader2:
    pipe = IterableWrapper(run.examples).shuffle().sharding_filter().map(load).batch(BATCH_SIZE).collate()
    if run.service == "stock":
        return DataLoader2(pipe, reading_service=MultiProcessingReadingService(num_workers=run.workers))
    service = torchdata_ext.MemoryAwareReadingService(num_workers=run.workers)
    return torchdata_ext.DataLoader2(pipe, reading_service=service)


def _model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, kernel_size=4, stride=4),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, kernel_size=3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 2, kernel_size=1),
        nn.Upsample(scale_factor=4, mode="bilinear"),
    )


def train(run: Training, reply: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model stands in for one on a GPU, which leaves the cores to the workers
    model = _model()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    loader = _loader(run)
    steps = run.epochs * len(run.examples) // BATCH_SIZE
    epochs = []
    label = f"{run.service:>5}"
    redraw_s = 0.1 if sys.stdout.isatty() else 5.0  # a log file keeps every redraw, so it gets fewer
    with tqdm(total=steps, desc=label, unit="batch", file=sys.stdout, mininterval=redraw_s) as progress:
        for number in range(1, run.epochs + 1):
            start = time.monotonic()
            losses = []
            for images, masks in loader:
                loss = nn.functional.cross_entropy(model(images), masks)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                progress.set_postfix(epoch=number, loss=f"{losses[-1]:.3f}", refresh=False)
                progress.update()
            epochs.append(Row(start, time.monotonic() - start, sum(losses) / len(losses)))
    reply.write_bytes(pickle.dumps(epochs))  # before shutdown, or the workers' exit looks like a failure
    loader.shutdown()


if __name__ == "__main__":
    request, reply = map(Path, sys.argv[1:])
    train(pickle.loads(request.read_bytes()), reply)
