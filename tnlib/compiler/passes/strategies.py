"""The strategies to multiply a factorized weight by factorized features."""

import math
from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from operator import mul
from typing import NamedTuple

from tnlib.compiler import layouts, ops
from tnlib.compiler.builder import Builder
from tnlib.compiler.ir import Labels, Term, label_sizes

BATCH_LABEL = -1
_FIRST_FRESH = 1000  # Above the labels of any block.


class Factors(NamedTuple):
    """The factors of one block, and its open labels."""

    terms: list[Term]
    output: list[int]


Features = list[list[int]]  # For each block, the (batch, size) values of an outer product.


def factors_of(block: ops.FactorBlock, reads: Sequence[int]) -> Factors:
    terms = [Term(reads[i], labels) for i, labels in zip(block.operands, block.inputs, strict=True)]
    return Factors(terms, list(block.output))


def sides(weight: Factors, cut: int) -> tuple[list[Term], list[Term], Labels]:
    """Return the factors before a cut of the open labels, those after it, and what joins them."""
    later = set(weight.output[cut:])
    front = [term for term in weight.terms if later.isdisjoint(term.labels)]
    back = [term for term in weight.terms if not later.isdisjoint(term.labels)]
    early = {*weight.output[:cut], *[label for term in front for label in term.labels]}
    return front, back, tuple(dict.fromkeys(k for term in back for k in term.labels if k in early))


