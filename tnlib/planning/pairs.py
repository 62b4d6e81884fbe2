"""Turns a contraction of two operands into one matrix product."""

from functools import lru_cache
from typing import NamedTuple

from tnlib.planning.program import Labels


class Recipe(NamedTuple):
    """``(batch, left, summed) @ (batch, summed, right)``. An order of None changes nothing.

    ``summed`` holds the summed axes of each operand, before it is reordered.
    """

    a_order: Labels | None
    b_order: Labels | None
    out_order: Labels | None
    n_batch: int
    n_left: int
    summed: tuple[Labels, Labels]


def recipe_for(a: Labels, b: Labels, output: Labels) -> Recipe:
    """Plan a product in which each label is distinct within an operand, and shared or kept."""
    batch = [label for label in a if label in b and label in output]
    summed = [label for label in a if label in b and label not in output]
    left = [label for label in a if label not in b]
    right = [label for label in b if label not in a]

    def order(given: Labels | list[int], wanted: Labels | list[int]) -> Labels | None:
        return None if list(given) == list(wanted) else tuple(map(given.index, wanted))

    orders = order(a, batch + left + summed), order(b, batch + summed + right)
    axes = tuple(map(a.index, summed)), tuple(map(b.index, summed))
    return Recipe(*orders, order(batch + left + right, output), len(batch), len(left), axes)


@lru_cache(maxsize=1024)
def recipe_if_plain(inputs: tuple[Labels, ...], output: Labels) -> Recipe | None:
    """Like ``recipe_for``, or None if an operand needs a trace or a sum of its own first."""
    a, b = inputs
    is_plain = len(set(a)) + len(set(b)) == len(a + b) and set(a) ^ set(b) <= set(output)
    return recipe_for(a, b, output) if is_plain else None


def weighing_for(large: Labels, small: Labels, output: Labels) -> tuple[Labels, ...]:
    """Plan a product by broadcasting, where ``large`` has all the labels of ``small``.

    Returns:
        The order for ``small``, the axes that it lacks, the summed axes, and the result's order.
    """
    kept = [label for label in large if label in output]
    return (
        tuple(small.index(label) for label in large if label in small),
        tuple(axis for axis, label in enumerate(large) if label not in small),
        tuple(axis for axis, label in enumerate(large) if label not in output),
        tuple(map(kept.index, output)),
    )
