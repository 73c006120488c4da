"""Reading and setting the states of Python's, NumPy's and torch's random generators."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
GLOBALS = (vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator)


def is_own(value: object) -> bool:
    """Whether this is a generator that can be seeded, and not a global one."""
    cls = type(value)
    seedable = issubclass(cls, GENERATORS) and not issubclass(cls, random.SystemRandom)
    return seedable and not any(value is generator for generator in GLOBALS)


def get_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def plain(state: Any) -> Any:
    """A state as lists and numbers, which can be compared."""
    if isinstance(state, dict):
        return [plain(value) for value in state.values()]
    return state.tolist() if isinstance(state, (np.ndarray, torch.Tensor)) else state
