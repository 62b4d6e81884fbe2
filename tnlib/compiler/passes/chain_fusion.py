"""Gives chains to the chain kernel, which reads packed cores and stacked inputs in place."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from tnlib.compiler import cost, ops
from tnlib.compiler.builder import Rewriter
from tnlib.compiler.ir import Program, Step, Term
from tnlib.compiler.layouts import NO_FEATURE, ChainLayout, Passthrough, Segment, Site
from tnlib.compiler.passes.chain_search import Match, find_segments


class Piece(NamedTuple):
    """The place of a value inside a larger one, in elements."""

    source: int
    offset: int


def fuse_chains(program: Program) -> Program:
    """Replace each segment in an einsum by one operand, which a ``ChainProduct`` computes."""
    matches = [find_segments(step) for step in program.steps]
    if not any(matches):
        return program
    new = _ChainRewriter(program)
    slicing = [step for step in program.steps if new.only_slices_inputs(step)]
    for step in slicing:
        new.copy(step)
    # Segments that read only inputs share one call, whichever einsums they lie in.
    early = defaultdict(list)
    for match in (match for own in matches for match in own):
        source = new.shared_input([match])
        weights = [value for value, _ in match.weights()]
        features = match.features() if source is None else [source]
        if all(it in new.value_map for it in (*features, *weights)):
            # Separate features may have different batches, unless they lie in one einsum.
            key = (id(match.step), match.batch) if source is None else (source, len(match.batch))
            early[key].append(match)
    for group in early.values():
        new.emit_chain(group, passes_weights=True)
    for step, own in zip(program.steps, matches, strict=True):
        if own:
            new.emit_einsum(step, own)
        elif not new.only_slices_inputs(step):
            new.copy(step)
    return new.rewritten()


class _ChainRewriter(Rewriter):
    """Knows which values are slices of others.

    Attributes:
        weights: The pieces of flat inputs.
        features: The pieces of values of shape ``(*batch, site, feature)``; offsets are columns.
        products: The term that stands for each segment, by the ``id`` of its match.
    """

    def __init__(self, old: Program) -> None:
        super().__init__(old)
        self.weights: dict[int, Piece] = {}
        self.features: dict[int, Piece] = {}
        self.products: dict[int, Term] = {}
        for op, (source, *_), writes, (shape, *_), results in old.steps:
            is_packed = isinstance(op, ops.Unpack) and source in old.inputs
            if is_packed or (op == ops.Unbind(0) and source in self.weights):
                whole, start = self.weights.get(source, (source, 0))
                offsets = accumulate(map(math.prod, results), initial=start)
                self.weights.update({it: Piece(whole, next(offsets)) for it in writes})
            elif op == ops.Unbind(len(shape) - 2):
                self.features.update(
                    {it: Piece(source, i * shape[-1]) for i, it in enumerate(writes)}
                )

    def only_slices_inputs(self, step: Step) -> bool:
        is_feature = step.writes[0] in self.features and step.reads[0] in self.old.inputs
        return is_feature or step.writes[0] in self.weights

    def shared_input(self, matches: Sequence[Match]) -> int | None:
        """Return the value in which the segments' features lie side by side, if there is one."""
        features = [value for match in matches for value in match.features()]
        sources = {self.features[it].source if it in self.features else None for it in features}
        return sources.pop() if len(sources) == 1 and len(set(features)) == len(features) else None

    def emit_einsum(self, step: Step, matches: list[Match]) -> None:
        """Write what is left of an einsum beside its segments."""
        assert isinstance(step.op, ops.Einsum)
        waiting = [match for match in matches if id(match) not in self.products]
        for batch in dict.fromkeys(match.batch for match in waiting):
            self.emit_chain([match for match in waiting if match.batch == batch])
        terms = [self.products[id(match)] for match in matches]
        links = [(i, link) for i, own in enumerate(matches) for link in own.links]
        places = {position: i for i, link in links for position in link.operands()}
        for position, labels in enumerate(step.op.inputs):
            if position not in places:
                places[position] = len(terms)
                terms.append(Term(self.value_map[step.reads[position]], labels))
        merges = [(places[a], places[b]) for a, b in step.op.merges if places[a] != places[b]]
        self.replace(step, self.einsum(terms, step.op.output, merges))

    def emit_chain(self, matches: Sequence[Match], passes_weights: bool = False) -> None:
        """Write one call of the kernel for several segments."""
        n_batches, slots = len(matches[0].batch), dict[int, int]()
        x, columns = self._features(matches, n_batches)
        places, segments = iter(self._places(matches, slots)), []
        for match in matches:
            sites = []
            for link in match.links:
                sizes = zip(match.inputs[link.core], match.step.read_shapes[link.core], strict=True)
                size: dict[int | None, int] = {None: 1, **dict(sizes)}  # type: ignore[dict-item]
                column = NO_FEATURE if link.feature is None else next(columns)
                n_in, phys, n_out = [size[label] for label in link.axes]
                site = Site(*next(places), column, n_in, phys, n_out)
                if link.map is not None:
                    n_rows = math.prod(match.step.read_shapes[link.map]) // phys
                    site = Site(*site[:6], *next(places), n_rows)
                sites.append(site)
            segments.append(Segment(tuple(sites), match.is_mirrored()))
        passed = self._passthroughs(matches, slots) if passes_weights else {}
        totals = tuple(math.prod(self.shapes[weight]) for weight in slots)
        n_columns = math.prod(self.shapes[x][n_batches:])
        layout = ChainLayout(tuple(segments), totals, n_columns, tuple(passed.values()))
        writes = iter(self.emit(ops.ChainProduct(layout, n_batches), x, *slots))
        for match, segment in zip(matches, segments, strict=True):
            ends = [
                (match.links[0].axes[0], segment.rows),
                (match.links[-1].axes[2], segment.width),
            ]
            bonds = [(label, size) for label, size in ends if label is not None]
            mantissa = self.reshape(next(writes), n_batches, [size for _, size in bonds])
            value = self.one(ops.ApplyExponents((tuple(range(n_batches)),)), mantissa, next(writes))
            self.products[id(match)] = Term(value, (*match.batch, *[label for label, _ in bonds]))
        self.value_map.update(zip(passed, writes, strict=True))

    def _features(self, matches: Sequence[Match], n_batches: int) -> tuple[int, Iterator[int]]:
        features = [value for match in matches for value in match.features()]
        if (source := self.shared_input(matches)) is not None:
            return self.value_map[source], (self.features[value].offset for value in features)
        joined = self.one(ops.Concatenate(n_batches), *[self.value_map[it] for it in features])
        return joined, accumulate((int(self.old.shapes[it][-1]) for it in features), initial=0)

    def _places(self, matches: Sequence[Match], slots: dict[int, int]) -> list[tuple[int, int]]:
        """Return each weight's slot and offset. Those that cannot be read in place are stacked."""
        cores = [weight for match in matches for weight in match.weights()]
        uses, places, loose = Counter(core for core, _ in cores), {}, defaultdict(list)
        for i, (core, order) in enumerate(cores):
            if core in self.weights and uses[core] == 1 and list(order) == sorted(order):
                source, offset = self.weights[core]
                places[i] = (slots.setdefault(self.value_map[source], len(slots)), offset)
            else:
                loose[self.old.shapes[core], order].append(i)
        for (shape, order), members in loose.items():
            stacked = self.stack([self.value_map[cores[i][0]] for i in members])
            weight = self.permute(stacked, [0, *[axis + 1 for axis in order]])
            slot = slots.setdefault(weight, len(slots))
            places.update({i: (slot, k * math.prod(shape)) for k, i in enumerate(members)})
        return [places[i] for i in range(len(cores))]

    def _passthroughs(
        self, matches: Sequence[Match], slots: dict[int, int]
    ) -> dict[int, Passthrough]:
        """Return the other pieces of these weights that the program reads, if they are few."""
        cores, passed = {core for match in matches for core, _ in match.weights()}, {}
        for step in (step for step in self.old.steps if not self.only_slices_inputs(step)):
            for value in (it for it in step.reads if it in self.weights and it not in cores):
                source, offset = self.weights[value]
                if (slot := slots.get(self.value_map[source])) is not None:
                    passed[value] = Passthrough(slot, offset, self.old.shapes[value])
        return passed if len(passed) <= cost.MOST_PASSTHROUGHS else {}


