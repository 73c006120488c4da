"""Benchmarks against other loaders. Run `python -m benchmarks --help` from the root of the checkout."""

import warnings

# torchdata's banner would be printed by every run.
warnings.filterwarnings("ignore", r"(?s).*modules are deprecated", module="torchdata")
