"""Checks the sizes and counts that users give, and writes them for users."""

from collections.abc import Sequence
from numbers import Integral

MOST_SITES = 100_000
MOST_PARAMETERS = 4 * 10**9

Sizes = int | Sequence[int]


def positive(name: str, value: object, most: int | None = None) -> int:
    """Return ``value`` as an int, or raise."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if int(value) < 1 or (most is not None and int(value) > most):
        limit = "at least 1" if most is None else f"from 1 to {most:,}"
        raise ValueError(f"{name} must be {limit}, got {value}")
    return int(value)


def per_site(name: str, value: Sizes | None, count: int) -> list[int]:
    """Return ``count`` sizes, from one for all or from one each."""
    if value is None or isinstance(value, int | Integral | float | str):
        return [positive(name, value)] * count
    if len(value) != count:
        raise ValueError(f"{name} must be an integer or a list of {count}, got {len(value)} values")
    return [positive(name, size) for size in value]


def check_total(count: int) -> None:
    """Raise if a model would have too many parameters."""
    if count > MOST_PARAMETERS:
        raise ValueError(f"these sizes need {count:,} parameters; the limit is {MOST_PARAMETERS:,}")


def single(**sizes: object) -> None:
    """Raise unless each size that is given is one integer."""
    for name, size in sizes.items():
        if size is not None:
            positive(name, size)


def pair(name: str, value: object, least: int = 1) -> tuple[int, int]:
    """Return two sizes, from one for both or from one each."""
    both = value if isinstance(value, list | tuple) else (value, value)
    if len(both) != 2 or not all(isinstance(n, Integral) and int(n) >= least for n in both):
        raise ValueError(f"{name} must be one or two integers of at least {least}, got {value!r}")
    return int(both[0]), int(both[1])


def span(sizes: Sequence[int]) -> str:
    """Return sizes in short: ``10`` or ``3..10``."""
    low, high = min(sizes, default=1), max(sizes, default=1)
    return str(low) if low == high else f"{low}..{high}"


def readable_bytes(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} TB"