def fuse_epilogue(program: Program) -> Program:
    """Where a program ends in the product of a chain's two segments, let the kernel compute it.

    Those few small steps would take as long as the whole of a short chain.
    """
    steps = program.steps
    if len(steps) < 4 or not _joins_two_segments(*steps[-4:]):
        return program
    new, chain = Rewriter(program), steps[-4]
    for step in steps[:-4]:
        new.copy(step)
    assert isinstance(chain.op, ops.ChainProduct)
    layout = chain.op.layout
    # As a last site without features, the core takes the first segment to its other two axes.
    cores = [Site(*place, NO_FEATURE, a, 1, n * b) for *place, (a, n, b) in layout.passthroughs]  # type: ignore[call-arg]
    first, second = layout.segments
    segments = (first._replace(sites=(*first.sites, *cores)), second)
    op = ops.ChainProduct(layout, 1, ChainLayout(segments, layout.sizes, layout.n_columns))
    return new.finish(new.one(op, *new.reads(chain)))


def _joins_two_segments(chain: Step, left: Step, right: Step, product: Step) -> bool:
    if not isinstance(chain.op, ops.ChainProduct) or not isinstance(product.op, ops.Einsum):
        return False
    layout, (batch, *output) = chain.op.layout, product.op.output or (None,)
    if (len(layout.segments), layout.most_rows, chain.op.n_batches) != (2, 1, 1):
        return False
    ends, cores = (*left.writes, *right.writes), chain.writes[4:]
    if left.reads + right.reads != chain.writes[:4] or sorted(product.reads) != sorted(
        ends + cores
    ):
        return False
    labels = dict(zip(product.reads, product.op.inputs, strict=True))
    first, last = [labels[end][-1] for end in ends]
    wanted = [(batch, first), (batch, last), *[(first, *output, last)] * len(output)]
    is_joined = len({batch, first, last, *output}) == (4 if output else 2)
    return (
        is_joined
        and [labels[it] for it in ends + cores] == wanted
        and not layout.segments[0].mirrored
    )
