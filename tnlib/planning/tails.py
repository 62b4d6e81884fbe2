"""Finds the steps at the end of a program that the CPU can run as one kernel, from a tape."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from tnlib.planning.program import Batch, Free, Program, Shape, Step, numel
from tnlib.planning.shapes import (
    COPIES,
    FLOPS_PER_CALL,
    FLOPS_PER_ELEMENT,
    VIEWS,
    cost,
    flops,
    temporaries,
)

# A tape is written from the address of every element of one sample. That pays for a few million
# elements, or for more if they are spread over many small steps.
_MOST_CELLS, _MOST_CELLS_PER_STEP = 1 << 22, 1 << 14
_FEWEST_STEPS = 2
_SUPPORTED = VIEWS | COPIES | {"log_abs", "normalize", "ones", "regroup", "rescale"}


@dataclass(frozen=True, eq=False)
class Tail:
    """The last steps of a program, none of which mixes samples.

    Attributes:
        program: The whole program.
        steps: The steps.
        inputs: The values that they take from earlier ones. A batch axis comes first.
        watched: The values whose magnitudes are wanted.
        batched: The position of the first input that has a batch axis.
        fixed_cost: Their work in torch at any batch size, in flops, apart from the calls.
        sample_cost: What each sample adds to that.
        tapes: The kernel's tapes, which it fills in.
        choices: Likewise, which of them it chose for each kind of call.
    """

    program: Program
    steps: tuple[Step, ...]
    inputs: tuple[int, ...]
    watched: frozenset[int]
    batched: int | None
    fixed_cost: int
    sample_cost: int
    tapes: dict[Any, Any] = field(default_factory=dict, repr=False)
    choices: dict[Any, Any] = field(default_factory=dict, repr=False)


def batch_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Batch)]


def find_tail(program: Program, watched: frozenset[int]) -> Tail | None:
    """Return all steps that a tape can hold, and that no other kind of step waits for."""
    shapes, awaited, steps = program.shapes, set[int](), []
    for step in reversed(program.steps):
        if awaited.isdisjoint(step.writes) and _fits_a_tape(step, shapes):
            steps.append(step)
        else:
            awaited.update(step.reads)
    steps.reverse()
    written = {value for step in steps for value in step.writes}
    inputs = tuple(dict.fromkeys(v for step in steps for v in step.reads if v not in written))
    computing = [step for step in steps if step.kernel not in VIEWS]
    stored = [*inputs, *[value for step in computing for value in step.writes]]
    most_cells = max(_MOST_CELLS, _MOST_CELLS_PER_STEP * len(computing))
    if (
        len(computing) < _FEWEST_STEPS
        or any(batch_axes(shapes[value]) not in ([], [0]) for value in (*inputs, program.output))
        or sum(numel(shapes[value], 1) for value in stored) > most_cells
    ):
        return None
    empty, single = [sum(_cost(step, shapes, batch) for step in steps) for batch in (0, 1)]
    batched = next((i for i, value in enumerate(inputs) if batch_axes(shapes[value])), None)
    return Tail(program, tuple(steps), inputs, watched, batched, empty, single - empty)


def _cost(step: Step, shapes: tuple[Shape, ...], batch: int) -> int:
    """Return how long one of torch's threads takes for a step, in flops.

    Unlike in ``cost``, inner temporaries count, and moving data counts twice beside arithmetic.
    """
    inner = sum(numel(shape, batch) for shape in temporaries(step, shapes)[len(step.writes) :])
    work = cost(step, shapes, batch) - FLOPS_PER_CALL + FLOPS_PER_ELEMENT * inner
    return 2 * work - flops(step, shapes, batch)


def _fits_a_tape(step: Step, shapes: tuple[Shape, ...]) -> bool:
    reads, writes = [[shapes[value] for value in values] for values in (step.reads, step.writes)]
    for shape in reads + writes:
        free = [type(size) for size in shape if isinstance(size, Free)]
        if free not in ([], [Batch]) or 0 in shape:
            return False
    is_batched = [bool(batch_axes(shape)) for shape in reads]
    if any(bool(batch_axes(shape)) != any(is_batched) for shape in writes):
        return False
    if step.kernel == "einsum":
        pairs = zip([*step.settings[0], step.settings[1]], reads + writes, strict=True)
        kinds = {
            (k, type(n)) for labels, shape in pairs for k, n in zip(labels, shape, strict=True)
        }
        batches = {k for k, kind in kinds if kind is Batch}
        return len(batches) <= 1 and all(kind is Batch for k, kind in kinds if k in batches)
    if step.kernel == "arithmetic":
        alike = reads[0] == reads[1] and batch_axes(reads[0]) == batch_axes(reads[1])
        return step.settings[0] != "/" and alike
    if step.kernel == "with_number":
        symbol, number, reflected = step.settings
        return isinstance(number, Real) and (symbol != "/" or (number != 0 and not reflected))
    if step.kernel in COPIES:
        return all(batch_axes(shape) == batch_axes(reads[0]) for shape in reads)
    if step.kernel == "regroup":
        return is_batched == [True, True, False]
    return step.kernel in _SUPPORTED
