"""When a product is known to be right. It is written so that floats, tensors and Numba can run it."""

from typing import Any, NamedTuple

Number = Any  # A float or a bool, or a tensor that holds one.


class Magnitudes(NamedTuple):
    """The least absolute value among some entries, the smallest that is not zero, and the largest."""

    least: Number
    smallest: Number
    largest: Number


def stays_in_range(
    results: tuple[Number, Number, Number], smallest_term: Number, largest: Number, tiny: float
) -> Number:
    """Return whether sums of products are right to rounding, and stay so when they are normalized.

    Args:
        results: The magnitudes of the sums.
        smallest_term: No product of the factors, whole or partial, lies between this and zero.
        largest: At least 1, and no result or factor is larger.
        tiny: The smallest normal number.
    """
    least, smallest, _ = results
    loss_is_invisible = least / largest >= tiny * 2**24
    nothing_is_lost = (smallest_term >= tiny) & (smallest / largest >= tiny)
    return loss_is_invisible | nothing_is_lost
