"""The benchmarks. Run `python -m benchmarks --help` from the root of the checkout.

Each module in `suites/` is a benchmark. It declares, in the terms of `benchmark.py` and `options.py`, its
cases and the function that measures one. `parser.py` reads the command line, and `runner/` does the rest.
"""

import warnings

# torchdata's banner would be printed by every run.
warnings.filterwarnings("ignore", r"(?s).*modules are deprecated", module="torchdata")
# The jpeg workload draws from `random` on threads too, so that every loader runs the same code.
warnings.filterwarnings("ignore", "Loading has drawn from")
