"""The list of passes, and the plan that comes out of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

from tnlib.compiler import ops
from tnlib.compiler.ir import BatchDim, DynamicDim, Program, Step, batch_axes, numel
from tnlib.compiler.partition import Region, partition
from tnlib.compiler.passes.batching import batch_like_steps, unroll_stacks
from tnlib.compiler.passes.chain_fusion import fuse_chains, fuse_epilogue
from tnlib.compiler.passes.einsum_fusion import fuse_einsums
from tnlib.compiler.passes.exponents import defer_exponents
from tnlib.compiler.passes.factorized import expand_factorized
from tnlib.compiler.passes.ordering import choose_products, order_contractions
from tnlib.compiler.watch import Watch, choose_watch

Pass = Callable[[Program], Program]

PASSES: Sequence[Pass] = (
    expand_factorized,
    unroll_stacks,
    fuse_einsums,
    fuse_chains,
    fuse_epilogue,
    order_contractions,
    defer_exponents,
    batch_like_steps,
    choose_products,
)
ESSENTIAL_PASSES: Sequence[Pass] = (expand_factorized, fuse_einsums, order_contractions)


def lower(program: Program, passes: Sequence[Pass] = PASSES) -> Program:
    for rewrite in passes:
        program = rewrite(program)
    return program


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How to compute a program.

    Attributes:
        program: The program after the passes.
        before: Its steps before the region.
        region: Those that can run as one kernel.
        after: The others.
        watch: The values whose magnitudes a run measures.
        largest_fixed: Elements of the largest temporary that has no batch axis.
        largest_per_sample: Elements per sample of the largest temporary that has one.
    """

    program: Program
    before: Sequence[Step]
    region: Region | None
    after: Sequence[Step]
    watch: Watch
    largest_fixed: int
    largest_per_sample: int

    def is_separable(self, n_data: int) -> bool:
        """Return whether each row of the result depends on that row of the first inputs alone."""
        program = self.program
        axes = [batch_axes(program.shapes[value]) for value in (program.output, *program.inputs)]
        is_by_rows = axes == [(0,)] * (1 + n_data) + [()] * (len(axes) - 1 - n_data)
        return (
            n_data > 0 and is_by_rows and not any(it.op.mixes_samples(it) for it in program.steps)
        )


def make_plan(recorded: Program) -> Plan:
    program, largest = lower(recorded), {False: 0, True: 0}
    for step in (step for step in program.steps if not isinstance(step.op, ops.View)):
        for shape in (*step.write_shapes, *step.op.scratch(step)):
            is_batched = bool(batch_axes(shape))
            largest[is_batched] = max(largest[is_batched], numel(shape, 1))
    return Plan(program, *partition(program), choose_watch(program), largest[False], largest[True])


def result_sizes(program: Program) -> list[int | tuple[int, int]] | None:
    """Return each size of the result, or the input and axis that give it; None if values decide."""
    # Every batch axis gets a size of its own, by which it is recognized in the result.
    marks, origins, shapes = count(2), {}, {}
    for number, value in enumerate(program.inputs):
        sizes = list(program.shapes[value])
        for axis in batch_axes(program.shapes[value]):
            sizes[axis] = BatchDim(next(marks))
            origins[sizes[axis]] = (number, axis)
        shapes[value] = tuple(sizes)
    for op, reads, writes, *_ in program.steps:
        shapes.update(zip(writes, op.shapes([shapes[value] for value in reads]), strict=True))
    output = shapes[program.output]
    return None if DynamicDim in map(type, output) else [origins.get(size, size) for size in output]


def complex_inputs(program: Program) -> list[int]:
    """Return the positions of the inputs that make the result complex if they are."""
    reach = {program.output}
    for step in reversed(program.steps):
        if not step.op.is_real and not reach.isdisjoint(step.writes):
            reach.update(step.reads)
    return [number for number, value in enumerate(program.inputs) if value in reach]
