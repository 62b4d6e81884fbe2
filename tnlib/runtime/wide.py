"""Runs a program with an exponent for every entry, so that nothing can leave the range.

This is the last resort, and slow. Mantissas are doubles, and autograd sees only them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce, singledispatch
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlib.compiler import ops
from tnlib.compiler.ir import Op, Program, last_uses
from tnlib.compiler.plan import ESSENTIAL_PASSES, lower
from tnlib.kernels import KERNELS, dense
from tnlib.kernels.modes import peak

_BAND = 300  # Three factors from bands of this many binary orders cannot underflow a double.
_MOST_SHIFT = 600  # Only zeros are shifted up, and their gradients must stay finite.


class Wide(NamedTuple):
    """``mantissa * 2**exponent``, entry by entry."""

    mantissa: Tensor
    exponent: Tensor

    def top(self, axes: tuple[int, ...]) -> Tensor:
        """Return the largest exponent over some axes, among the entries that are not zero."""
        exponents = self.exponent.masked_fill(self.mantissa.detach() == 0, -math.inf)
        return (exponents.amax(axes, True) if axes else exponents).nan_to_num(neginf=0.0)

    def over(self, exponent: Tensor | float) -> Tensor:
        """Return the values over ``2**exponent``, which is at least about their size."""
        return self.mantissa * (self.exponent - exponent).clamp(max=_MOST_SHIFT).exp2()

    def plain(self) -> Tensor:
        return _shifted(self.mantissa, self.exponent)


def _shifted(tensor: Tensor, exponent: Tensor) -> Tensor:
    """Multiply by ``2**exponent`` in two finite factors, since that itself may be out of range."""
    half = (exponent / 2).floor().clamp(max=1023)
    return tensor * half.exp2() * (exponent - half).clamp(max=1023).exp2()


def _widened(tensor: Tensor, exponent: Tensor | float = 0.0) -> Wide:
    own = tensor.detach().abs().log2().floor().nan_to_num(0.0, 0.0, 0.0)
    return Wide(_shifted(tensor, -own), own + exponent)


def _add(a: Wide, b: Wide) -> Wide:
    first = torch.where(a.mantissa.detach() == 0, b.exponent, a.exponent)
    exponent = torch.maximum(first, torch.where(b.mantissa.detach() == 0, a.exponent, b.exponent))
    return _widened(a.over(exponent) + b.over(exponent), exponent)


def _bands(value: Wide) -> Iterator[tuple[Tensor, float]]:
    """Yield plain tensors with one exponent each, which add up to ``value``."""
    rest = value.exponent
    while (top := peak(rest)) > -math.inf:
        inside = rest > top - _BAND
        yield torch.where(inside, value.over(top), 0), top
        rest = rest.masked_fill(inside, -math.inf)


def _multilinear(function: Callable[..., Tensor], values: Sequence[Wide]) -> Wide:
    bands = [list(_bands(value)) or [(value.mantissa, 0.0)] for value in values]
    terms = (
        _widened(function(*[part for part, _ in choice]), sum(top for _, top in choice))
        for choice in product(*bands)
    )
    return reduce(_add, terms)


@singledispatch
def _run(op: Op, *values: Wide) -> Sequence[Wide]:
    """An operation without a rule of its own works on the true values, in double precision."""
    kernel: Callable[..., Any] = partial(KERNELS[type(op)], op)
    if isinstance(op, ops.Movement):
        moved = [kernel(*part) for part in zip(*values, strict=True)]
        return [Wide(*moved)] if isinstance(moved[0], Tensor) else list(map(Wide, *moved))
    if op.is_multilinear:
        return [_multilinear(kernel, values)]
    return [_widened(kernel(*[value.plain() for value in values]))]


# No exponent needs splitting off, so none is ever applied.
_run.register(ops.SplitExponent, lambda op, value: [value, value])
_run.register(ops.ApplyExponents, lambda op, value, *_: [value])


@_run.register
def _log_abs(op: ops.LogAbs, value: Wide) -> list[Wide]:
    return [_widened(value.mantissa.abs().log() + value.exponent * math.log(2))]


@_run.register
def _arithmetic(op: ops.Arithmetic, a: Wide, b: Wide) -> list[Wide]:
    if op.operator in "+-":
        return [_add(a, b if op.operator == "+" else b._replace(mantissa=-b.mantissa))]
    if op.operator == "*":
        return [_widened(a.mantissa * b.mantissa, a.exponent + b.exponent)]
    return [_widened(a.mantissa / b.mantissa, a.exponent - b.exponent)]


@_run.register
def _with_number(op: ops.WithNumber, value: Wide) -> list[Wide]:
    pair = (value, _widened(torch.ones_like(value.exponent) * op.number))
    return _arithmetic(ops.Arithmetic(op.operator), *(pair[::-1] if op.reflected else pair))


@_run.register
def _renormalize(op: ops.Renormalize, value: Wide) -> list[Wide]:
    top = value.top(op.axes)
    norms = dense.norms(op, value.over(top), value.mantissa.detach().abs().amax(op.axes, True) == 0)
    return [_widened(value.mantissa / norms, value.exponent - top)]


@_run.register
def _split(op: ops.Split, value: Wide) -> list[Wide]:
    """The factor that is no isometry takes each sample's exponent. A cutoff needs true values."""
    top = value.top(tuple(range(op.n_batch, value.exponent.ndim))) * (op.cutoff is None)
    factors = KERNELS[ops.Split](op, _shifted(value.mantissa, value.exponent - top))
    taker = int(op.mode == "qr" or (op.mode != "rq" and op.side == "right"))
    shape = (*top.shape[: op.n_batch], *[1] * (factors[taker].ndim - op.n_batch))
    return [_widened(it, top.view(shape) if i == taker else 0.0) for i, it in enumerate(factors)]


_lowered = lru_cache(maxsize=8)(partial(lower, passes=ESSENTIAL_PASSES))


def run_wide(recorded: Program, operands: Sequence[Tensor]) -> Tensor:
    """Run a program on operands in double precision."""
    program = _lowered(recorded)
    live = dict(zip(program.inputs, map(_widened, operands), strict=True))
    for step, frees in zip(program.steps, last_uses(program.steps, program.output), strict=True):
        live.update(zip(step.writes, _run(step.op, *[live[it] for it in step.reads]), strict=True))
        for value in frees:
            del live[value]
    return live[program.output].plain()
