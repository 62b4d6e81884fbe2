"""Writes programs step by step."""

from collections.abc import Sequence
from typing import Any

from tnlib.planning.program import Labels, Program, Shape, Step
from tnlib.planning.shapes import RULES


class Builder:
    """A program under construction. A step that is asked for twice is written once."""

    def __init__(self) -> None:
        self.inputs: list[int] = []
        self.steps: list[Step] = []
        self.shapes: list[Shape] = []
        self.notes: list[str] = []
        self.producers: dict[int, Step] = {}
        self._written: dict[Any, tuple[int, ...]] = {}

    def add_input(self, shape: Shape) -> int:
        self.inputs.append(len(self.shapes))
        self.shapes.append(shape)
        return self.inputs[-1]

    def adopt_inputs(self, program: Program) -> dict[int, int]:
        """Take the inputs and notes of a program to rewrite, and map its values to the new ones."""
        self.notes += program.notes
        return {value: self.add_input(program.shapes[value]) for value in program.inputs}

    def emit(self, kernel: str, reads: Sequence[int], *settings: Any) -> tuple[int, ...]:
        """Add a step, and return the values that it writes."""
        key = (kernel, tuple(reads), settings)
        if key not in self._written or kernel == "split":  # A split may draw random signs.
            shapes = RULES[kernel](*settings, *[self.shapes[value] for value in reads])
            writes = tuple(range(len(self.shapes), len(self.shapes) + len(shapes)))
            self.shapes += shapes
            self.steps.append(Step(kernel, key[1], writes, settings))
            self.producers.update(dict.fromkeys(writes, self.steps[-1]))
            self._written[key] = writes
        return self._written[key]

    def one(self, kernel: str, reads: Sequence[int], *settings: Any) -> int:
        """Add a step that writes one value."""
        return self.emit(kernel, reads, *settings)[0]

    def copy(self, step: Step, moved: dict[int, int]) -> None:
        """Repeat a step of another program, whose values ``moved`` maps to ours."""
        writes = self.emit(step.kernel, [moved[value] for value in step.reads], *step.settings)
        moved.update(zip(step.writes, writes, strict=True))

    def reshape(self, value: int, n_kept: int, tail: Sequence[int]) -> int:
        if self.shapes[value][n_kept:] == tuple(tail):
            return value
        return self.one("reshape", [value], n_kept, tuple(tail))

    def permute(self, value: int, order: Sequence[int]) -> int:
        return value if list(order) == sorted(order) else self.one("permute", [value], tuple(order))

    def einsum(self, values: Sequence[int], inputs: Sequence[Labels], output: Labels) -> int:
        """Add a contraction. Labels are renumbered, so that equal structures compare equal."""
        if len(values) == 1 and len(set(output)) == len(inputs[0]):
            return self.permute(values[0], [inputs[0].index(label) for label in output])
        seen = dict.fromkeys(label for labels in inputs for label in labels)
        number = {label: i for i, label in enumerate(seen)}
        renumbered = tuple(tuple(number[label] for label in labels) for labels in inputs)
        return self.one("einsum", values, renumbered, tuple(number[label] for label in output))

    def stack(self, values: Sequence[int]) -> int:
        """Stack values, with no copy if they are one value or evenly spaced slices of one."""
        if len(set(values)) == 1:
            return self.one("tile", values[:1], len(values))
        source, stride = self.producers.get(values[0]), values[1] - values[0]
        spaced = stride > 0 and list(values) == list(range(values[0], values[-1] + 1, stride))
        if spaced and source and source.kernel == "unbind" and values[-1] in source.writes:
            start = values[0] - source.writes[0]
            return self.one("take", source.reads, source.settings[0], start, stride, len(values))
        return self.one("stack", values)

    def finish(self, output: int) -> Program:
        """Return the program, without the steps that ``output`` does not depend on."""
        needed, steps = {output}, []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.writes):
                needed.update(step.reads)
                steps.append(step)
        kinds = tuple(type(size) for value in self.inputs for size in self.shapes[value])
        notes = tuple(dict.fromkeys(self.notes))
        return Program(
            tuple(self.inputs), tuple(steps[::-1]), output, tuple(self.shapes), notes, kinds
        )
