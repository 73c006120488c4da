"""What torch does in a worker that starts, up to the call of ``worker_init_fn``."""

import torch

from torchdata_ext._compat import torch_compat
from torchdata_ext._plan.parts import WorkerSetup
from torchdata_ext._rng import generators, seeding


def set_up(setup: WorkerSetup, worker: int) -> list[generators.AnyGenerator]:
    """Return the global generators that ``worker_init_fn`` has seeded."""
    generators.seed_globals(seeding.mix(setup.base_seed, worker))
    generators.reseed(torch.default_generator, setup.base_seed + worker)
    before = {id(g): generators.state_digest(g) for g in generators.GLOBALS if setup.init_fn is not None}
    _enter(setup, worker)
    return [g for g in generators.GLOBALS if before and before[id(g)] != generators.state_digest(g)]


def set_up_as_torch(setup: WorkerSetup, worker: int, shared_seed: int) -> None:
    generators.seed_globals_as_torch(setup.base_seed, worker)
    torch_compat.seed_pipes_as_torch(setup.dataset, shared_seed)
    _enter(setup, worker)


def _enter(setup: WorkerSetup, worker: int) -> None:
    info = torch_compat.make_worker_info(worker, setup.workers, setup.base_seed + worker, setup.dataset)
    if not setup.in_caller:
        torch_compat.set_worker_info(info)
        torch_compat.collate_privately()
    if setup.init_fn is not None:
        setup.init_fn(worker)
