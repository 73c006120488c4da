"""The photograph that the jpeg workload decodes."""

import io
import sys
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.benchmark import CannotRun
from benchmarks.loaders import PEERS_FOLDER

_SIZE = (500, 375)
_QUALITY = 90


def sample_photo() -> Path | None:
    """Find scikit-learn's `china.jpg` (by danielbuechele, CC BY 2.0) without importing the package."""
    paths = (Path(folder, "sklearn/datasets/images/china.jpg") for folder in (PEERS_FOLDER, *sys.path))
    return next(filter(Path.exists, paths), None)


def photograph(chosen: Path | None) -> bytes:
    """The picture of --photo, or else the sample photograph."""
    source = chosen or sample_photo()
    if source is None:
        raise CannotRun("jpeg needs a photograph: run `make bench`, which installs one, or pass --photo")
    try:
        return as_jpeg(source)
    except OSError as error:
        raise CannotRun(f"cannot read the photograph ({error}): pass another with --photo") from None


def as_jpeg(source: Path) -> bytes:
    """Any picture, at the size and quality that the workload is defined for."""
    with Image.open(source) as picture, io.BytesIO() as encoded:
        ImageOps.fit(picture.convert("RGB"), _SIZE).save(encoded, "JPEG", quality=_QUALITY)
        return encoded.getvalue()
