"""What each kernel does to shapes, and how much arithmetic it costs."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from tnlib.planning.layout import ChainLayout
from tnlib.planning.program import BATCH, Free, Labels, Shape, Step, numel

FLOPS_PER_ELEMENT = 30  # Writing one element takes about as long as this much arithmetic.
FLOPS_PER_CALL = 500_000

# Kernels that return views, or at least nothing larger than what they were given.
VIEWS = frozenset(
    {"conj", "crop", "cut", "narrow", "permute", "reshape", "take", "tile", "unbind", "unflatten"}
)
COPIES = frozenset({"concatenate", "gather", "stack"})  # These too only move elements.


def _larger(a: int, b: int) -> int:
    """Return the size that two aligned axes share, keeping a free one free."""
    if isinstance(a, Free) != isinstance(b, Free):
        return a if isinstance(a, Free) else b
    return max(a, b)


def label_sizes(inputs: Sequence[Labels], shapes: Sequence[Shape]) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, size in zip(labels, shape, strict=True):
            sizes[label] = _larger(sizes[label], size) if label in sizes else size
    return sizes


def _einsum(inputs: tuple[Labels, ...], output: Labels, *shapes: Shape) -> list[Shape]:
    sizes = label_sizes(inputs, shapes)
    return [tuple(sizes[label] for label in output)]


def _arithmetic(_: str, a: Shape, b: Shape) -> list[Shape]:
    pairs = zip_longest(reversed(a), reversed(b), fillvalue=1)
    return [tuple(_larger(*sizes) for sizes in pairs)[::-1]]


def _stack(*shapes: Shape) -> list[Shape]:
    full = shapes[0]
    for shape in shapes:
        full = tuple(map(_larger, full, shape))
    return [(len(shapes), *full)]


def _without(shape: Shape, *axes: int) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _concatenate(axis: int, *shapes: Shape) -> list[Shape]:
    return [(*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])]


def _sweep(layout: ChainLayout, n_batches: int, x: Shape, *_: Shape) -> list[Shape]:
    batch = x[:n_batches]
    ends = [shape for arm in layout.arms for shape in ((*batch, arm.rows * arm.width), batch)]
    return ends + [spare.shape for spare in layout.spares]


def _split(n_batch: int, n_left: int, _: str, __: str, rule: Any, shape: Shape) -> list[Shape]:
    batch, left = shape[:n_batch], shape[n_batch : n_batch + n_left]
    right = shape[n_batch + n_left :]
    rank = min(math.prod(left), math.prod(right), rule.rank or math.prod(left))
    if rule.reads_values or any(isinstance(size, Free) for size in left + right):
        rank = Free(rank)
    return [(*batch, *left, rank), (*batch, rank, *right)]


def _crop(sizes: tuple[int | None, ...], shape: Shape) -> list[Shape]:
    return [tuple(old if new is None else new for new, old in zip(sizes, shape, strict=True))]


def _densify(n_rows: int | None, blocks: Sequence[Any], *shapes: Shape) -> list[Shape]:
    total = 0
    for operands, inputs, output in blocks:
        sizes = label_sizes(inputs, [shapes[i] for i in operands])
        total += math.prod(sizes[label] for label in output)
    return [(shapes[0][0], total) if n_rows is None else (n_rows, total // n_rows)]


RULES: dict[str, Callable[..., Sequence[Shape]]] = {
    "arithmetic": _arithmetic,
    "concatenate": _concatenate,
    "conj": lambda shape: [shape],
    "crop": _crop,
    "cut": lambda shapes, flat: shapes,
    "einsum": _einsum,
    "densify": _densify,
    "entrywise": lambda name, shape: [shape],
    "gather": lambda table, flat: [table.array.shape],
    "identity": lambda size, like: [(size, size)],
    "narrow": lambda axis, start, n, shape: [(*shape[:axis], n, *shape[axis + 1 :])],
    "ones": lambda features: [(features[0], 1)],
    "product": lambda n_rows, weights, features, *shapes: [(shapes[0][0], n_rows)],
    "regroup": lambda plan, ranks, u, x, _: [(plan.copies * plan.n_segments, *ranks, x[0])],
    "unflatten": lambda axis, sizes, shape: [(*shape[:axis], *sizes, *shape[axis + 1 :])],
    "layer": lambda layout, through, x, *_: [(x[0], *[core.shape[1] for core in layout.spares])],
    "log_abs": lambda placements, shape, *exponents: [shape],
    "normalize": lambda axes, shape: [shape, _without(shape, *axes)],
    "permute": lambda order, shape: [tuple(shape[axis] for axis in order)],
    "renormalize": lambda p, axes, shape: [shape],
    "rescale": lambda placements, shape, *exponents: [shape],
    "reshape": lambda n_kept, tail, shape: [(*shape[:n_kept], *tail)],
    "split": _split,
    "stack": _stack,
    "sweep": _sweep,
    "take": lambda axis, start, step, count, shape: [(count, *_without(shape, axis))],
    "tile": lambda count, shape: [(count, *shape)],
    "unbind": lambda axis, shape: [_without(shape, axis)] * shape[axis],
    "with_number": lambda symbol, number, reflected, shape: [shape],
}


def flops(step: Step, shapes: Sequence[Shape], batch: int = BATCH) -> int:
    """Return about how many floating-point operations a step takes, forward."""
    reads = [shapes[value] for value in step.reads]
    if step.kernel in VIEWS:
        return 0
    if step.kernel == "einsum":
        return 2 * numel(tuple(label_sizes(step.settings[0], reads).values()), batch)
    if step.kernel in ("sweep", "layer"):
        return (
            2 * batch * sum(arm.multiply_adds for arm in step.settings[step.kernel == "layer"].arms)
        )
    if step.kernel == "regroup":
        plan, (rank, _) = step.settings[0], reads[2]
        return 2 * numel(
            (reads[1][0], rank, plan.n_windows * plan.width + plan.rows.array.size), batch
        )
    if step.kernel == "split":
        return 10 * numel(reads[0], batch) * shapes[step.writes[0]][-1]
    return sum(numel(shapes[value], batch) for value in step.writes)


def temporaries(step: Step, shapes: Sequence[Shape]) -> list[Shape]:
    """Return the shapes of the larger tensors that a step allocates."""
    results = [] if step.kernel in VIEWS else [shapes[value] for value in step.writes]
    if step.kernel == "layer":
        results.append((results[0][0], step.settings[1].n_ends))
    if step.kernel == "regroup":
        plan, (batch, _), (rank, _) = step.settings[0], *[shapes[v] for v in step.reads[1:]]
        results += [(plan.n_windows, rank, plan.width), *[(plan.rows.array.size, rank, batch)] * 3]
    return results


def cost(step: Step, shapes: Sequence[Shape], batch: int = BATCH) -> int:
    """Return about how long a step takes, in flops."""
    written = sum(numel(shapes[value], batch) for value in step.writes) * (step.kernel not in VIEWS)
    if step.kernel == "einsum":  # Large operands are often copied, and their gradients written.
        written += sum(numel(shapes[value], batch) for value in step.reads) // 2
    n_calls = 1
    if step.kernel == "regroup":  # Each thread writes a gradient of the weights.
        n_calls, written = 4, written + 4 * numel(shapes[step.reads[2]])
    return flops(step, shapes, batch) + FLOPS_PER_ELEMENT * written + FLOPS_PER_CALL * n_calls
