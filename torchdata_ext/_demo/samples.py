"""From a picture and its mask on disk to a pair of tensors."""

import random
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps

from torchdata_ext._demo.records import CROP_PX, Example

_RESIZED = (CROP_PX + 32, CROP_PX + 32)

# Odd EXIF data, palettes with transparency and very large pictures are readable, but would warn each time.
warnings.filterwarnings("ignore", module=r"PIL\.")


def load(example: Example) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a random crop, flipped half of the time: float32 channels and int64 classes."""
    pixels, classes = decode(example)
    top, left = (random.randint(0, side - CROP_PX) for side in classes.shape)
    window = np.s_[top : top + CROP_PX, left : left + CROP_PX]
    image, mask = torch.from_numpy(pixels[window]).permute(2, 0, 1), torch.from_numpy(classes[window])
    if random.random() < 0.5:
        image, mask = image.flip(-1), mask.flip(-1)
    return image.contiguous().float() / 255, mask.long()


def decode(example: Example) -> tuple[np.ndarray, np.ndarray]:
    """Return the upright, resized picture as 8-bit RGB, and its target as booleans."""
    picture = _rgb(_open(example.picture)).resize(_RESIZED, Image.Resampling.BILINEAR)
    if example.mask is None:
        brightness = np.asarray(picture.convert("L").filter(ImageFilter.BoxBlur(4)))
        return np.array(picture), brightness > brightness.mean()
    mask = _open(example.mask).resize(_RESIZED, Image.Resampling.NEAREST)
    if len(mask.getbands()) > 1:
        return np.array(picture), np.asarray(mask.convert("RGB")).max(axis=2) != 0
    return np.array(picture), np.asarray(mask) != 0


def _open(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        picture.draft(None, _RESIZED)  # a large JPEG decodes straight to a fraction of its size
        return ImageOps.exif_transpose(picture) or picture.copy()


def _rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        values = np.nan_to_num(np.asarray(picture, np.float32), posinf=0).clip(0)
        picture = Image.fromarray((values * (255 / (values.max() or 1))).astype(np.uint8))
    return picture.convert("RGB")
