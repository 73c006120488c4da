"""The demo: the same training run under torchdata's reading service and under ours.

Importing this package needs neither Pillow nor tqdm, so that their absence can be explained.
"""

from importlib.util import find_spec

from torchdata_ext._demo.records import DemoError, Settings

__all__ = ["DemoError", "Settings", "run_demo"]

_EXTRA = {"PIL": "pillow", "tqdm": "tqdm"}  # module: distribution


def run_demo(settings: Settings) -> None:
    missing = [distribution for module, distribution in _EXTRA.items() if find_spec(module) is None]
    if missing:
        raise DemoError(f"the demo needs {' and '.join(missing)}: run `pip install {' '.join(missing)}`")

    from torchdata_ext._demo.comparison import compare

    compare(settings)
