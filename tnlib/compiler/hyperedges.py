"""Finds the axes of weights that a program only multiplies along one index, and then sums."""

from collections import Counter, defaultdict
from collections.abc import Collection

from tnlib.compiler import ops
from tnlib.compiler.ir import Program, Step

Places = tuple[tuple[int, int], ...]  # Each is a value, and one of its axes.


def summed_together(program: Program, weights: Collection[int]) -> list[Places]:
    """Return the groups of axes that could lose an entry each, and so remove one term of a sum."""
    factors: dict[
        int, list[Places]
    ] = {}  # For each axis of a product, the axes that it runs along.

    def factors_of(value: int) -> list[Places]:
        rank = len(program.shapes[value])
        return factors.get(value) or [((value, axis),) for axis in range(rank)]

    sums, others = set[Places](), [program.output]
    for step in program.steps:
        if (product := _as_product(step)) is None:
            others += step.reads
            continue
        along: dict[int, Places] = defaultdict(tuple)
        for value, labels in zip(step.reads, product.inputs, strict=True):
            for label, places in zip(labels, factors_of(value), strict=True):
                along[label] += places
        factors[step.writes[0]] = [along.pop(label) for label in product.output]
        sums.update(tuple(sorted(places)) for places in along.values())
    uses = [*sums, *[places for value in others for places in factors_of(value)]]
    n_uses = Counter(place for places in uses for place in places)
    return [it for it in sums if all(n_uses[place] == 1 and place[0] in weights for place in it)]


def _as_product(step: Step) -> ops.Einsum | None:
    op, labels = step.op, tuple(range(len(step.read_shapes[0])))
    if isinstance(op, ops.Arithmetic | ops.WithNumber) and len(set(step.read_shapes)) == 1:
        divides = isinstance(op, ops.WithNumber) and op.operator == "/" and not op.reflected
        if op.operator == "*" or divides:
            return ops.Einsum((labels,) * len(step.reads), labels)
    return op if isinstance(op, ops.Einsum) else None
