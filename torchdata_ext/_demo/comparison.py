"""The demo from start to end: find the files, train twice, print the table."""

import math
import tempfile
import textwrap
from itertools import cycle, islice
from pathlib import Path

import torchdata_ext
from torchdata_ext._demo import folder, memory, shapes, table
from torchdata_ext._demo.records import BATCH_SIZE, CROP_PX, StockFailed, Training
from torchdata_ext._demo.watcher import run_and_watch
from torchdata_ext.monitor._outputs import CommandError


def compare(images: Path | None, epochs: int, samples: int, workers: int) -> None:
    # The stock service batches in each worker. Whole batches for all of them give both runs equal steps.
    unit = BATCH_SIZE * workers
    samples = math.ceil(samples / unit) * unit

    with tempfile.TemporaryDirectory(prefix="torchdata-ext-demo-") as name:
        scratch = Path(name)
        if images is None:
            examples = shapes.write(scratch, samples)
            notes = [f"Wrote {samples} JPEG pictures of shapes, with PNG masks, to a temporary folder."]
        else:
            examples, notes = folder.read(images, samples)
        _require_dataloader2()
        notes.append(
            f"Each service trains for {epochs} epoch(s) of {samples} random "
            f"{CROP_PX}x{CROP_PX} crops, in batches of {BATCH_SIZE}, with {workers} worker(s)."
        )
        print(*notes, sep="\n", flush=True)

        examples = list(islice(cycle(examples), samples))
        try:
            stock = run_and_watch(Training("stock", examples, epochs, workers), scratch)
        except StockFailed as failure:
            stock = None
            print(textwrap.fill(f"Stock failed. {failure}", table.WIDTH, break_on_hyphens=False), flush=True)
        ours = run_and_watch(Training("ours", examples, epochs, workers), scratch)
    print(table.render(stock, ours, memory.describe()))


def _require_dataloader2() -> None:
    try:
        torchdata_ext.DataLoader2  # noqa: B018  (if torchdata lacks it, the error gives the pip command)
    except ImportError as error:
        raise CommandError(" ".join(str(error).split())) from error
