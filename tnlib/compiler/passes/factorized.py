"""Lowers the product of a factorized weight and factorized features, without forming either.

Both stand for large arrays: blocks side by side, each a small network whose open labels are
flattened in row-major order. Each strategy is tried on shapes, and the cheapest is kept.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise

from tnlib.compiler import cost, layouts, ops
from tnlib.compiler.builder import Builder, Rewriter
from tnlib.compiler.ir import Program
from tnlib.compiler.passes.einsum_fusion import fuse_einsums
from tnlib.compiler.passes.ordering import order_contractions
from tnlib.compiler.passes.strategies import Factors, Features, Strategies, factors_of, sides

Strategy = Callable[[Strategies], int]


def expand_factorized(program: Program) -> Program:
    """Replace the steps on factorized tensors by ordinary ones."""
    if not any(isinstance(step.op, ops.FactorizedProduct | ops.Densify) for step in program.steps):
        return program
    new = Rewriter(program)
    for step in program.steps:
        if isinstance(step.op, ops.FactorizedProduct):
            new.replace(step, _product(new, step.op, new.reads(step)))
        elif isinstance(step.op, ops.Densify):
            new.replace(step, Strategies(new).densify(step.op, new.reads(step)))
        else:
            new.copy(step)
    return new.rewritten()


def _product(builder: Builder, op: ops.FactorizedProduct, reads: list[int]) -> int:
    writer, features = Strategies(builder), [[reads[i] for i in block] for block in op.features]
    weights = [factors_of(block, reads) for block in op.weight]
    widths = [math.prod(writer.sizes(weight)) // op.n_rows for weight in weights]
    if len(weights) == 1:
        groups = [features]
    elif widths == [writer.width([block]) for block in features]:
        groups = [[block] for block in features]
    else:
        whole, spans = writer.dense(features), pairwise(accumulate(widths, initial=0))
        groups = [[[builder.one(ops.Slice(1, a, b - a), whole)]] for a, b in spans]
    total, *others = map(partial(_cheapest, builder, op.n_rows), weights, groups)
    for other in others:
        total = builder.one(ops.Arithmetic("+"), total, other)
    return total


def _cheapest(builder: Builder, n_rows: int, weight: Factors, features: Features) -> int:
    def price(strategy: Strategy) -> int:
        trial = Builder()
        for shape in builder.shapes:
            trial.add_input(shape)
        program = fuse_einsums(trial.finish(strategy(Strategies(trial))))
        return cost.in_torch(order_contractions(program).steps)

    candidates = _candidates(Strategies(builder), n_rows, weight, features)
    return min(candidates, key=price)(Strategies(builder))


def _candidates(
    writer: Strategies, n_rows: int, weight: Factors, features: Features
) -> Iterator[Strategy]:
    yield lambda it: it.aligned(n_rows, weight, features, dense=True)
    if max(map(len, features)) == 1 or len({block[-1] for block in features}) > 1:
        return
    yield lambda it: it.aligned(n_rows, weight, features, dense=False)
    sizes, total = writer.sizes(weight), writer.width(features)
    width = writer.width([features[0][-1:]])
    for cut in range(1, len(sizes)):
        length = math.prod(sizes[cut:])
        copies, (front, _, crossing) = layouts.n_copies(total, length), sides(weight, cut)
        few = copies * (total // width + total // length) <= cost.MOST_REGROUPED_PIECES
        if front and few and (copies == 1 or not crossing):
            yield partial(
                Strategies.windowed, n_rows=n_rows, weight=weight, features=features, cut=cut
            )
