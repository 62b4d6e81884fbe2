"""Turns a whole layer into one step: two arms that meet at an output core."""

from tnlib.planning.builder import Builder
from tnlib.planning.diagrams import find_diagrams
from tnlib.planning.layout import NO_FEATURE, ChainLayout, Site
from tnlib.planning.program import Program


def fuse_junction(program: Program) -> Program:
    """Rewrite a program that ends in a sweep, the product with the output core, and its rescaling.

    Those few small steps would take as long as a short chain's whole sweep.
    """
    tail = program.steps[-4:]
    if [step.kernel for step in tail] != ["sweep", "einsum", "einsum", "rescale"]:
        return program
    sweep, _, product, rescale = tail
    layout, n_batches = sweep.settings
    if (len(layout.arms), layout.n_rows, len(layout.spares), n_batches) != (2, 2, 1, 1):
        return program
    left, left_scale, right, right_scale, core = sweep.writes
    diagram = find_diagrams(program)[product.writes[0]]
    if (
        diagram is None
        or sorted(diagram.operands) != [left, right, core]
        or len(diagram.output) != 2
    ):
        return program
    labels = dict(zip(diagram.operands, diagram.inputs, strict=True))
    batch, output = diagram.output
    meets = (
        labels[core] == (labels[left][-1], output, labels[right][-1])
        and labels[left][0] == labels[right][0] == batch
    )
    if (
        not meets
        or layout.arms[0].mirrored
        or set(rescale.reads) != {left_scale, right_scale, product.writes[0]}
    ):
        return program

    # As a last site without features, the core takes the first arm from its bond to both its others.
    (first, second), (weight, offset, (n_in, n_outputs, n_right)) = layout.arms, layout.spares[0]
    extended = first._replace(
        sites=(*first.sites, Site(weight, offset, NO_FEATURE, n_in, 1, n_outputs * n_right))
    )
    through = ChainLayout((extended, second), layout.sizes, layout.n_columns)
    builder = Builder()
    moved = builder.adopt_inputs(program)
    for step in program.steps[:-4]:
        builder.copy(step, moved)
    return builder.finish(
        builder.one("layer", [moved[value] for value in sweep.reads], layout, through)
    )
