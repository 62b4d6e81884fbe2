"""The state of the random generators that training draws from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_GENERATORS = torch.Generator | random.Random | np.random.Generator | np.random.RandomState


def generators_of(*owners: Any) -> list[Any]:
    """Return the generators that are attributes of some objects, such as a loader and its sampler."""
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    found = (value for value in values if isinstance(value, _GENERATORS))
    return [value for value in dict.fromkeys(found) if not isinstance(value, random.SystemRandom)]


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_states(generators: Sequence[Any], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


@contextmanager
def preserved(generators: Sequence[Any]) -> Iterator[None]:
    """Undo what is drawn from some generators meanwhile."""
    states = [state_of(generator) for generator in generators]
    try:
        yield
    finally:
        set_states(generators, states)


@contextmanager
def repeatable(generators: Sequence[Any], seed: int = 0) -> Iterator[None]:
    """Draw the same numbers each time, from these generators and the global ones, without a trace."""
    every = [torch.default_generator, random, np.random, *generators]
    with preserved(every):
        for generator in every:
            _seed(generator, seed % 2**32)
        yield
