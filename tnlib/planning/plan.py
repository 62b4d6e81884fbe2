"""Plans: lowered programs, ready to run and to print."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from opt_einsum import get_symbol

from tnlib.planning.factorized import expand_products
from tnlib.planning.junctions import fuse_junction
from tnlib.planning.lowering import lower
from tnlib.planning.pairs import recipe_for, weighing_for
from tnlib.planning.program import Batch, Program, Shape, Step, numel
from tnlib.planning.shapes import flops, temporaries
from tnlib.planning.signatures import Signature, signature_of
from tnlib.planning.stacks import stack_like_steps, unroll_stacks
from tnlib.planning.tails import Tail, find_tail
from tnlib.planning.watching import Watch, choose_watch

_MOST_LINES = 40
_MOST_WEIGHED = 16  # Up to this length, broadcasting beats a batch of matrix-vector products.

PLANS: "WeakValueDictionary[int, Plan]" = WeakValueDictionary()
_keys = count()


class Call(NamedTuple):
    """A step as it runs. ``frees`` are the values that no later call reads."""

    kernel: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    settings: tuple[Any, ...]
    frees: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How to compute a program.

    Attributes:
        program: The lowered steps, with their shapes.
        calls: The steps before the tail, as the runtime takes them.
        tail: The last steps, if they can run as one kernel.
        tail_calls: Those steps, for when they do not.
        largest_fixed: Elements of the largest temporary that has no batch axis.
        largest_per_sample: Elements per sample of the largest temporary that has one.
        watch: The values whose magnitudes a run measures.
        recorded: The program before it was lowered.
        signature: The result's shape, unless it depends on values or chance.
        key: The plan's number in ``PLANS``, since a torch operator cannot take an object.
    """

    program: Program
    calls: tuple[Call, ...]
    tail: Tail | None
    tail_calls: tuple[Call, ...]
    largest_fixed: int
    largest_per_sample: int
    watch: Watch
    recorded: Program
    signature: Signature | None
    key: int = field(default_factory=_keys.__next__)

    def __post_init__(self) -> None:
        PLANS[self.key] = self

    def explain(self, batch: int, itemsize: int) -> str:
        """Return a table of the steps, with their arithmetic and the largest temporary."""
        shapes, steps = self.program.shapes, self.program.steps
        rows = [("step", "kernel", "does", "result", "flops")]
        for number, step in enumerate(steps):
            result = _spell(shapes[step.writes[0]]) + " ..." * (len(step.writes) > 1)
            cost = f"{flops(step, shapes, batch):,}"
            rows.append((str(number), step.kernel, _describe(step), result, cost))
        if len(rows) > _MOST_LINES:
            rows[_MOST_LINES - 10 : -10] = [("...", "", "", "", "")]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        total = sum(flops(step, shapes, batch) for step in steps)
        largest = max(self.largest_fixed, self.largest_per_sample * batch)
        summary = (
            f"{len(steps)} steps and {total:,} flops at batch {batch}; "
            f"largest temporary {largest:,} elements ({readable_bytes(largest * itemsize)})"
        )
        return "\n".join([*self.program.notes, *lines, summary])


def readable_bytes(n_bytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 999.5:
            return f"{n_bytes:.3g} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:.3g} TB"


def _as_call(step: Step, shapes: tuple[Shape, ...], frees: tuple[int, ...]) -> Call:
    """Choose how to run a contraction of two operands."""
    call = Call(step.kernel, step.reads, step.writes, step.settings, frees)
    if step.kernel != "einsum" or len(step.reads) != 2:
        return call
    (a, b), output = step.settings
    recipe = recipe_for(a, b, output)
    for (large, small), reads in (((a, b), step.reads), ((b, a), step.reads[::-1])):
        summed = [size for k, size in zip(small, shapes[reads[1]], strict=True) if k not in output]
        if (
            recipe.n_batch
            and summed
            and set(small) <= set(large)
            and math.prod(summed) <= _MOST_WEIGHED
        ):
            return call._replace(
                kernel="weigh", reads=reads, settings=weighing_for(large, small, output)
            )
    swapped = recipe_for(b, a, output)
    if recipe.out_order is not None and swapped.out_order is None:
        return call._replace(kernel="pair", reads=step.reads[::-1], settings=(swapped,))
    return call._replace(kernel="pair", settings=(recipe,))


@lru_cache(maxsize=32)
def make_plan(recorded: Program) -> Plan:
    """Plan a recorded program."""
    recorded, program = expand_products(recorded), None
    if any(step.kernel == "stack" for step in recorded.steps):
        program = lower(unroll_stacks(recorded))
    if program is None or not any(step.kernel == "sweep" for step in program.steps):
        program = lower(recorded)
    program = fuse_junction(stack_like_steps(program))

    watch = choose_watch(program)
    tail = find_tail(program, watch.results)
    last = tail.steps if tail else ()
    in_tail = {step.writes for step in last}
    first = [step for step in program.steps if step.writes not in in_tail]
    read, calls = {program.output}, list[Call]()
    for step in reversed([*first, *last]):
        frees = tuple(value for value in {*step.reads, *step.writes} if value not in read)
        read.update(step.reads)
        calls.append(_as_call(step, program.shapes, frees))

    largest = {False: 0, True: 0}
    for step in program.steps:
        for shape in temporaries(step, program.shapes):
            batched = any(isinstance(size, Batch) for size in shape)
            largest[batched] = max(largest[batched], numel(shape, 1))
    ordered, cut = tuple(calls[::-1]), len(first)
    rest = (largest[False], largest[True], watch, recorded, signature_of(program))
    return Plan(program, ordered[:cut], tail, ordered[cut:], *rest)


@lru_cache(maxsize=8)
def unfused(plan: Plan) -> Program:
    """Return a plan's program with its chains contracted pair by pair."""
    return lower(plan.recorded, fuse_chains=False)


def _spell(shape: Shape) -> str:
    return f"({', '.join('batch' if isinstance(size, Batch) else str(size) for size in shape)})"


def _describe(step: Step) -> str:
    if step.kernel == "einsum":
        inputs, output = step.settings
        *given, wanted = ["".join(map(get_symbol, labels)) for labels in (*inputs, output)]
        return f"{','.join(given)}->{wanted}"
    if step.kernel in ("sweep", "layer"):
        lengths = [sum(site.column >= 0 for site in arm.sites) for arm in step.settings[0].arms]
        return f"fused chain of {' + '.join(map(str, lengths))} sites"
    return ""
