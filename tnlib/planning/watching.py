"""Chooses the values whose magnitudes a run measures, to know that it stayed in range."""

from collections import defaultdict
from typing import NamedTuple

from tnlib.planning.program import Program, Step, numel
from tnlib.planning.shapes import COPIES, VIEWS

_PRODUCTS = {
    "arithmetic",
    "einsum",
    "normalize",
    "regroup",
    "renormalize",
    "rescale",
    "with_number",
}
_CHAINS = {"layer", "sweep"}  # They watch themselves.


class Watch(NamedTuple):
    """What to measure.

    Attributes:
        results: Products that a later step computes with. The last needs no watching: if it is out
            of range, so is the answer.
        factors: The other values that steps compute with.
        inputs: The positions of those among the inputs of the program.
        n_factors: The most of all these that are multiplied before the next is measured.
    """

    results: frozenset[int]
    factors: frozenset[int]
    inputs: tuple[int, ...]
    n_factors: int


def choose_watch(program: Program) -> Watch:
    operands = _operands(program)
    used = {value for values in operands.values() for value in values}
    products = {step.writes[0]: step for step in operands if step.kernel in _PRODUCTS}
    results = {value: step for value, step in products.items() if value in used}
    skipped = _covered_by_the_next(program, results, operands)
    has_triples = skipped or any(it.kernel in ("regroup", "rescale") for it in results.values())
    factors = frozenset(used - results.keys() if results else ())
    inputs = tuple(number for number, value in enumerate(program.inputs) if value in factors)
    return Watch(frozenset(results.keys() - skipped), factors, inputs, 3 if has_triples else 2)


def _operands(program: Program) -> dict[Step, set[int]]:
    """Map each step that computes to the values that it takes, seen through views and copies."""
    origins: dict[int, set[int]] = {}
    operands = {}
    for step in program.steps:
        reads = step.reads[:1] if step.kernel in ("log_abs", "rescale") else step.reads
        found = {origin for value in reads for origin in origins.get(value, (value,))}
        if step.kernel in VIEWS | COPIES:
            origins.update(dict.fromkeys(step.writes, found))
        elif step.kernel not in _CHAINS:
            operands[step] = found
    return operands


def _covered_by_the_next(
    program: Program, results: dict[int, Step], operands: dict[Step, set[int]]
) -> set[int]:
    """Return contractions, large ones first, that only enter measured products of three factors."""
    readers = defaultdict(list)
    for step, values in operands.items():
        for value in values:
            readers[value].append(step)
    contractions = {value for value, step in results.items() if step.kernel == "einsum"}
    skipped: set[int] = set()
    for value in sorted(contractions, key=lambda value: (-numel(program.shapes[value]), value)):
        (reader, *others) = readers[value]
        neighbours = {reader.writes[0], *operands[reader], *operands[results[value]]}
        is_once = not others and len(operands[reader]) > 1
        if is_once and reader.writes[0] in contractions and skipped.isdisjoint(neighbours):
            skipped.add(value)
    return skipped
