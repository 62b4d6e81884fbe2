"""Joins contractions whose results are used once, so that later passes see whole networks."""

from collections import Counter
from itertools import count

from tnlib.compiler import ops
from tnlib.compiler.builder import Rewriter
from tnlib.compiler.ir import Labels, Program, Step, Term


def fuse_einsums(program: Program) -> Program:
    """Return a program with as few einsums as possible. Each remembers its written order."""
    uses = Counter([program.output, *[value for step in program.steps for value in step.reads]])
    einsums = {step.writes[0]: step for step in program.steps if isinstance(step.op, ops.Einsum)}
    read = {value for step in einsums.values() for value in step.reads}
    inner = {value: step for value, step in einsums.items() if value in read and uses[value] == 1}
    new = Rewriter(program)
    for step in program.steps:
        if step.writes[0] not in einsums:
            new.copy(step)
        elif step.writes[0] not in inner:
            new.replace(step, _substituted(new, step, inner))
    return new.rewritten()


def _substituted(new: Rewriter, root: Step, inner: dict[int, Step]) -> int:
    """Write ``root`` with the inner einsums put in, without recursion: chains are thousands deep."""
    output = tuple(range(len(root.write_shapes[0])))
    fresh, terms, merges = count(len(output)), list[Term](), list[tuple[int, int]]()
    # An entry with labels is a value to visit. One without closes a step of so many operands.
    pending: list[tuple[int, Labels | None]] = [(root.writes[0], output)]
    starts: list[int] = []
    while pending:
        value, labels = pending.pop()
        if labels is None:
            first, *others = [starts.pop() for _ in range(value)][::-1]
            merges += [(first, other) for other in others]
            starts.append(first)
        elif value in inner or value == root.writes[0]:
            op, reads, *_ = inner.get(value, root)
            assert isinstance(op, ops.Einsum)
            names = dict(zip(op.output, labels, strict=True))
            for label in {label for own in op.inputs for label in own} - names.keys():
                names[label] = next(fresh)
            pending.append((len(reads), None))
            for read, own in zip(reads[::-1], op.inputs[::-1], strict=True):
                pending.append((read, tuple([names[label] for label in own])))
        else:
            starts.append(len(terms))
            terms.append(Term(new.value_map[value], labels))
    return new.einsum(terms, output, merges)
