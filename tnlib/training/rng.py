"""The state of the random generators that training draws from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

_Own = torch.Generator | random.Random | np.random.Generator | np.random.RandomState
Generator = _Own | ModuleType  # random and numpy.random stand for their global generators.
_GLOBAL: dict[str, Generator] = {
    "torch": torch.default_generator,
    "python": random,
    "numpy": np.random,
}


def generators_of(*owners: object) -> list[Generator]:
    """Return the generators that are attributes of some objects, such as a loader and its sampler."""
    values = (value for owner in owners for value in getattr(owner, "__dict__", {}).values())
    found = (value for value in values if isinstance(value, _Own))
    return [value for value in dict.fromkeys(found) if not isinstance(value, random.SystemRandom)]


def state_of(generator: Generator) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def set_states(generators: Sequence[Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        else:
            (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _seed(generator: Generator, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)


@contextmanager
def preserved(generators: Sequence[Generator]) -> Iterator[None]:
    """Undo what is drawn from some generators meanwhile."""
    states = [state_of(generator) for generator in generators]
    try:
        yield
    finally:
        set_states(generators, states)


@contextmanager
def repeatable(generators: Sequence[Generator], seed: int = 0) -> Iterator[None]:
    """Draw the same numbers each time, from these generators and the global ones, without a trace."""
    every = [*_GLOBAL.values(), *generators]
    with preserved(every):
        for generator in every:
            _seed(generator, seed % 2**32)
        yield


def snapshot(device: torch.device, own: Sequence[Generator]) -> dict[str, object]:
    """Return the state of the global generators, the device's, and a loader's ``own``."""
    state = {name: state_of(generator) for name, generator in _GLOBAL.items()}
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return {**state, "kind": device.type, "own": [state_of(generator) for generator in own]}


def restore(state: dict[str, Any], device: torch.device, own: Sequence[Generator]) -> None:
    set_states(list(_GLOBAL.values()), [state[name] for name in _GLOBAL])
    if state["kind"] == device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state["device"], device)
    if "own" in state:  # Files of format 1 lack it.
        set_states(own, state["own"])
