"""Lowers the product of a factorized weight and factorized features, without forming either.

Both stand for large arrays: blocks side by side, each a small network whose open labels are
flattened in row-major order. Each way to lower the product is tried on shapes, and the cheapest
is kept.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from tnlib.planning import tables
from tnlib.planning.builder import Builder
from tnlib.planning.lowering import lower
from tnlib.planning.program import Program, Step
from tnlib.planning.shapes import cost
from tnlib.planning.ways import Features, Network, Writer, network_of, sides

_MOST_PIECES = 2 * 10**7


def expand_products(program: Program) -> Program:
    """Replace the steps on factorized tensors by ordinary ones."""
    if not any(step.kernel in ("product", "densify") for step in program.steps):
        return program
    builder = Builder()
    moved = builder.adopt_inputs(program)
    for step in program.steps:
        reads = [moved[value] for value in step.reads]
        if step.kernel == "product":
            moved[step.writes[0]] = _product(builder, step, reads)
        elif step.kernel == "densify":
            moved[step.writes[0]] = Writer(builder).densify(reads, *step.settings)
        else:
            builder.copy(step, moved)
    return builder.finish(moved[program.output])


def _product(builder: Builder, step: Step, reads: list[int]) -> int:
    n_rows, weights, blocks = step.settings
    writer, features = Writer(builder), [[reads[i] for i in block] for block in blocks]
    networks = [network_of(block, reads) for block in weights]
    widths = [math.prod(writer.sizes(network)) // n_rows for network in networks]
    if len(networks) == 1:
        groups = [features]
    elif widths == [writer.width([block]) for block in features]:
        groups = [[block] for block in features]
    else:
        whole, spans = writer.dense(features), pairwise(accumulate(widths, initial=0))
        groups = [[[builder.one("narrow", [whole], 1, a, b - a)]] for a, b in spans]
    total, *others = [
        _cheapest(builder, n_rows, *pair) for pair in zip(networks, groups, strict=True)
    ]
    for other in others:
        total = builder.one("arithmetic", [total, other], "+")
    return total


def _cheapest(builder: Builder, n_rows: int, weight: Network, features: Features) -> int:
    def price(way: Callable[..., int]) -> int:
        trial = Builder()
        for shape in builder.shapes:
            trial.add_input(shape)
        program = lower(trial.finish(way(Writer(trial))))
        return sum(cost(step, program.shapes) for step in program.steps)

    return min(_ways(Writer(builder), n_rows, weight, features), key=price)(Writer(builder))


def _ways(
    writer: Writer, n_rows: int, weight: Network, features: Features
) -> Iterator[Callable[..., int]]:
    given: dict[str, Any] = {"n_rows": n_rows, "weight": weight, "features": features}
    yield partial(Writer.aligned, **given, dense=True)
    if max(map(len, features)) == 1 or len({block[-1] for block in features}) > 1:
        return
    yield partial(Writer.aligned, **given, dense=False)
    sizes = writer.sizes(weight)
    total = writer.width(features)
    width = writer.width([features[0][-1:]])
    for cut in range(1, len(sizes)):
        length = math.prod(sizes[cut:])
        copies = tables.n_copies(total, length)
        head, _, crossing = sides(weight, cut)
        few = copies * (total // width + total // length) <= _MOST_PIECES
        if head and few and (copies == 1 or not crossing):
            yield partial(Writer.windowed, **given, cut=cut)
