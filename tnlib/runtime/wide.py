"""Runs a program with an exponent for every entry, so that nothing can leave the range.

This is the last resort, and slow. Mantissas are doubles, and autograd sees only them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tnlib.kernels.modes import peak
from tnlib.planning.program import Program, Step
from tnlib.planning.shapes import COPIES, VIEWS
from tnlib.runtime.steps import KERNELS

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


def _arithmetic(symbol: str, a: Wide, b: Wide) -> Wide:
    if symbol == "*":
        return _widened(a.mantissa * b.mantissa, a.exponent + b.exponent)
    if symbol == "/":
        return _widened(a.mantissa / b.mantissa, a.exponent - b.exponent)
    return _add(a, b if symbol == "+" else b._replace(mantissa=-b.mantissa))


def _with_number(symbol: str, number: complex, reflected: bool, value: Wide) -> Wide:
    other = _widened(torch.ones_like(value.exponent) * number)
    return _arithmetic(symbol, *((other, value) if reflected else (value, other)))


def _renormalize(p: float, axes: tuple[int, ...], value: Wide) -> Wide:
    top = value.top(axes)
    scaled = value.over(top)
    is_zero = scaled.detach().abs().amax(axes, True) == 0
    norm = torch.linalg.vector_norm(scaled.masked_fill(is_zero, 1), p, axes, keepdim=True)
    return _widened(value.mantissa / norm.masked_fill(is_zero, 1), value.exponent - top)


def _split(n_batch: int, n_left: int, mode: str, side: str, rule: Any, value: Wide) -> list[Wide]:
    """The factor that is no isometry takes each sample's exponent. A cutoff needs true values."""
    rank = value.exponent.ndim
    top = value.top(tuple(range(n_batch, rank))) * (rule.cutoff is None)
    scaled = Wide(value.mantissa, value.exponent - top).plain()
    factors = KERNELS["split"](n_batch, n_left, mode, side, rule, scaled)
    taker = int(mode == "qr" or (mode != "rq" and side == "right"))
    shape = (*top.shape[:n_batch], *[1] * (factors[taker].ndim - n_batch))
    return [_widened(it, top.view(shape) if i == taker else 0.0) for i, it in enumerate(factors)]


def _results(step: Step, values: list[Wide]) -> Any:
    name, settings, kernel = step.kernel, step.settings, KERNELS[step.kernel]
    if name in VIEWS | COPIES:
        mantissas, exponents = [kernel(*settings, *part) for part in zip(*values, strict=True)]
        is_one = isinstance(mantissas, Tensor)
        return Wide(mantissas, exponents) if is_one else list(map(Wide, mantissas, exponents))
    if name in ("einsum", "regroup"):
        return _multilinear(partial(kernel, *settings), values)
    if name == "normalize":  # No exponent needs splitting off, so none is ever applied.
        return [values[0], _widened(kernel(*settings, values[0].exponent * 0)[1])]
    if name == "rescale":
        return values[0]
    if name == "log_abs":
        return _widened(values[0].mantissa.abs().log() + values[0].exponent * math.log(2))
    own: dict[str, Callable[..., Any]] = {
        "arithmetic": _arithmetic,
        "with_number": _with_number,
        "renormalize": _renormalize,
        "split": _split,
    }
    if name in own:
        return own[name](*settings, *values)
    return _widened(kernel(*settings, *[value.plain() for value in values]))


def run_wide(program: Program, operands: Sequence[Tensor]) -> Tensor:
    """Run a lowered program without fused chains, on operands in double precision."""
    live = dict(zip(program.inputs, map(_widened, operands), strict=True))
    last_reader = {value: step for step in program.steps for value in step.reads}
    for step in program.steps:
        results = _results(step, [live[value] for value in step.reads])
        live.update(
            zip(step.writes, [results] if isinstance(results, Wide) else results, strict=True)
        )
        for value in {value for value in step.reads if last_reader[value] is step}:
            del live[value]
    return live[program.output].plain()
