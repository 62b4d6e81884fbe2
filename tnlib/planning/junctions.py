"""Turns a whole layer into one step: two arms that meet, at an output core or directly."""

from tnlib.planning.builder import Builder
from tnlib.planning.diagrams import find_diagrams
from tnlib.planning.layout import NO_FEATURE, ChainLayout, Site
from tnlib.planning.program import Program, Step

_ENDINGS = (["sweep", "einsum", "rescale"], ["sweep", "einsum", "einsum", "rescale"])


def fuse_junction(program: Program) -> Program:
    """Rewrite a program that ends in a sweep, the product of its two arms, and its rescaling.

    Those few small steps would take as long as a short chain's whole sweep.
    """
    kernels = [step.kernel for step in program.steps]
    count = next((len(ending) for ending in _ENDINGS if kernels[-len(ending) :] == ending), 0)
    if not count or not _arms_meet(program, program.steps[-count]):
        return program
    builder, sweep = Builder(), program.steps[-count]
    moved, layout = builder.adopt_inputs(program), sweep.settings[0]
    for step in program.steps[:-count]:
        builder.copy(step, moved)
    reads = [moved[value] for value in sweep.reads]
    return builder.finish(builder.one("layer", reads, layout, _through_the_core(layout)))


def _arms_meet(program: Program, sweep: Step) -> bool:
    (layout, n_batches), (product, rescale) = sweep.settings, program.steps[-2:]
    if (len(layout.arms), layout.n_rows, n_batches) != (2, 2, 1) or layout.arms[0].mirrored:
        return False
    left, left_scale, right, right_scale, *cores = sweep.writes
    diagram = find_diagrams(program)[product.writes[0]]
    if (
        diagram is None
        or sorted(diagram.operands) != [left, right, *cores]
        or sorted(rescale.reads) != [left_scale, right_scale, product.writes[0]]
        or len(diagram.output) != 1 + len(cores)
    ):
        return False
    labels = dict(zip(diagram.operands, diagram.inputs, strict=True))
    (batch, *output), first, last = diagram.output, labels[left][-1], labels[right][-1]
    joined = (
        [labels[core] for core in cores] == [(first, *output, last)] if cores else first == last
    )
    return joined and (labels[left], labels[right]) == ((batch, first), (batch, last))


def _through_the_core(layout: ChainLayout) -> ChainLayout:
    """As a last site without features, the core takes the first arm to its other two axes."""
    first, second = layout.arms
    sites = [
        Site(weight, offset, NO_FEATURE, n_in, 1, n_outputs * n_right)
        for weight, offset, (n_in, n_outputs, n_right) in layout.spares
    ]
    extended = first._replace(sites=(*first.sites, *sites))
    return ChainLayout((extended, second), layout.sizes, layout.n_columns)
