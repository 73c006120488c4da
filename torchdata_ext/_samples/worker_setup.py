"""What torch does in a worker that starts, up to the call of ``worker_init_fn``."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from torchdata_ext._compat import patches, pipes_compat, torch_compat
from torchdata_ext._rng import draws, generators, seeding
from torchdata_ext._rng.generators import GLOBALS
from torchdata_ext._rng.policy import Policy


@dataclasses.dataclass
class WorkerSetup:
    """What each worker of a DataLoader's plan does when it starts: ``get_worker_info()`` and ``init_fn``."""

    dataset: Any
    workers: int
    base_seed: int
    init_fn: Callable[[int], Any] | None
    in_caller: bool = False  # it is that of a shard in the calling process, which must stay as it is
    pipe_seed: int = 0  # under torch's seeding: that of a pipe's shuffles in the first epoch


def set_up(setup: WorkerSetup, worker: int, policy: Policy) -> list[generators.AnyGenerator]:
    """Return the global generators that ``worker_init_fn`` has seeded."""
    dataset = setup.dataset
    if policy.seeds_globals:
        generators.seed_globals(seeding.mix(setup.base_seed, worker))
        generators.reseed(torch.default_generator, setup.base_seed + worker)
    else:
        generators.seed_globals_as_torch(setup.base_seed, worker)
        torch_compat.seed_pipes_as_torch(dataset := pipes_compat.wrap_pipe(dataset), setup.pipe_seed)
    if not setup.in_caller:
        info = torch_compat.make_worker_info(worker, setup.workers, setup.base_seed + worker, dataset)
        torch_compat.set_worker_info(info)
        patches.PRIVATE_COLLATION.apply()
    if setup.init_fn is None:
        return []
    watch = draws.DrawWatch()
    setup.init_fn(worker)
    return [GLOBALS[number] for number in watch.moved_globals() if policy.seeds_globals]
