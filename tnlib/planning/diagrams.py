"""Joins a program's small contractions into as few diagrams as possible."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

from tnlib.planning.program import Labels, Program, Step


@dataclass(frozen=True, slots=True)
class Diagram:
    """One contraction of many values.

    Attributes:
        operands: The values, in the order in which the program used them.
        inputs: The labels of each operand. A label that ``output`` lacks is summed.
        output: The labels of the result.
        merges: The program's own order: each pair joins the groups of two operands.
    """

    operands: tuple[int, ...]
    inputs: tuple[Labels, ...]
    output: Labels
    merges: tuple[tuple[int, int], ...]


def find_diagrams(program: Program) -> dict[int, Diagram | None]:
    """Map the result of each contraction to its diagram, or to None if a later one absorbs it."""
    uses = Counter(value for step in program.steps for value in step.reads)
    uses[program.output] += 1
    contractions = {step.writes[0]: step for step in program.steps if step.kernel == "einsum"}
    read = {value for step in contractions.values() for value in step.reads}
    inner = {
        value: step for value, step in contractions.items() if value in read and uses[value] == 1
    }
    return {
        value: None if value in inner else _expand(step, inner)
        for value, step in contractions.items()
    }


def _expand(root: Step, inner: dict[int, Step]) -> Diagram:
    """Substitute contractions into ``root``, without recursion: chains are thousands deep."""
    output = tuple(range(len(root.settings[1])))
    fresh = count(len(output))
    operands: list[int] = []
    inputs: list[Labels] = []
    merges: list[tuple[int, int]] = []
    # An entry with labels is a value to visit. One without closes the step that began there.
    pending: list[tuple[int, Labels | None]] = [(root.writes[0], output)]
    starts: list[int] = []
    while pending:
        value, labels = pending.pop()
        if labels is None:
            first, *others = [starts.pop() for _ in range(value)][::-1]
            merges += [(first, other) for other in others]
            starts.append(first)
        elif value in inner or value == root.writes[0]:
            step = inner.get(value, root)
            own_inputs, own_output = step.settings
            names = dict(zip(own_output, labels, strict=True))
            for label in {label for own in own_inputs for label in own} - names.keys():
                names[label] = next(fresh)
            pending.append((len(step.reads), None))
            for read, own in zip(step.reads[::-1], own_inputs[::-1], strict=True):
                pending.append((read, tuple([names[label] for label in own])))
        else:
            starts.append(len(operands))
            operands.append(value)
            inputs.append(labels)
    return Diagram(tuple(operands), tuple(inputs), output, tuple(merges))
