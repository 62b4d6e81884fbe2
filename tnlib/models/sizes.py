"""Checks the sizes that models are given."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

MOST_SITES = 100_000
MOST_PARAMETERS = 4 * 10**9

Sizes = int | Sequence[int]


def positive(name: str, value: Any, most: int | None = None) -> int:
    """Return ``value`` as an int, or raise."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1 or (most is not None and int(value) > most):
        limit = "at least 1" if most is None else f"from 1 to {most:,}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return int(value)


def per_site(name: str, value: Any, count: int) -> list[int]:
    """Return ``count`` sizes, from one for all or from one each."""
    if value is None or isinstance(value, Integral | float | str):
        return [positive(name, value)] * count
    if len(value) != count:
        raise ValueError(f"{name} must be an integer or a list of {count}, got a list of {len(value)}")
    return [positive(name, size) for size in value]


def check_total(n_parameters: int) -> None:
    if n_parameters > MOST_PARAMETERS:
        raise ValueError(
            f"these sizes need {n_parameters:,} parameters, and the limit is {MOST_PARAMETERS:,}"
        )
