"""The photograph that the jpeg workload decodes."""

from importlib.util import find_spec
from pathlib import Path

from PIL import Image, ImageOps

_SIZE = (500, 375)
_QUALITY = 90


def sample_photo() -> Path | None:
    """Find scikit-learn's `china.jpg` (by danielbuechele, CC BY 2.0) without importing the package."""
    spec = find_spec("sklearn")
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).parent / "datasets" / "images" / "china.jpg"


def write_jpeg(source: Path, destination: Path) -> None:
    """Store any picture at the size and quality that the workload is defined for."""
    with Image.open(source) as picture:
        ImageOps.fit(picture.convert("RGB"), _SIZE).save(destination, "JPEG", quality=_QUALITY)
