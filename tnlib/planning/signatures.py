"""What a program returns, in terms of its inputs, for compilers that cannot look inside it."""

from itertools import count
from typing import NamedTuple

from tnlib.planning.program import Batch, Free, Program
from tnlib.planning.shapes import RULES


class Signature(NamedTuple):
    """The shape and kind of a result.

    Attributes:
        sizes: For each axis its size, or the input and the axis that give it.
        complex_inputs: The inputs that make the result complex if they are.
    """

    sizes: tuple[int | tuple[int, int], ...]
    complex_inputs: tuple[int, ...]


def signature_of(program: Program) -> Signature | None:
    """Return None if the program draws random signs, or values decide the shape of its result."""
    if any(step.kernel == "split" and "svdr" in step.settings for step in program.steps):
        return None
    # Every batch axis gets a size of its own, by which it is recognized in the result.
    marks, origins, shapes = count(2), {}, {}
    for number, value in enumerate(program.inputs):
        shape = shapes[value] = tuple(
            Batch(next(marks)) if isinstance(size, Batch) else size
            for size in program.shapes[value]
        )
        origins.update({n: (number, axis) for axis, n in enumerate(shape) if isinstance(n, Batch)})
    for step in program.steps:
        results = RULES[step.kernel](*step.settings, *[shapes[value] for value in step.reads])
        shapes.update(zip(step.writes, results, strict=True))
    output = shapes[program.output]
    if any(type(size) is Free for size in output):
        return None
    keeps_phase = {program.output}
    for step in reversed(program.steps):
        is_real = step.kernel == "log_abs" or (step.kernel, step.settings) == (
            "entrywise",
            ("abs",),
        )
        if not is_real and not keeps_phase.isdisjoint(step.writes):
            keeps_phase.update(step.reads)
    return Signature(
        tuple(origins[size] if isinstance(size, Batch) else size for size in output),
        tuple(number for number, value in enumerate(program.inputs) if value in keeps_phase),
    )
