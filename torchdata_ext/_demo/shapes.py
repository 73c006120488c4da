"""Generated training data: warm shapes to be found, among cool ones, on a noisy background."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from tqdm import tqdm

from torchdata_ext._demo.records import Example

_WIDTH, _HEIGHT = 400, 300
_SHAPES = 6


def write(folder: Path, count: int) -> list[Example]:
    rng = random.Random(0)
    grain = Image.fromarray(np.random.default_rng(0).integers(0, 256, (_HEIGHT, _WIDTH, 3), np.uint8))
    examples = []
    for number in tqdm(range(count), desc="writing pictures", unit="file", leave=False, disable=None):
        picture, mask = _draw(rng)
        picture_path, mask_path = folder / f"{number}.jpg", folder / f"{number}_mask.png"
        Image.blend(picture, grain, 0.2).save(picture_path, quality=85)
        mask.save(mask_path, compress_level=1)
        examples.append(Example(picture_path, mask_path))
    return examples


def _draw(rng: random.Random) -> tuple[Image.Image, Image.Image]:
    picture = Image.new("RGB", (_WIDTH, _HEIGHT), (rng.randint(60, 180),) * 3)
    mask = Image.new("L", picture.size)
    for _ in range(_SHAPES):
        warm = rng.random() < 0.5
        high, green, low = rng.randint(150, 255), rng.randint(40, 200), rng.randint(0, 110)
        circle = (rng.randrange(_WIDTH), rng.randrange(_HEIGHT), rng.randint(40, 100))
        corners, rotation = rng.randint(3, 8), rng.randrange(360)
        colour = (high, green, low) if warm else (low, green, high)
        ImageDraw.Draw(picture).regular_polygon(circle, corners, rotation, fill=colour)
        ImageDraw.Draw(mask).regular_polygon(circle, corners, rotation, fill=255 if warm else 0)
    return picture, mask
