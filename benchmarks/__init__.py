"""Benchmarks against other loaders. Run `python -m benchmarks --help` from the root of the checkout."""

import warnings

# torchdata's banner would be printed by every run.
warnings.filterwarnings("ignore", r"(?s).*modules are deprecated", module="torchdata")
# The jpeg workload draws from `random` on threads too, so that every loader runs the same code.
warnings.filterwarnings("ignore", "Loading has drawn from")


def allow_more_workers_than_cores() -> None:
    """Silence torch's warning: the workloads have them on purpose."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
