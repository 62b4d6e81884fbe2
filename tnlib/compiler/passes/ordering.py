"""Orders contractions into steps of two operands, and chooses how torch runs each."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from opt_einsum import paths

from tnlib.compiler import cost, ops
from tnlib.compiler.builder import Builder, Rewriter
from tnlib.compiler.ir import BatchDim, Labels, Program, Term, label_sizes
from tnlib.compiler.passes.elimination import Merges, eliminate, has_hyperedge


def order_contractions(program: Program) -> Program:
    """Use the order that a search finds, or the written one if it is cheaper.

    Long products get exponents.
    """
    new = Rewriter(program)
    for step in program.steps:
        if isinstance(step.op, ops.Einsum):
            new.replace(step, _in_pairs(new, new.terms(step, step.op), step.op))
        elif isinstance(step.op, ops.Stack):
            new.replace(step, new.stack(new.reads(step)))
        else:
            new.copy(step)
    return new.rewritten()


def choose_products(program: Program) -> Program:
    """Make each einsum of two operands a ``BroadcastSum`` or a ``MatMul``."""
    new = Rewriter(program)
    for step in program.steps:
        if isinstance(step.op, ops.Einsum) and len(step.reads) == 2:
            sizes = label_sizes(step.op.inputs, step.read_shapes)
            kind, a, b = _product(step.op.output, sizes, *new.terms(step, step.op))
            new.replace(step, new.one(kind((a.labels, b.labels), step.op.output), a.value, b.value))
        else:
            new.copy(step)
    return new.rewritten()


def _product(
    output: Labels, sizes: dict[int, int], a: Term, b: Term
) -> tuple[type[ops.Einsum], Term, Term]:
    kept = [label for label in b.labels if label in a.labels and label in output]
    summed = [sizes[label] for label in b.labels if label not in output]
    for large, small in ((a, b), (b, a)):
        is_short = kept and summed and math.prod(summed) <= cost.MOST_BROADCAST_SUM
        if is_short and set(small.labels) <= set(large.labels):
            return ops.BroadcastSum, large, small
    rest = [k for k in b.labels + a.labels if (k in a.labels) != (k in b.labels)]
    return (ops.MatMul, b, a) if (*kept, *rest) == output else (ops.MatMul, a, b)


def _in_pairs(builder: Builder, terms: Sequence[Term], op: ops.Einsum) -> int:
    output = op.output
    terms = _reduce_each(builder, _without_idle_bonds(builder, terms, output), output)
    inputs = [term.labels for term in terms]
    sizes = label_sizes(inputs, [builder.shapes[term.value] for term in terms])
    candidates = [op.merges, _searched(inputs, output, sizes)]
    merges = min(candidates, key=lambda merges: _cost(inputs, output, sizes, merges))
    live, n_factors = dict(enumerate(terms)), [1] * len(terms)
    for i, j, labels in _walk(inputs, output, merges):
        pair = [live[i], live.pop(j)]
        labels = output if len(live) == 1 else labels
        value = builder.einsum(pair, labels)
        n_factors[i] += n_factors[j]
        if n_factors[i] > cost.MOST_FACTORS:
            kept = [isinstance(sizes[label], BatchDim) and label in output for label in labels]
            axes = [tuple(n for n, it in enumerate(kept) if it == side) for side in (False, True)]
            parts = builder.emit(ops.SplitExponent(axes[0]), value)
            value, n_factors[i] = builder.one(ops.ApplyExponents((axes[1],)), *parts), 1
        live[i] = Term(value, labels)
    return builder.einsum(list(live.values()), output)


def _without_idle_bonds(builder: Builder, terms: Sequence[Term], output: Labels) -> Sequence[Term]:
    """Drop bonds of size 1 if there are many. They cost nothing, so one value could gather them all."""
    sizes = label_sizes([t.labels for t in terms], [builder.shapes[t.value] for t in terms])
    idle = {label for label, size in sizes.items() if size == 1} - set(output)
    if len(idle) <= cost.MOST_IDLE_BONDS:
        return terms
    squeezed = []
    for value, labels in terms:
        for axis in reversed([axis for axis, label in enumerate(labels) if label in idle]):
            value = builder.one(ops.Reshape(axis, axis + 1, ()), value)
        squeezed.append(Term(value, tuple(label for label in labels if label not in idle)))
    return squeezed


def _reduce_each(builder: Builder, terms: Sequence[Term], output: Labels) -> list[Term]:
    """Take traces and sums that involve one operand alone."""
    n_uses = Counter(
        label for labels in [output, *[t.labels for t in terms]] for label in set(labels)
    )
    reduced = []
    for term in terms:
        kept = tuple([label for label in dict.fromkeys(term.labels) if n_uses[label] > 1])
        reduced.append(term if kept == term.labels else Term(builder.einsum([term], kept), kept))
    return reduced


def _searched(inputs: Sequence[Labels], output: Labels, sizes: dict[int, int]) -> Merges:
    if len(inputs) < 3:
        return [(0, 1)][: len(inputs) - 1]
    if has_hyperedge(inputs, output):
        return eliminate(inputs, output, sizes)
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
    n_uses = Counter(label for labels in [output, *inputs] for label in labels)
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
            n_uses.subtract(shared)
            kept = [label for label in shared if n_uses[label] > 1]
            live[i] = (*kept, *[label for label in a + b if label not in shared])
            yield i, j, live[i]


def _cost(inputs: Sequence[Labels], output: Labels, sizes: dict[int, int], merges: Merges) -> int:
    live, total = dict(enumerate(inputs)), 0
    for i, j, labels in _walk(inputs, output, merges):
        involved = tuple([sizes[label] for label in {*live[i], *live[j]}])
        total += cost.of_pair(involved, tuple([sizes[label] for label in labels]))
        live[i] = labels
    return total
