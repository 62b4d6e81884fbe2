"""Finds the region near the end of a program that the CPU can run as one kernel, from bytecode."""

from dataclasses import dataclass

from tnlib.compiler import cost, ops
from tnlib.compiler.ir import BatchDim, DynamicDim, Program, Shape, Step, batch_axes, numel


@dataclass(frozen=True, eq=False)
class Region:
    """Steps that the bytecode interpreter can run. None of them mixes samples.

    Attributes:
        steps: The steps.
        inputs: The shape of each value that they take from earlier ones. A batch axis comes first.
        output: The one value that later steps take from them.
    """

    steps: tuple[Step, ...]
    inputs: dict[int, Shape]
    output: int


def partition(program: Program) -> tuple[list[Step], Region | None, list[Step]]:
    """Return the steps before the region, the region, and the steps after it."""
    rest, after, fused = list(program.steps), list[Step](), list[Step]()
    output, awaited = program.output, set[int]()
    while rest and rest[-1].writes == (output,) and not _fuses(rest[-1]):
        after.insert(0, rest.pop())
        output, *others = after[0].reads
        awaited.update(others)
    for step in reversed(rest):
        if awaited.isdisjoint(step.writes) and _fuses(step):
            fused.append(step)
        else:
            awaited.update(step.reads)
    fused.reverse()
    written, shapes = {value for step in fused for value in step.writes}, program.shapes
    inputs = {it: shapes[it] for step in fused for it in step.reads if it not in written}
    computing = [step for step in fused if not isinstance(step.op, ops.View)]
    stored = [*inputs.values(), *[shape for step in computing for shape in step.write_shapes]]
    most_cells = max(cost.MOST_CELLS, cost.MOST_CELLS_PER_STEP * len(computing))
    if (
        len(computing) < cost.FEWEST_FUSED_STEPS
        or output not in written
        or any(batch_axes(shapes[value]) not in ((), (0,)) for value in (*inputs, output))
        or sum(numel(shape, 1) for shape in stored) > most_cells
    ):
        return list(program.steps), None, []
    before = [step for step in rest if step.writes[0] not in written]
    return before, Region(tuple(fused), inputs, output), after


def _fuses(step: Step) -> bool:
    """A value may have one batch axis and no other dynamic one. Results keep that axis."""
    for shape in {*step.read_shapes, *step.write_shapes}:
        dynamic = [type(size) for size in shape if isinstance(size, DynamicDim)]
        if dynamic not in ([], [BatchDim]) or 0 in shape:
            return False
    is_batched = any(map(batch_axes, step.read_shapes))
    return all(bool(batch_axes(it)) == is_batched for it in step.write_shapes) and step.op.fuses(
        step
    )
