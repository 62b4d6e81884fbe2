"""Rewrites between one contraction of stacks and many contractions of their members."""

from collections import defaultdict
from collections.abc import Hashable

from tnlib.compiler import cost, ops
from tnlib.compiler.builder import Rewriter
from tnlib.compiler.ir import DynamicDim, Program, Step, Term, numel
from tnlib.compiler.passes.chain_search import find_segments
from tnlib.compiler.passes.einsum_fusion import fuse_einsums


def unroll_stacks(program: Program) -> Program:
    """Contract the members of stacks one by one, if that shows a chain."""
    if not any(isinstance(step.op, ops.Stack) for step in program.steps):
        return program
    new, members = Rewriter(program), dict[int, list[int]]()
    for step in program.steps:
        op, source = step.op, step.reads[0]
        if op == ops.Unbind(0) and source in members:
            new.replace(step, *members[source])
        elif isinstance(op, ops.Slice) and new.shapes[new.value_map[source]][op.axis] == op.count:
            new.replace(step, new.value_map[source])  # A member needs no cropping.
        else:
            new.copy(step)
            if isinstance(op, ops.Stack):
                members[step.writes[0]] = new.reads(step)
            elif isinstance(op, ops.Einsum) and (parts := _each_member(new, step, op, members)):
                members[step.writes[0]] = parts
    unrolled = new.rewritten()
    return unrolled if any(map(find_segments, fuse_einsums(unrolled).steps)) else program


def _each_member(
    new: Rewriter, step: Step, op: ops.Einsum, members: dict[int, list[int]]
) -> list[int]:
    """Return the einsum for each member, if its first label is that of stacks and of nothing else."""
    lead = op.output[:1]
    stacked = {i: step.reads[i] for i, labels in enumerate(op.inputs) if set(lead) & set(labels)}
    if not stacked or any(
        lead[0] in op.inputs[i][1:] or it not in members for i, it in stacked.items()
    ):
        return []
    terms, parts = new.terms(step, op), []
    for own in zip(*[members[value] for value in stacked.values()], strict=True):
        for i, member in zip(stacked, own, strict=True):
            terms[i] = Term(member, op.inputs[i][1:])
        parts.append(new.einsum(terms, op.output[1:]))
    return parts


def batch_like_steps(program: Program) -> Program:
    """Run independent contractions of the same shape as one, such as the nodes of a tree layer."""
    levels = dict.fromkeys(program.inputs, 0)
    groups: dict[tuple[int, bool, Hashable], list[Step]] = defaultdict(list)
    for number, step in enumerate(program.steps):
        batches = isinstance(step.op, ops.Einsum | ops.SplitExponent)
        level = max(levels[value] for value in step.reads) + batches
        levels.update(dict.fromkeys(step.writes, level))
        shapes = step.read_shapes + step.write_shapes
        joins = batches and max(map(numel, shapes)) <= cost.MOST_BATCHED_ELEMENTS
        joins = joins and DynamicDim not in {type(size) for shape in shapes for size in shape}
        groups[level, not batches, (step.op, shapes) if joins else number].append(step)
    if max(map(len, groups.values()), default=0) < cost.FEWEST_BATCHED_STEPS:
        return program
    new = Rewriter(program)
    for key in sorted(groups, key=lambda key: key[:2]):
        if len(groups[key]) >= cost.FEWEST_BATCHED_STEPS:
            _emit_batched(new, sorted(groups[key], key=new.reads))
        else:
            for step in groups[key]:
                new.copy(step)
    return new.rewritten()


def _emit_batched(new: Rewriter, steps: list[Step]) -> None:
    op, columns = steps[0].op, list(zip(*map(new.reads, steps), strict=True))
    if isinstance(op, ops.Einsum):
        terms = [
            Term(values[0], own) if len(set(values)) == 1 else Term(new.stack(values), (-1, *own))
            for values, own in zip(columns, op.inputs, strict=True)
        ]
        results: tuple[int, ...] = (new.einsum(terms, (-1, *op.output)),)
    else:
        assert isinstance(op, ops.SplitExponent)
        axes = tuple(axis + 1 for axis in op.axes)
        results = new.emit(ops.SplitExponent(axes), new.stack(columns[0]))
    for step, *own in zip(steps, *[new.emit(ops.Unbind(0), it) for it in results], strict=True):
        new.replace(step, *own)
