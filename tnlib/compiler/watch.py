"""Chooses the values whose magnitudes a run measures, to know that it stayed in range."""

from collections import defaultdict
from typing import NamedTuple

from tnlib.compiler import ops
from tnlib.compiler.ir import Program, Step, numel


class Watch(NamedTuple):
    """What to measure.

    Attributes:
        results: Products that a later step computes with. The last needs no watching: if it is out
            of range, so is the answer.
        factors: The other values that steps compute with.
        inputs: The positions of those among the inputs of the program.
        numbers: The plain numbers that steps take, or their inverses if those are larger.
        n_factors: The most of all these that are multiplied before the next is measured.
        has_exponents: Whether a result can be far smaller or larger than all of these.
    """

    results: frozenset[int] = frozenset()
    factors: frozenset[int] = frozenset()
    inputs: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()
    n_factors: int = 2
    has_exponents: bool = False


def choose_watch(program: Program) -> Watch:
    operands = _operands(program)
    used = {value for values in operands.values() for value in values}
    steps = {step.writes[0]: step for step in program.steps}
    results = {it: steps[it] for it in operands if it in used and steps[it].op.n_factors}
    skipped = _covered_by_the_next(results, operands)
    n_factors = max([2 + bool(skipped), *[step.op.n_factors for step in results.values()]])
    factors = frozenset(used - results.keys() if results else ())
    inputs = tuple(number for number, value in enumerate(program.inputs) if value in factors)
    ops_used = [step.op for step in results.values()]
    sizes = {float(abs(op.number)) or 1.0 for op in ops_used if isinstance(op, ops.WithNumber)}
    numbers = tuple(max(size, 1 / size) for size in sizes)
    scales = any(isinstance(step.op, ops.ApplyExponents) for step in program.steps)
    return Watch(frozenset(results.keys() - skipped), factors, inputs, numbers, n_factors, scales)


def _operands(program: Program) -> dict[int, set[int]]:
    """Map the first result of each step that computes to its operands, seen through movements."""
    origins: dict[int, set[int]] = {}
    operands = {}
    for op, reads, writes, *_ in program.steps:
        reads = reads[:1] if isinstance(op, ops.TakesExponents) else reads
        found = {origin for value in reads for origin in origins.get(value, (value,))}
        if isinstance(op, ops.Movement):
            origins.update(dict.fromkeys(writes, found))
        elif not op.checks_range:
            operands[writes[0]] = found
    return operands


def _covered_by_the_next(results: dict[int, Step], operands: dict[int, set[int]]) -> set[int]:
    """Return contractions, large ones first, that only enter measured products of three factors."""
    readers = defaultdict(list)
    for reader, values in operands.items():
        for value in values:
            readers[value].append(reader)
    einsums = {value for value, step in results.items() if isinstance(step.op, ops.Einsum)}
    skipped: set[int] = set()
    for value in sorted(einsums, key=lambda it: (-numel(results[it].write_shapes[0]), it)):
        reader, *others = readers[value]
        is_alone = skipped.isdisjoint({reader, *operands[reader], *operands[value]})
        if is_alone and reader in einsums and len(operands[reader]) > 1 and not others:
            skipped.add(value)
    return skipped
