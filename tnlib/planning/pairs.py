"""Turns a contraction of two operands into one matrix product."""

from typing import NamedTuple

from tnlib.planning.program import Labels


class Recipe(NamedTuple):
    """``(batch, left, summed) @ (batch, summed, right)``. An order of None changes nothing."""

    a_order: Labels | None
    b_order: Labels | None
    out_order: Labels | None
    n_batch: int
    n_left: int
    n_summed: int


def recipe_for(a: Labels, b: Labels, output: Labels) -> Recipe:
    """Plan a product in which each label is distinct within an operand, and shared or kept."""
    batch = [label for label in a if label in b and label in output]
    summed = [label for label in a if label in b and label not in output]
    left = [label for label in a if label not in b]
    right = [label for label in b if label not in a]

    def order(given: Labels | list[int], wanted: Labels | list[int]) -> Labels | None:
        return None if list(given) == list(wanted) else tuple(map(given.index, wanted))

    orders = order(a, batch + left + summed), order(b, batch + summed + right)
    return Recipe(*orders, order(batch + left + right, output), len(batch), len(left), len(summed))
