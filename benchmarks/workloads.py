"""The workloads: what a sample is, how many there are, and how fast the consumer takes them.

A sleep in a sample stands for storage or a slow decoder, and lets many workers run on two cores. A sleep per
step stands for the GPU.

Torch is imported where it is used, so that a peer whose spawned workers have no need of it does not pay.
"""

import io
import random
import tarfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Sample = dict[str, Any]


def _image(index: int) -> Sample:
    return {"image": np.full((3, 224, 224), index, np.float32), "index": index}


def _jpeg(encoded: bytes, index: int) -> Sample:
    picture = Image.open(io.BytesIO(encoded)).convert("RGB")
    side = random.randint(224, min(picture.size))
    left, top = random.randint(0, picture.width - side), random.randint(0, picture.height - side)
    picture = picture.crop((left, top, left + side, top + side)).resize((224, 224), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture).transpose(2, 0, 1).astype(np.float32, order="C")
    pixels /= 255
    return {"image": pixels, "index": index}


def _tokens(index: int) -> Sample:
    return {"tokens": np.full(128, index, np.int64), "mask": np.ones(128, np.int64), "index": index}


def _skewed(index: int) -> Sample:
    time.sleep(0.2 if index % 61 == 0 else 0.004)
    return {"image": np.full((3, 64, 64), index, np.float32), "index": index}


def _segmentation(index: int) -> Sample:
    import torch

    # Tensors, not arrays: torch's aligned allocations are what leaves freed heap behind in workers.
    return {
        "image": torch.full((3, 256, 256), index, dtype=torch.float32),
        "mask": torch.full((256, 256), index, dtype=torch.int64),
        "index": index,
    }


def _clip(index: int) -> Sample:
    time.sleep(0.05)
    return {"clip": np.full((12, 3, 224, 224), index % 256, np.uint8), "index": index}


def _lidar(index: int) -> Sample:
    time.sleep(0.02)
    return {"points": np.full((16384, 4), index, np.float32), "index": index}


def _text(index: int) -> Sample:
    length = 16 + index * 7919 % 497  # from 16 to 512, in no order
    return {"tokens": np.full(length, index + 1, np.int64), "index": index}


def _pad(samples: list[Sample]) -> Sample:
    import torch

    sequences = [torch.from_numpy(sample["tokens"]) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    return {"tokens": tokens, "mask": tokens != 0, "index": torch.tensor([s["index"] for s in samples])}


def _read_shard(path: str) -> Iterator[Sample]:
    with tarfile.open(path, "r|") as archive:
        for member in archive:
            image = np.load(io.BytesIO(archive.extractfile(member).read()))
            yield {"image": image, "index": int(member.name.removesuffix(".npy"))}


def _write_shard(path: str, indices: range) -> None:
    with tarfile.open(path, "w") as archive:
        for index in indices:
            data = io.BytesIO()
            np.save(data, np.full((3, 64, 64), index % 256, np.uint8))
            member = tarfile.TarInfo(f"{index}.npy")
            member.size = data.tell()
            archive.addfile(member, io.BytesIO(data.getvalue()))


@dataclass(frozen=True)
class Workload:
    """A map-style dataset or a set of tar shards, with the settings under which every loader reads it."""

    load: Callable[..., Any]  # an index's sample, or a shard's samples
    items: int
    batch_size: int
    workers: int
    step_s: float
    epochs: int
    needs_photo: bool = False
    collate: Callable[[list[Sample]], Sample] | None = None  # None: the loader's own
    shards: int = 0
    paths: tuple[str, ...] = ()  # of the shards, once they are written
    service_arguments: dict[str, Any] = field(default_factory=dict)  # for this package's loaders
    peer_settings: dict[str, str] = field(default_factory=dict)  # by loader; see `loaders.Entry`

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Sample:
        return self.load(index)

    def scaled(self, scale: float) -> "Workload":
        """Multiply the number of items, keeping whole batches."""
        batches = max(1, round(self.items * scale / self.batch_size))
        return replace(self, items=batches * self.batch_size)

    def with_photo(self, jpeg: bytes) -> "Workload":
        return replace(self, load=partial(self.load, jpeg), needs_photo=False)

    def with_shards(self, folder: Path) -> "Workload":
        paths = tuple(str(folder / f"{number}.tar") for number in range(self.shards))
        for number, path in enumerate(paths):
            _write_shard(path, range(number, self.items, self.shards))
        return replace(self, paths=paths)


class AsyncWorkload(Workload):
    """One whose `load` is an `async def`."""

    async def __getitem__(self, index: int) -> Sample:
        return await self.load(index)


WORKLOADS = {
    "images": Workload(_image, items=8192, batch_size=64, workers=2, step_s=0, epochs=2),
    "jpeg": Workload(_jpeg, items=2048, batch_size=64, workers=2, step_s=0, epochs=2, needs_photo=True),
    "tokens": Workload(_tokens, items=65536, batch_size=32, workers=2, step_s=0, epochs=2),
    "skewed": Workload(
        _skewed,
        items=1600,
        batch_size=16,
        workers=8,
        step_s=0.016,
        epochs=3,
        service_arguments={"between_epochs": "prefetch"},
    ),
    "segmentation": Workload(_segmentation, items=640, batch_size=8, workers=4, step_s=0.01, epochs=8),
    "clips": Workload(
        _clip,
        items=1536,
        batch_size=32,
        workers=18,
        step_s=0.1,
        epochs=2,
        service_arguments={"prefetch_batches": 2},
    ),
    "lidar": Workload(_lidar, items=1600, batch_size=20, workers=10, step_s=0.02, epochs=2),
    "text": Workload(_text, items=32768, batch_size=32, workers=2, step_s=0, epochs=2, collate=_pad),
    "shards": Workload(_read_shard, items=8192, batch_size=64, workers=2, step_s=0, epochs=3, shards=16),
}
SPEED_WORKLOADS = ("images", "jpeg", "tokens", "skewed")
