"""Describes what a call will run."""

from collections.abc import Sequence

from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.ir import BatchDim, Shape, Step, with_batch
from tnlib.kernels import chain, layer_norm
from tnlib.runtime.checked import in_working_precision
from tnlib.runtime.executable import Executable
from tnlib.sizes import readable_bytes

_MOST_LINES = 40


def explain(
    executable: Executable, operands: Sequence[Tensor], batch: int, max_elements: int
) -> str:
    """Return a table of the steps, and of what runs each for operands like these at this batch."""
    plan, operands = executable.plan, in_working_precision(operands)
    fused = plan.region.steps if plan.region else ()
    shapes = (
        tuple(with_batch(it, batch) for it in plan.region.inputs.values()) if plan.region else ()
    )
    is_interpreted = executable.interpreter_for(shapes, operands, max_elements) is not None
    steps = [*plan.before, *fused, *plan.after]
    rows = [("step", "operation", "runs in", "does", "result", "flops")]
    for number, step in enumerate(steps):
        in_region = is_interpreted and 0 <= number - len(plan.before) < len(fused)
        name, engine = type(step.op).__name__, "bytecode" if in_region else _engine(step, operands)
        result = _spell(step.write_shapes[0]) + " ..." * (len(step.writes) > 1)
        flops = f"{step.op.flops(step, batch):,}"
        rows.append((str(number), name, engine, step.op.describe(), result, flops))
    if len(rows) > _MOST_LINES:
        engines = ", ".join(dict.fromkeys(row[2] for row in rows[_MOST_LINES - 10 : -10]))
        rows[_MOST_LINES - 10 : -10] = [("...", "", engines, "", "", "")]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = sum(step.op.flops(step, batch) for step in steps)
    largest = max(plan.largest_fixed, plan.largest_per_sample * batch)
    summary = (
        f"{total:,} flops at batch {batch}; largest temporary "
        f"{largest:,} elements ({readable_bytes(largest * operands[0].element_size())})"
    )
    return "\n".join([*plan.program.notes, *lines, summary])


def _engine(step: Step, operands: Sequence[Tensor]) -> str:
    if isinstance(step.op, ops.ChainProduct):
        return chain.backend_for(step.op.layout, operands)
    if isinstance(step.op, ops.LayerNorm):
        return layer_norm.backend_for(step.op, operands)
    return "torch"


def _spell(shape: Shape) -> str:
    return f"({', '.join('batch' if isinstance(size, BatchDim) else str(size) for size in shape)})"
