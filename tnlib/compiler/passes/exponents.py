"""Keeps exponents apart from their mantissas until a step needs the true value.

They pass through contractions, cancel in ``Renormalize`` and are added in ``LogAbs``, so the
results of those two are right even where the true value is out of range.
"""

from tnlib.compiler import ops
from tnlib.compiler.builder import Rewriter
from tnlib.compiler.ir import Axes, Program

Pending = dict[Axes, tuple[int, ...]]  # The exponents that a value lacks, by their axes in it.


def defer_exponents(program: Program) -> Program:
    """Move each ``ApplyExponents`` as far towards the output as it can go."""
    new, pending = Rewriter(program), dict[int, Pending]()

    def taking(kind: type[ops.TakesExponents], value: int) -> int:
        pairs = [(axes, it) for axes, own in pending.get(value, {}).items() for it in own]
        op = kind(tuple(axes for axes, _ in pairs))
        return new.one(op, new.value_map[value], *[exponent for _, exponent in pairs])

    def true(value: int) -> int:
        return taking(ops.ApplyExponents, value) if pending.get(value) else new.value_map[value]

    for step in program.steps:
        op, first, result = step.op, step.reads[0], step.writes[0]
        lacking = pending.get(first, {})
        if isinstance(op, ops.ApplyExponents):
            mantissa, *exponents = new.reads(step)
            new.replace(step, mantissa)
            pending[result] = dict(lacking)
            for axes, exponent in zip(op.placements, exponents, strict=True):
                pending[result][axes] = (*pending[result].get(axes, ()), exponent)
        elif isinstance(op, ops.LogAbs):
            new.replace(step, taking(ops.LogAbs, first))
        elif isinstance(op, ops.Renormalize) and all(map(set(op.axes).isdisjoint, lacking)):
            new.copy(step)
        else:
            reads, carried = [], Pending()
            for operand, value in enumerate(step.reads):
                own = [
                    (op.carries(operand, axes), it) for axes, it in pending.get(value, {}).items()
                ]
                moved = [(axes, exponents) for axes, exponents in own if axes is not None]
                reads.append(new.value_map[value] if len(moved) == len(own) else true(value))
                for axes, group in moved if len(moved) == len(own) else ():
                    carried[axes] = carried.get(axes, ()) + group
            new.replace(step, *new.emit(op, *reads))
            pending[result] = carried
    return new.finish(true(program.output))
