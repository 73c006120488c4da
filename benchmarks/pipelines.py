"""Pipelines as programs write them, on real libraries. `suites/real.py` runs them with default arguments.

Each library is imported by the pipeline that uses it, since a larger process is slower to fork.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, TensorDataset


class Pipeline(NamedTuple):
    make: Callable[[int, Path], Any]  # the dataset, from its length and a scratch folder
    items: int
    batch_size: int
    target: float  # for torch's time over ours
    workers: int = 2
    shuffle: bool = True
    collate: Callable[[list[Any]], Any] | None = None


def _image_folder(items: int, folder: Path) -> Dataset:
    from PIL import Image
    from torchvision import datasets, transforms

    from benchmarks.photo import as_jpeg, sample_photo

    if (photo := sample_photo()) is None:  # as in the tests, which do not install it
        photo = folder / "noise.png"
        Image.effect_noise((500, 375), 20).save(photo)
    encoded = as_jpeg(photo)
    for index in range(items):
        (folder / str(index % 4)).mkdir(exist_ok=True)
        (folder / str(index % 4) / f"{index}.jpg").write_bytes(encoded)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    steps.append(transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return datasets.ImageFolder(folder, transforms.Compose(steps))


class _Augmented(Dataset):
    def __init__(self, items: int, folder: Path) -> None:
        import albumentations as a

        self.images = np.random.default_rng(0).integers(256, size=(items, 32, 32, 3), dtype=np.uint8)
        crop = [a.PadIfNeeded(40, 40), a.RandomCrop(32, 32)]
        self.transform = a.Compose([*crop, a.HorizontalFlip(), a.RandomBrightnessContrast(), a.Normalize()])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        return self.transform(image=self.images[index])["image"], index % 10


class _Source(Dataset):
    def __init__(self, items: int, seed: int) -> None:
        self.items, self.rng = items, np.random.default_rng(seed)
        self.points = np.ones((4096, 4), np.float32)

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Any:
        return self.points * np.float32(self.rng.uniform(0.9, 1.1)), index


def _sources(count: int) -> Callable[[int, Path], Dataset]:
    return lambda items, _: ConcatDataset([_Source(max(1, items // count), n) for n in range(count)])


class _Mixed(Dataset):
    """Several sources behind a class of the user's own, so that the loader cannot tell which has an item."""

    def __init__(self, items: int, folder: Path) -> None:
        self.items, self.sources = items, [_Source(items, number) for number in range(600)]

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Any:
        return self.sources[index % len(self.sources)][index]


def _tensors(*shape: int) -> Callable[[int, Path], Dataset]:
    return lambda items, _: TensorDataset(torch.rand(items, *shape), torch.arange(items))


class _Rows(Dataset):
    def __init__(self, items: int, folder: Path) -> None:
        self.features, self.labels = np.ones((items, 32), np.float32), np.arange(items)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        return torch.from_numpy(self.features[index]), self.labels[index]


class _NoisyRows(_Rows):
    def __getitem__(self, index: int) -> Any:
        return self.features[index] + np.float32(np.random.rand()), self.labels[index]


class _Detection(Dataset):
    def __init__(self, items: int, folder: Path) -> None:
        self.items = items

    def __len__(self) -> int:
        return self.items

    def __getitem__(self, index: int) -> Any:
        pixels = torch.full((3, 240 + index * 37 % 160, 320 + index * 53 % 160), index % 256).to(torch.uint8)
        count = 1 + index % 12
        return pixels / 255, {"boxes": torch.rand(count, 4), "labels": torch.randint(80, (count,))}


def _unzip(samples: list[Any]) -> Any:
    return tuple(zip(*samples, strict=True))


def _arrow_text(items: int, folder: Path) -> Any:
    import datasets

    rows = [list(range(16 + index * 7919 % 241)) for index in range(items)]
    return datasets.Dataset.from_dict({"input_ids": rows, "label": [index % 2 for index in range(items)]})


def _pad(samples: list[Any]) -> Any:
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": tokens, "label": torch.tensor([sample["label"] for sample in samples])}


PIPELINES = {
    "imagefolder": Pipeline(_image_folder, 512, 32, 1.1),
    "albumentations": Pipeline(_Augmented, 6000, 128, 1.0),
    "detection": Pipeline(_Detection, 256, 4, 1.6, collate=_unzip),
    "arrow_text": Pipeline(_arrow_text, 12_000, 32, 1.15, collate=_pad),
    "sixty_sources": Pipeline(_sources(60), 2400, 16, 1.35),
    "table": Pipeline(_tensors(32), 60_000, 256, 8, workers=0),
    "short_epochs": Pipeline(_tensors(3, 32, 32), 512, 64, 0.95, shuffle=False),
    # More of the same kinds.
    "six_sources": Pipeline(_sources(6), 2400, 16, 1.35),
    "600_sources": Pipeline(_sources(600), 2400, 16, 1.35),
    "600_mixed": Pipeline(_Mixed, 2400, 16, 1.0),
    "numpy_table": Pipeline(_Rows, 60_000, 256, 1.0, workers=0),
    "noisy_table": Pipeline(_NoisyRows, 60_000, 256, 1.0, workers=0),
}
