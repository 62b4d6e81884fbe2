"""Rewrites between one contraction of stacks and many contractions of their members."""

from collections import defaultdict

from tnlib.planning.builder import Builder
from tnlib.planning.program import Free, Program, Step, numel

_FEWEST = 4  # Like steps that make stacking them worthwhile.
_LARGEST = 100_000  # Elements beyond which a step's own work outweighs the cost of calling it.
_STACKABLE = ("einsum", "normalize")


def unroll_stacks(program: Program) -> Program:
    """Contract the members of stacks one by one, which shows the chains that stacks hide."""
    builder = Builder()
    moved = builder.adopt_inputs(program)
    members: dict[int, list[int]] = {}
    for step in program.steps:
        source = step.reads[0] if step.reads else -1
        if step.kernel == "unbind" and step.settings == (0,) and source in members:
            moved.update(zip(step.writes, members[source], strict=True))
            continue
        builder.copy(step, moved)
        if step.kernel == "stack":
            members[step.writes[0]] = [moved[value] for value in step.reads]
        elif step.kernel == "einsum" and (parts := _each_member(builder, step, moved, members)):
            members[step.writes[0]] = parts
        elif step.kernel == "crop" and _changes_nothing(
            builder, moved[source], moved[step.writes[0]]
        ):
            moved[step.writes[0]] = moved[source]
    return builder.finish(moved[program.output])


def _changes_nothing(builder: Builder, before: int, after: int) -> bool:
    return builder.shapes[before] == builder.shapes[after]


def _each_member(
    builder: Builder, step: Step, moved: dict[int, int], members: dict[int, list[int]]
) -> list[int] | None:
    inputs, output = step.settings
    stacked = [
        value for value, own in zip(step.reads, inputs, strict=True) if own[:1] == output[:1]
    ]
    n_holders = sum(output[0] in labels for labels in inputs) if output else -1
    if len(stacked) != n_holders or not all(value in members for value in stacked):
        return None
    own = [labels[1:] if labels[:1] == output[:1] else labels for labels in inputs]
    return [
        builder.einsum(
            [members[value][i] if value in stacked else moved[value] for value in step.reads],
            own,
            output[1:],
        )
        for i in range(len(members[stacked[0]]))
    ]


def stack_like_steps(program: Program) -> Program:
    """Run independent contractions of the same shape as one, such as the nodes of a tree layer."""
    levels = dict.fromkeys(program.inputs, 0)
    groups = defaultdict(list)
    for number, step in enumerate(program.steps):
        level = max((levels[value] for value in step.reads), default=0)
        level += step.kernel in _STACKABLE
        levels.update(dict.fromkeys(step.writes, level))
        shapes = tuple(program.shapes[value] for value in step.reads + step.writes)
        if step.kernel in _STACKABLE and max(map(numel, shapes)) <= _LARGEST:
            kinds = tuple(type(size) for shape in shapes for size in shape)
            static = Free not in kinds
            groups[
                level, 0, (step.kernel, step.settings, shapes, kinds) if static else number
            ].append(step)
        else:
            groups[level, step.kernel not in _STACKABLE, number].append(step)
    if max(map(len, groups.values()), default=0) < _FEWEST:
        return program

    builder = Builder()
    moved = builder.adopt_inputs(program)
    for key in sorted(groups, key=lambda key: key[:2]):
        if len(groups[key]) >= _FEWEST:
            _emit_stacked(builder, groups[key], moved)
        else:
            for step in groups[key]:
                builder.copy(step, moved)
    return builder.finish(moved[program.output])


def _emit_stacked(builder: Builder, steps: list[Step], moved: dict[int, int]) -> None:
    steps = sorted(steps, key=lambda step: [moved[value] for value in step.reads])
    if steps[0].kernel == "normalize":
        stack = builder.stack([moved[step.reads[0]] for step in steps])
        axes = tuple(axis + 1 for axis in steps[0].settings[0])
        for i, value in enumerate(builder.emit("normalize", [stack], axes)):
            members = builder.emit("unbind", [value], 0)
            moved.update(zip([step.writes[i] for step in steps], members, strict=True))
        return
    inputs, output = steps[0].settings
    operands, labels = [], []
    for position, own in enumerate(inputs):
        values = [moved[step.reads[position]] for step in steps]
        shared = len(set(values)) == 1
        operands.append(values[0] if shared else builder.stack(values))
        labels.append(own if shared else (-1, *own))
    results = builder.emit("unbind", [builder.einsum(operands, labels, (-1, *output))], 0)
    moved.update(zip([step.writes[0] for step in steps], results, strict=True))
