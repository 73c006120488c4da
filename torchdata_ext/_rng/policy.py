"""What each mode lets a loader do to the user's code, as data. docs/modes.md has the user's view of it."""

from typing import NamedTuple


class Policy(NamedTuple):
    """Each part of a plan carries one. Code asks for the field that it needs, and never for the mode."""

    seeding: str  # the name that checkpoints store
    seeds_globals: bool = False  # for each sample, or for each epoch of a stream
    seeds_owned: bool = False  # the generators that the user's code owns too
    distinct_torch_seeds: bool = False  # no two samples of an epoch share the 32 bits that torch uses
    as_torch: bool = False  # workers start, are seeded once and fail as those of torch's DataLoader do
    as_stock: bool = False  # each worker is seeded in each epoch, as by torchdata's own service
    mends: bool = True  # the faults of torch and stock that ``mode="torch"`` keeps
    hooks: bool | None = None
    exact_resume: bool = True

    @property
    def seeds_rng_by_batch(self) -> bool:
        return self.as_torch and not self.mends


# By mode. Any other is ``SEEDS_ALL``.
OF_LOADERS = {None: Policy("torch", as_torch=True), "torch": Policy("torch", as_torch=True, mends=False)}
OF_GRAPHS = {
    None: Policy("globals", seeds_globals=True, distinct_torch_seeds=True),
    "torch": Policy("stock", as_stock=True, mends=False),
}
SEEDS_ALL = Policy("all", seeds_globals=True, seeds_owned=True)
