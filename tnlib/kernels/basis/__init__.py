"""Expands each number into a few functions of it, in one pass over memory."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from torch import Tensor

from tnlib.kernels import bridge, trial

MOST_FUNCTIONS = 64
MOST_DEGREE = 5  # Sums of higher powers lose digits, which a recurrence keeps.


class Family(IntEnum):
    """What the rows of a table mean, for ``u = scale * (x - origin) + shift``."""

    POLYNOMIAL = 0  # The coefficients of the powers of u.
    PIECEWISE = (
        1  # For each cell floor(u), those of its fraction. The outer cells reach to infinity.
    )
    GAUSSIAN = 2  # The centres c of exp(-(u - c)²).
    INVERSE_QUADRATIC = 3  # The centres of 1 / (1 + (u - c)²).


class Basis(NamedTuple):
    """Some functions of a number. ``table`` has the axes ``(cell, row, function)``."""

    family: Family
    table: np.ndarray
    scale: float = 1.0
    shift: float = 0.0
    origin: float = 0.0


def coefficients(polynomials: Sequence[Polynomial]) -> np.ndarray:
    """Return ``(power, polynomial)``."""
    count = max(len(it.coef) for it in polynomials)
    return np.stack([np.pad(it.coef, (0, count - len(it.coef))) for it in polynomials], 1)


def expand(
    x: Tensor, basis: Callable[[], Basis | None], portable: Callable[[Tensor], Tensor]
) -> Tensor:
    """Map ``(batch, m)`` to ``(batch, m * n_functions)``, input by input, as ``portable`` does."""
    is_for_triton = trial.suits_triton([x])
    if not (is_for_triton or bridge.suits([x])) or (found := basis()) is None:
        return portable(x)

    def call() -> bridge.Compiled:
        module = bridge.imported(f"{__name__}.{'gpu' if is_for_triton else 'compiled'}")
        return module.BasisCall(found, portable)

    def on_the_grid() -> trial.Trial:
        return trial.Trial(
            call, [((8, 9), found.origin, found.origin + len(found.table) / found.scale)]
        )

    if is_for_triton and not (
        found.family == Family.PIECEWISE
        and trial.is_proven("splines", found.table.shape, x, on_the_grid)
    ):
        return portable(x)
    return bridge.run(call(), [x])[0]
