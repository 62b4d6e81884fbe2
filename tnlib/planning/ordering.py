"""Orders a contraction into steps of two operands."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opt_einsum import paths

from tnlib.planning.builder import Builder
from tnlib.planning.program import Batch, Free, Labels, numel
from tnlib.planning.shapes import FLOPS_PER_ELEMENT, label_sizes

Merges = Sequence[tuple[int, int]]

_MOST_FACTORS = 8  # A product of more has its exponent split off, and then counts as one.
_MOST_IDLE_BONDS = 6  # A tensor can have 16 axes on some devices.


class Term(NamedTuple):
    """A value and its labels."""

    value: int
    labels: Labels


def contract(
    builder: Builder, terms: Sequence[Term], output: Labels, recorded: Merges | None = None
) -> tuple[int, list[Term]]:
    """Write the steps of a contraction, in opt_einsum's order or in ``recorded`` if cheaper.

    Returns:
        The result's mantissa, and the exponents that were split off along the way.
    """
    terms = _reduce_each(builder, _without_idle_bonds(builder, terms, output), output)
    inputs = [term.labels for term in terms]
    sizes = label_sizes(inputs, [builder.shapes[term.value] for term in terms])
    candidates = ([] if recorded is None else [recorded]) + [_searched(inputs, output, sizes)]
    merges = min(candidates, key=lambda merges: _cost(inputs, output, sizes, merges))

    live, n_factors, exponents = dict(enumerate(terms)), [1] * len(terms), []
    for i, j, labels in _walk(inputs, output, merges):
        a, b = live[i], live.pop(j)
        labels = output if len(live) == 1 else labels
        value = builder.einsum([a.value, b.value], [a.labels, b.labels], labels)
        n_factors[i] += n_factors[j]
        if n_factors[i] > _MOST_FACTORS:
            kept = tuple(k for k in labels if isinstance(sizes[k], Batch) and k in output)
            axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
            value, exponent = builder.emit("normalize", [value], axes)
            exponents.append(Term(exponent, kept))
            n_factors[i] = 1
        live[i] = Term(value, labels)
    (last,) = live.values()
    return builder.einsum([last.value], [last.labels], output), exponents


def _without_idle_bonds(builder: Builder, terms: Sequence[Term], output: Labels) -> Sequence[Term]:
    """Drop bonds of size 1 if there are many. They cost nothing, so one value could gather them all."""
    sizes = label_sizes([t.labels for t in terms], [builder.shapes[t.value] for t in terms])
    idle = {k for k, size in sizes.items() if size == 1 and not isinstance(size, Free)} - set(
        output
    )
    if len(idle) <= _MOST_IDLE_BONDS:
        return terms
    squeezed = []
    for value, labels in terms:
        for axis in reversed([axis for axis, label in enumerate(labels) if label in idle]):
            value = builder.one("unflatten", [value], axis, ())
        squeezed.append(Term(value, tuple(label for label in labels if label not in idle)))
    return squeezed


def _reduce_each(builder: Builder, terms: Sequence[Term], output: Labels) -> list[Term]:
    """Take traces and sums that involve one operand alone."""
    holders = Counter(
        label for labels in [output, *[t.labels for t in terms]] for label in set(labels)
    )
    reduced = []
    for value, labels in terms:
        kept = tuple(label for label in dict.fromkeys(labels) if holders[label] > 1)
        reduced.append(
            Term(value if kept == labels else builder.einsum([value], [labels], kept), kept)
        )
    return reduced


def _searched(inputs: Sequence[Labels], output: Labels, sizes: dict[int, int]) -> Merges:
    if len(inputs) < 3:
        return [(0, 1)][: len(inputs) - 1]
    # "auto" uses no randomness, so every process arrives at the same order.
    path = paths.auto([frozenset(labels) for labels in inputs], frozenset(output), sizes)
    groups, merges = list(range(len(inputs))), []
    for positions in path:
        *others, first = [groups.pop(position) for position in sorted(positions, reverse=True)]
        merges += [(first, other) for other in reversed(others)]
        groups.append(first)
    return merges


def _walk(
    inputs: Sequence[Labels], output: Labels, merges: Merges
) -> Iterator[tuple[int, int, Labels]]:
    """Yield the group that grows, the group that it absorbs, and the labels of their product."""
    holders = Counter(label for labels in [output, *inputs] for label in labels)
    live, parents = dict(enumerate(inputs)), list(range(len(inputs)))

    def group(operand: int) -> int:
        while parents[operand] != operand:
            parents[operand] = parents[parents[operand]]
            operand = parents[operand]
        return operand

    for first, second in merges:
        i, j = group(first), group(second)
        if i != j:
            a, b, parents[j] = live[i], live.pop(j), i
            shared = [label for label in a if label in b]
            holders.subtract(shared)
            kept = [label for label in shared if holders[label] > 1]
            live[i] = (*kept, *[label for label in a + b if label not in shared])
            yield i, j, live[i]


def _cost(inputs: Sequence[Labels], output: Labels, sizes: dict[int, int], merges: Merges) -> int:
    live, total = dict(enumerate(inputs)), 0
    for i, j, labels in _walk(inputs, output, merges):
        total += 2 * numel(tuple([sizes[label] for label in {*live[i], *live[j]}]))
        total += FLOPS_PER_ELEMENT * numel(tuple([sizes[label] for label in labels]))
        live[i] = labels
    return total
