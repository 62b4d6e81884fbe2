"""What each kernel does to shapes, and how much arithmetic it costs."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from tnlib.planning.layout import ChainLayout
from tnlib.planning.program import BATCH, Free, Labels, Shape, Step, numel

# Kernels that return views, or at least nothing larger than what they were given.
VIEWS = frozenset({"conj", "crop", "cut", "permute", "reshape", "take", "tile", "unbind"})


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


RULES: dict[str, Callable[..., Sequence[Shape]]] = {
    "arithmetic": _arithmetic,
    "concatenate": _concatenate,
    "conj": lambda shape: [shape],
    "crop": _crop,
    "cut": lambda shapes, flat: shapes,
    "einsum": _einsum,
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
    if step.kernel == "sweep":
        return 2 * batch * sum(arm.multiply_adds for arm in step.settings[0].arms)
    if step.kernel == "split":
        return 10 * numel(reads[0], batch) * shapes[step.writes[0]][-1]
    return sum(numel(shapes[value], batch) for value in step.writes)