class Strategies:
    """Writes the steps of one strategy."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.fresh = builder, count(_FIRST_FRESH)

    def _size_of(self, terms: Sequence[Term]) -> dict[int, int]:
        return label_sizes([t.labels for t in terms], [self.builder.shapes[t.value] for t in terms])

    def sizes(self, factors: Factors) -> list[int]:
        size_of = self._size_of(factors.terms)
        return [size_of[label] for label in factors.output]

    def width(self, features: Features) -> int:
        return sum(
            math.prod(self.builder.shapes[value][1] for value in block) for block in features
        )

    def _joined(self, values: list[int]) -> int:
        return values[0] if len(values) == 1 else self.builder.one(ops.Concatenate(1), *values)

    def densify(self, op: ops.Densify, reads: Sequence[int]) -> int:
        """Form the whole array: ``(n_rows, width)``, or ``(batch, width)`` for features."""
        parts, n_rows = [], op.n_rows
        for factors in (factors_of(block, reads) for block in op.blocks):
            size = math.prod(self.sizes(factors))
            lead = [BATCH_LABEL] * (n_rows is None)
            value = self.builder.einsum(factors.terms, lead + factors.output)
            parts.append(
                self.builder.reshape(
                    value, len(lead), (size,) if n_rows is None else (n_rows, size // n_rows)
                )
            )
        return self._joined(parts)

    def _outer(self, block: Sequence[int]) -> int:
        terms = [Term(value, (BATCH_LABEL, i)) for i, value in enumerate(block)]
        product = self.builder.einsum(terms, [BATCH_LABEL, *range(len(block))])
        return self.builder.reshape(product, 1, [self.width([list(block)])])

    def _grid(self, features: Features) -> list[int]:
        """Return ``u`` and ``x`` with ``u ⊗ x`` equal to blocks that all end in ``x``."""
        x = features[0][-1]
        parts = [
            self._outer(b[:-1]) if b[:-1] else self.builder.one(ops.Ones(), x) for b in features
        ]
        return [self._joined(parts), x]

    def dense(self, features: Features) -> int:
        if len(features) > 1 and len({block[-1] for block in features}) == 1:
            return self._outer(self._grid(features))
        return self._joined([self._outer(block) for block in features])

    def aligned(self, n_rows: int, weight: Factors, features: Features, dense: bool) -> int:
        """Reshape factors until weight and features share labels, and contract them as one."""
        if dense:
            values = [self.dense(features)]
        else:
            values = features[0] if len(features) == 1 else self._grid(features)
        columns = [next(self.fresh) for _ in values]
        terms = [Term(v, (BATCH_LABEL, label)) for v, label in zip(values, columns, strict=True)]
        if dense and max(map(len, features)) > 1:
            self.builder.notes.append("expansion: formed, since that is cheapest")
        return self._against(n_rows, weight, Factors(terms, columns))

    def _against(self, n_rows: int, weight: Factors, features: Factors) -> int:
        """Contract a weight, whose open labels flatten to ``(n_rows, columns)``, with features."""
        wanted = list(accumulate([n_rows, *self.sizes(features)], mul))
        own = list(accumulate(self.sizes(weight), mul))
        fitting = [all(a % b == 0 or b % a == 0 for b in wanted) for a in own]
        n_factors, weight = len(weight.terms), self._merged(weight, fitting, features)
        cuts = sorted({1, *wanted, *[cut for cut, fits in zip(own, fitting, strict=True) if fits]})
        labels = {cut: next(self.fresh) for cut in cuts[1:]}
        parts = {high: high // low for low, high in pairwise(cuts)}

        def refined(factors: Factors, start: int) -> list[Term]:
            ends = pairwise(accumulate(self.sizes(factors), mul, initial=start))
            spans = {
                k: [c for c in parts if a < c <= b]
                for k, (a, b) in zip(factors.output, ends, strict=True)
            }
            return [self._split_axes(term, spans, labels, parts) for term in factors.terms]

        before, terms = [t.value for t in weight.terms], refined(weight, 1)
        how = "shared labels" if before == [t.value for t in terms] else "a reshape of its factors"
        if len(terms) < n_factors:
            how = "forming it" if len(terms) == 1 else "joining factors across the end of a row"
        self.builder.notes.append(f"weight: contracted through {how}")
        rows = [labels[cut] for cut in parts if cut <= n_rows]
        value = self.builder.einsum(terms + refined(features, n_rows), [BATCH_LABEL, *rows])
        return self.builder.reshape(value, 1, [n_rows])

    def _split_axes(
        self, term: Term, spans: dict[int, list[int]], labels: dict[int, int], parts: dict[int, int]
    ) -> Term:
        value, new = term.value, list(term.labels)
        for axis in reversed(range(len(new))):
            if (span := spans.get(new[axis])) is not None:
                if len(span) != 1:
                    sizes = tuple(parts[cut] for cut in span)
                    value = self.builder.one(ops.Reshape(axis, axis + 1, sizes), value)
                new[axis : axis + 1] = [labels[cut] for cut in span]
        return Term(value, tuple(new))

    def _merged(self, weight: Factors, fitting: list[bool], features: Factors) -> Factors:
        """Join each open label whose end does not fit with the next, by contracting their factors."""
        output: list[int] = []
        terms, group = weight.terms, []
        for position, (label, fits) in enumerate(zip(weight.output, fitting, strict=True)):
            group.append(label)
            if fits and len(group) > 1:
                joined = [term for term in terms if not set(group).isdisjoint(term.labels)]
                terms = [term for term in terms if term not in joined]
                outside = {*output, *weight.output[position + 1 :]}
                outside.update(k for term in terms + features.terms for k in term.labels)
                kept = [*dict.fromkeys(k for term in joined for k in term.labels if k in outside)]
                size = math.prod(self._size_of(joined)[k] for k in group)
                value = self.builder.reshape(
                    self.builder.einsum(joined, kept + group), len(kept), [size]
                )
                terms.append(Term(value, (*kept, label)))
            if fits:
                output, group = [*output, label], []
        return Factors(terms, output)

    def windowed(self, n_rows: int, weight: Factors, features: Features, cut: int) -> int:
        """Contract the factors after ``cut`` with stretches of the features; see ``Regrouping``."""
        builder, (front, back, crossing) = self.builder, sides(weight, cut)
        u, x = self._grid(features)
        length = math.prod(self.sizes(weight)[cut:])
        ranks = [self._size_of(back)[k] for k in crossing]
        grouping = layouts.regrouping(builder.shapes[u][1], builder.shapes[x][1], length)
        late = builder.reshape(
            self.builder.einsum(back, [*crossing, *weight.output[cut:]]),
            0,
            [math.prod(ranks), length],
        )
        stretches = builder.one(ops.Regroup(grouping, tuple(ranks)), u, x, late)
        builder.notes.append(
            f"expansion: regrouped into stretches of {length:,}, by {grouping.n_windows:,} shifted "
            "windows"
        )
        stretch, copy, group = next(self.fresh), next(self.fresh), next(self.fresh)
        if grouping.copies == 1:
            return self._finish(
                n_rows,
                front,
                weight.output[:cut],
                Term(stretches, (stretch, *crossing, BATCH_LABEL)),
            )
        early = builder.reshape(
            self.builder.einsum(front, weight.output[:cut]),
            0,
            [math.prod(self.sizes(weight)[:cut])],
        )
        numbers = layouts.stretch_numbers(n_rows, self.width(features), grouping)
        groups = ops.Reshape(0, 1, (n_rows // grouping.copies, grouping.copies))
        rows = builder.one(groups, builder.one(ops.Gather(numbers), early))
        stretches = builder.one(
            ops.Reshape(0, 1, (grouping.copies, grouping.n_stretches)), stretches
        )
        terms = [Term(rows, (group, copy, stretch)), Term(stretches, (copy, stretch, BATCH_LABEL))]
        return builder.reshape(self.builder.einsum(terms, [BATCH_LABEL, group, copy]), 1, [n_rows])

    def _finish(self, n_rows: int, front: list[Term], output: list[int], stretches: Term) -> int:
        """Contract the rest of the weight with the stretches, which may hold some of its open labels."""
        for label in (k for k in output if k in stretches.labels):
            size, inner = self._size_of([stretches])[label], next(self.fresh)
            identity = self.builder.one(ops.Identity(size), front[0].value)
            front = [*front, Term(identity, (label, inner))]
            stretches = Term(
                stretches.value, tuple(inner if k == label else k for k in stretches.labels)
            )
        return self._against(
            n_rows, Factors(front, output), Factors([stretches], [stretches.labels[0]])
        )
