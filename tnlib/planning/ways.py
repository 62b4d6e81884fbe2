"""Writes each way to multiply a factorized weight by factorized features."""

import math
from collections.abc import Sequence
from itertools import accumulate, count, pairwise
from operator import mul
from typing import NamedTuple

from tnlib.planning import tables
from tnlib.planning.builder import Builder
from tnlib.planning.ordering import Term
from tnlib.planning.program import Labels
from tnlib.planning.shapes import label_sizes

BATCH_LABEL = -1
_FIRST_FRESH = 1000  # Above the labels of any block.


class Block(NamedTuple):
    """A small network: positions among the step's operands, their labels, and the open ones."""

    operands: tuple[int, ...]
    inputs: tuple[Labels, ...]
    output: Labels


class Network(NamedTuple):
    terms: list[Term]
    output: list[int]


Features = list[list[int]]  # For each block, the (batch, size) values of an outer product.


def network_of(block: Block, reads: Sequence[int]) -> Network:
    terms = [Term(reads[i], labels) for i, labels in zip(block.operands, block.inputs, strict=True)]
    return Network(terms, list(block.output))


def sides(weight: Network, cut: int) -> tuple[list[Term], list[Term], Labels]:
    """Return the factors before a cut of the open labels, those after it, and what joins them."""
    late = set(weight.output[cut:])
    head = [term for term in weight.terms if late.isdisjoint(term.labels)]
    tail = [term for term in weight.terms if not late.isdisjoint(term.labels)]
    early = {*weight.output[:cut], *[label for term in head for label in term.labels]}
    return head, tail, tuple(dict.fromkeys(k for term in tail for k in term.labels if k in early))


