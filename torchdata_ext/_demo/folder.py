"""Find the usable pictures, and their masks, in a user's folder.

The mask of `images/a/x.jpg` is `masks/a/x.png`; that of any `x.jpg` may also be `x_mask.png` beside it. If
any picture has a mask, only those that have one are used.
"""

import os
import random
import re
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from torchdata_ext._demo.records import Example
from torchdata_ext._demo.samples import decode
from torchdata_ext.monitor._outputs import CommandError

_PICTURE_SUFFIX = re.compile(r"\.(jpe?g|jfif|png|webp|avif|tiff?|bmp|gif|ppm|pgm)")
_FIX = (
    "give --images a folder of JPEG, PNG, WebP, TIFF, BMP or GIF files, or leave it out to use generated ones"
)


def read(folder: Path, limit: int) -> tuple[list[Example], list[str]]:
    """Return up to `limit` examples that decode, and sentences that say what was used and what was not."""
    folder = Path(os.path.abspath(os.path.expanduser(folder)))
    if not os.path.isdir(folder):
        problem = "is not a folder" if os.path.exists(folder) else "was not found"
        raise CommandError(f"{folder} {problem}: {_FIX}")
    found = [Example(picture, _mask_of(picture)) for picture in _pictures(folder)]
    if not found:
        raise CommandError(f"found no pictures in {folder}: {_FIX}")
    masked = [example for example in found if example.mask]
    usable, damaged = _check(masked or found, limit)
    if not usable:
        raise CommandError(f"no picture in {folder} can be read, for example {damaged[0]}: {_FIX}")

    notes = [f"Using {len(usable)} of the {len(found)} picture(s) in {folder}."]
    if damaged:
        notes.append(f"Skipped {len(damaged)} that cannot be read, for example {damaged[0]}.")
    if not masked:
        notes.append("Found no masks, so the target is derived from each picture: its brighter areas.")
    elif len(masked) < len(found):
        notes.append(f"The targets are the folder's masks. Left out {len(found) - len(masked)} without one.")
    else:
        notes.append("The targets are the folder's masks.")
    if len(usable) < limit:
        notes.append("Pictures are repeated to fill an epoch.")
    return usable, notes


def _pictures(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "masks")
        for name in sorted(names):
            path = Path(parent, name)
            wanted = not name.startswith(".") and not name.lower().endswith("_mask.png")
            if wanted and _PICTURE_SUFFIX.fullmatch(path.suffix.lower()) and os.path.isfile(path):
                yield path


def _mask_of(picture: Path) -> Path | None:
    stems = [picture.with_name(f"{picture.stem}_mask")]
    for parent in picture.parents:
        if parent.name == "images":
            stems.append(parent.with_name("masks") / picture.relative_to(parent).with_suffix(""))
    paths = (f"{stem}{suffix}" for stem in stems for suffix in (".png", ".PNG"))
    return next((Path(path) for path in paths if os.path.isfile(path)), None)


def _check(examples: list[Example], limit: int) -> tuple[list[Example], list[str]]:
    """Decode in a fixed random order until there are enough. That also warms the page cache for both runs."""
    usable: list[Example] = []
    damaged = []
    total = min(limit, len(examples))
    with tqdm(total=total, desc="checking pictures", unit="file", leave=False, disable=None) as progress:
        for example in random.Random(0).sample(examples, len(examples)):
            try:
                decode(example)
            except Exception as error:  # Pillow's decoders raise many types on damaged files
                name = example.picture.name + (" or its mask" if example.mask else "")
                damaged.append(f"{name} ({type(error).__name__})")
                continue
            usable.append(example)
            progress.update()
            if len(usable) == limit:
                break
    return usable, damaged
