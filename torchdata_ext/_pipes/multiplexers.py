"""Seeds torchdata's ``SampleMultiplexer``, which draws at random but has no ``set_seed``."""

import random

from torchdata_ext._compat import pipes_compat
from torchdata_ext._pipes import graph
from torchdata_ext._pipes.graph import Pipe
from torchdata_ext._rng import generators, seeding


class MultiplexerRandom(random.Random):
    """Stands for a multiplexer's generator, so that its draws in an epoch do not depend on earlier ones."""

    first_state: generators.State = None  # if the user has given a seed

    def __reduce__(self) -> tuple[object, ...]:
        return MultiplexerRandom, (0,), {"first_state": self.first_state}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)


def take_over(root: Pipe, seeded_too: bool) -> None:
    """In a copy of a graph, replace the generators of the multiplexers that have no seed, or of all."""
    for pipe in filter(pipes_compat.is_sample_multiplexer, graph.pipes(root)):
        is_seeded = not generators.came_from_entropy(pipe.random)
        if type(pipe.random) is random.Random and (seeded_too or not is_seeded):
            state, pipe.random = generators.get_state(pipe.random), MultiplexerRandom(0)
            pipe.random.first_state = state if is_seeded else None


def seed(root: Pipe, shared_seed: int, epoch: int) -> None:
    """A seed of the user's gives the first epoch as it would without a loader, and decides the later ones."""
    found = (pipe.random for pipe in graph.pipes(root) if pipes_compat.is_sample_multiplexer(pipe))
    for number, generator in enumerate(one for one in found if isinstance(one, MultiplexerRandom)):
        if generator.first_state is None:
            generator.seed(seeding.mix(shared_seed, number))
            continue
        generators.set_state(generator, generator.first_state)
        if epoch:
            generator.seed(seeding.mix(generator.getrandbits(64), epoch))
