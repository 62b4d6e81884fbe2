"""Writes programs step by step."""

from collections.abc import Sequence

from tnlib.compiler import ops
from tnlib.compiler.ir import Labels, Op, Program, Shape, Step, Term


class Builder:
    """A program under construction. A step that is asked for twice is written once."""

    def __init__(self) -> None:
        self.inputs: list[int] = []
        self.steps: list[Step] = []
        self.shapes: list[Shape] = []
        self.notes: list[str] = []
        self._producers: dict[int, Step] = {}
        self._written: dict[tuple[Op, tuple[int, ...]], Step] = {}

    def add_input(self, shape: Shape) -> int:
        self.inputs.append(len(self.shapes))
        self.shapes.append(shape)
        return self.inputs[-1]

    def emit(self, op: Op, *reads: int) -> tuple[int, ...]:
        """Add a step, and return the values that it writes."""
        step = None if op.is_random else self._written.get((op, reads))
        if step is None:
            given = tuple([self.shapes[value] for value in reads])
            results = tuple(op.shapes(given))
            writes = tuple(range(len(self.shapes), len(self.shapes) + len(results)))
            step = self._written[op, reads] = Step(op, reads, writes, given, results)
            self.shapes += results
            self.steps.append(step)
            self._producers.update(dict.fromkeys(writes, step))
        return step.writes

    def one(self, op: Op, *reads: int) -> int:
        """Add a step that writes one value."""
        return self.emit(op, *reads)[0]

    def reshape(self, value: int, n_kept: int, sizes: Sequence[int]) -> int:
        """Reshape all but the first ``n_kept`` axes."""
        shape = self.shapes[value]
        is_same = shape[n_kept:] == tuple(sizes)
        return value if is_same else self.one(ops.Reshape(n_kept, len(shape), tuple(sizes)), value)

    def permute(self, value: int, order: Sequence[int]) -> int:
        return value if list(order) == sorted(order) else self.one(ops.Permute(tuple(order)), value)

    def einsum(
        self, terms: Sequence[Term], output: Sequence[int], merges: Sequence[tuple[int, int]] = ()
    ) -> int:
        """Add a contraction. Labels are renumbered, so that equal structures compare equal."""
        if len(terms) == 1 and len(set(output)) == len(terms[0].labels):
            return self.permute(terms[0].value, [terms[0].labels.index(label) for label in output])
        seen = dict.fromkeys([label for term in terms for label in term.labels])
        number = {label: i for i, label in enumerate(seen)}.__getitem__
        inputs: list[Labels] = [tuple(map(number, term.labels)) for term in terms]
        op = ops.Einsum(tuple(inputs), tuple(map(number, output)), tuple(merges))
        return self.one(op, *[term.value for term in terms])

    def stack(self, values: Sequence[int]) -> int:
        """Stack values, with no copy if they are one value or evenly spaced slices of one."""
        first, count = values[0], len(values)
        if len(set(values)) == 1:
            return self.one(ops.Tile(count), first)
        source, stride = self._producers.get(first), values[1] - first
        spaced = stride > 0 and list(values) == list(range(first, values[-1] + 1, stride))
        if spaced and source and isinstance(source.op, ops.Unbind) and values[-1] in source.writes:
            order = sorted(range(len(source.read_shapes[0])), key=source.op.axis.__ne__)
            whole = self.permute(source.reads[0], order)
            part = ops.Slice(0, first - source.writes[0], count, stride)
            return whole if count == len(source.writes) else self.one(part, whole)
        shape, *others = {self.shapes[it] for it in values}
        return self.one(ops.Stack(not others and all(type(it) is int for it in shape)), *values)

    def finish(self, output: int) -> Program:
        """Return the program, without the steps that ``output`` does not depend on."""
        needed, steps = {output}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.writes):
                needed.update(step.reads)
                steps.append(step)
        notes = tuple(dict.fromkeys(self.notes))
        return Program(tuple(self.inputs), tuple(steps[::-1]), output, tuple(self.shapes), notes)


class Rewriter(Builder):
    """Builds a program from another, which has the same inputs.

    Attributes:
        value_map: For each value of the old program, the one that stands for it in the new.
    """

    def __init__(self, old: Program) -> None:
        super().__init__()
        self.old, self.notes = old, list(old.notes)
        self.value_map = {value: self.add_input(old.shapes[value]) for value in old.inputs}

    def reads(self, step: Step) -> list[int]:
        return [self.value_map[value] for value in step.reads]

    def terms(self, step: Step, op: ops.Einsum) -> list[Term]:
        return list(map(Term, self.reads(step), op.inputs))

    def replace(self, step: Step, *results: int) -> None:
        """Let new values stand for those that an old step writes."""
        self.value_map.update(zip(step.writes, results, strict=True))

    def copy(self, step: Step) -> None:
        self.replace(step, *self.emit(step.op, *self.reads(step)))

    def rewritten(self) -> Program:
        return self.finish(self.value_map[self.old.output])