class Writer:
    """Writes the steps of one way."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.fresh = builder, count(_FIRST_FRESH)

    def _size_of(self, terms: Sequence[Term]) -> dict[int, int]:
        return label_sizes([t.labels for t in terms], [self.builder.shapes[t.value] for t in terms])

    def sizes(self, network: Network) -> list[int]:
        size_of = self._size_of(network.terms)
        return [size_of[label] for label in network.output]

    def width(self, features: Features) -> int:
        return sum(
            math.prod(self.builder.shapes[value][1] for value in block) for block in features
        )

    def _contract(self, terms: Sequence[Term], output: Sequence[int]) -> int:
        return self.builder.einsum(
            [t.value for t in terms], [t.labels for t in terms], tuple(output)
        )

    def _joined(self, values: list[int]) -> int:
        return values[0] if len(values) == 1 else self.builder.one("concatenate", values, 1)

    def densify(self, reads: Sequence[int], n_rows: int | None, blocks: Sequence[Block]) -> int:
        """Form the whole array: ``(n_rows, width)``, or ``(batch, width)`` for features."""
        parts = []
        for network in (network_of(block, reads) for block in blocks):
            size = math.prod(self.sizes(network))
            lead = [BATCH_LABEL] * (n_rows is None)
            value = self._contract(network.terms, lead + network.output)
            parts.append(
                self.builder.reshape(
                    value, len(lead), (size,) if n_rows is None else (n_rows, size // n_rows)
                )
            )
        return self._joined(parts)

    def _outer(self, block: Sequence[int]) -> int:
        terms = [Term(value, (BATCH_LABEL, i)) for i, value in enumerate(block)]
        product = self._contract(terms, [BATCH_LABEL, *range(len(block))])
        return self.builder.reshape(product, 1, [self.width([list(block)])])

    def _grid(self, features: Features) -> list[int]:
        """Return ``u`` and ``x`` with ``u ⊗ x`` equal to blocks that all end in ``x``."""
        x = features[0][-1]
        parts = [self._outer(b[:-1]) if b[:-1] else self.builder.one("ones", [x]) for b in features]
        return [self._joined(parts), x]

    def dense(self, features: Features) -> int:
        if len(features) > 1 and len({block[-1] for block in features}) == 1:
            return self._outer(self._grid(features))
        return self._joined([self._outer(block) for block in features])

    def aligned(self, n_rows: int, weight: Network, features: Features, dense: bool) -> int:
        """Reshape factors until weight and features share labels, and contract them as one."""
        if dense:
            values = [self.dense(features)]
        else:
            values = features[0] if len(features) == 1 else self._grid(features)
        columns = [next(self.fresh) for _ in values]
        terms = [Term(v, (BATCH_LABEL, label)) for v, label in zip(values, columns, strict=True)]
        if dense and max(map(len, features)) > 1:
            self.builder.notes.append("expansion: formed, since that is cheapest")
        return self._against(n_rows, weight, Network(terms, columns))

    def _against(self, n_rows: int, weight: Network, features: Network) -> int:
        """Contract a weight, whose open labels flatten to ``(n_rows, columns)``, with features."""
        wanted = list(accumulate([n_rows, *self.sizes(features)], mul))
        own = list(accumulate(self.sizes(weight), mul))
        fitting = [all(a % b == 0 or b % a == 0 for b in wanted) for a in own]
        n_factors, weight = len(weight.terms), self._merged(weight, fitting, features)
        cuts = sorted({1, *wanted, *[cut for cut, fits in zip(own, fitting, strict=True) if fits]})
        labels = {cut: next(self.fresh) for cut in cuts[1:]}
        parts = {high: high // low for low, high in pairwise(cuts)}

        def refined(network: Network, start: int) -> list[Term]:
            ends = pairwise(accumulate(self.sizes(network), mul, initial=start))
            spans = {
                k: [c for c in parts if a < c <= b]
                for k, (a, b) in zip(network.output, ends, strict=True)
            }
            return [self._split_axes(term, spans, labels, parts) for term in network.terms]

        before, terms = [t.value for t in weight.terms], refined(weight, 1)
        how = "shared labels" if before == [t.value for t in terms] else "a reshape of its factors"
        if len(terms) < n_factors:
            how = "forming it" if len(terms) == 1 else "joining factors across the end of a row"
        self.builder.notes.append(f"weight: contracted through {how}")
        rows = [labels[cut] for cut in parts if cut <= n_rows]
        value = self._contract(terms + refined(features, n_rows), [BATCH_LABEL, *rows])
        return self.builder.reshape(value, 1, [n_rows])

    def _split_axes(
        self, term: Term, spans: dict[int, list[int]], labels: dict[int, int], parts: dict[int, int]
    ) -> Term:
        value, new = term.value, list(term.labels)
        for axis in reversed(range(len(new))):
            if (span := spans.get(new[axis])) is not None:
                if len(span) != 1:
                    value = self.builder.one(
                        "unflatten", [value], axis, tuple(parts[c] for c in span)
                    )
                new[axis : axis + 1] = [labels[cut] for cut in span]
        return Term(value, tuple(new))

    def _merged(self, weight: Network, fitting: list[bool], features: Network) -> Network:
        """Join each open label whose end does not fit with the next, by contracting their holders."""
        output: list[int] = []
        terms, group = weight.terms, []
        for position, (label, fits) in enumerate(zip(weight.output, fitting, strict=True)):
            group.append(label)
            if fits and len(group) > 1:
                holders = [term for term in terms if not set(group).isdisjoint(term.labels)]
                terms = [term for term in terms if term not in holders]
                outside = {*output, *weight.output[position + 1 :]}
                outside.update(k for term in terms + features.terms for k in term.labels)
                kept = [*dict.fromkeys(k for term in holders for k in term.labels if k in outside)]
                size = math.prod(self._size_of(holders)[k] for k in group)
                value = self.builder.reshape(
                    self._contract(holders, kept + group), len(kept), [size]
                )
                terms.append(Term(value, (*kept, label)))
            if fits:
                output, group = [*output, label], []
        return Network(terms, output)

    def windowed(self, n_rows: int, weight: Network, features: Features, cut: int) -> int:
        """Contract the factors after ``cut`` with segments of the features; see ``Regrouping``."""
        builder, (head, tail, crossing) = self.builder, sides(weight, cut)
        u, x = self._grid(features)
        length = math.prod(self.sizes(weight)[cut:])
        ranks = [self._size_of(tail)[k] for k in crossing]
        grouping = tables.regrouping(builder.shapes[u][1], builder.shapes[x][1], length)
        late = builder.reshape(
            self._contract(tail, [*crossing, *weight.output[cut:]]), 0, [math.prod(ranks), length]
        )
        segments = builder.one("regroup", [u, x, late], grouping, tuple(ranks))
        builder.notes.append(
            f"expansion: regrouped into segments of {length:,}, by {grouping.n_windows:,} shifted "
            "windows"
        )
        segment, copy, group = next(self.fresh), next(self.fresh), next(self.fresh)
        if grouping.copies == 1:
            return self._finish(
                n_rows, head, weight.output[:cut], Term(segments, (segment, *crossing, BATCH_LABEL))
            )
        early = builder.reshape(
            self._contract(head, weight.output[:cut]), 0, [math.prod(self.sizes(weight)[:cut])]
        )
        numbers = tables.segment_numbers(n_rows, self.width(features), grouping)
        rows = builder.one(
            "unflatten",
            [builder.one("gather", [early], numbers)],
            0,
            (n_rows // grouping.copies, grouping.copies),
        )
        segments = builder.one("unflatten", [segments], 0, (grouping.copies, grouping.n_segments))
        terms = [Term(rows, (group, copy, segment)), Term(segments, (copy, segment, BATCH_LABEL))]
        return builder.reshape(self._contract(terms, [BATCH_LABEL, group, copy]), 1, [n_rows])

    def _finish(self, n_rows: int, head: list[Term], output: list[int], segments: Term) -> int:
        """Contract the rest of the weight with the segments, which may hold some of its open labels."""
        for label in (k for k in output if k in segments.labels):
            size, inner = self._size_of([segments])[label], next(self.fresh)
            identity = self.builder.one("identity", [head[0].value], size)
            head = [*head, Term(identity, (label, inner))]
            segments = Term(
                segments.value, tuple(inner if k == label else k for k in segments.labels)
            )
        return self._against(
            n_rows, Network(head, output), Network([segments], [segments.labels[0]])
        )
