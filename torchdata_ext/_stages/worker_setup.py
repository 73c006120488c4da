"""What torch does in a worker that starts, up to the call of ``worker_init_fn``."""

import torch

from torchdata_ext._compat import pipes_compat, torch_compat
from torchdata_ext._plan.parts import Policy, WorkerSetup
from torchdata_ext._rng import generators, seeding


def set_up(setup: WorkerSetup, worker: int, policy: Policy) -> list[generators.AnyGenerator]:
    """Return the global generators that ``worker_init_fn`` has seeded."""
    dataset, is_ours = setup.dataset, policy.seeding.is_ours
    if is_ours:
        generators.seed_globals(seeding.mix(setup.base_seed, worker))
        generators.reseed(torch.default_generator, setup.base_seed + worker)
    else:
        generators.seed_globals_as_torch(setup.base_seed, worker)
        torch_compat.seed_pipes_as_torch(dataset := pipes_compat.wrap_pipe(dataset), setup.pipe_seed)
    if not setup.in_caller:
        info = torch_compat.make_worker_info(worker, setup.workers, setup.base_seed + worker, dataset)
        torch_compat.set_worker_info(info)
        torch_compat.collate_privately()
    if setup.init_fn is None:
        return []
    before = {generator: generators.state_digest(generator) for generator in generators.GLOBALS if is_ours}
    setup.init_fn(worker)
    return [generator for generator, state in before.items() if state != generators.state_digest(generator)]
