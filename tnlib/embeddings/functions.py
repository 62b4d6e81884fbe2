"""Embeddings as functions. They take any shape, and put the new axis at ``axis``."""

import math

import torch
from torch import Tensor

from tnlib.kernels.modes import can_read, is_capturing, peak, transforming
from tnlib.sizes import positive

MOST_COMPONENTS = 1024


def check_size(name: str, size: int, least: int = 1) -> int:
    return size if size == least else positive(name, size, MOST_COMPONENTS)


def check_tensor(data: object) -> Tensor:
    """Return an input, or raise unless it is a tensor."""
    if not isinstance(data, Tensor):
        raise TypeError(f"expected a torch.Tensor, got {type(data).__name__}")
    return data


def refuse_in_graph(is_bad: Tensor, message: str) -> None:
    """Make a compiled or traced graph raise, where Python cannot look at the values."""
    if not (transforming() or is_capturing(is_bad)):
        torch._assert_async(~is_bad.any(), message)


def check_range(data: Tensor, high: float, what: str) -> None:
    if not can_read(data):
        refuse_in_graph((data < 0) | (data > high), f"{what} takes values in [0, {high}]")
    elif data.numel():
        data = data.detach()
        if transforming():
            low, top = -peak(data * -1.0), peak(data)
        else:
            low, top = [end.item() for end in data.aminmax()]
        if math.isnan(low):
            check_range(data.nan_to_num(), high, what)
        elif low < 0 or top > high:
            raise ValueError(f"{what} takes values in [0, {high}], got values from {low} to {top}")


def one_hot(codes: Tensor, dim: int) -> Tensor:
    """Return ``(*codes.shape, dim)`` for whole numbers given as floats. NaN stays NaN."""
    return torch.stack([(1 - (codes - k).abs()).clamp(min=0) for k in range(dim)], -1)


def _powers(data: Tensor, degree: int) -> list[Tensor]:
    powers = [torch.ones_like(data), data]
    for _ in range(degree - 1):
        powers.append(powers[-1] * data)
    return powers[: degree + 1]


def poly(data: Tensor, degree: int = 2, axis: int = -1) -> Tensor:
    """Return ``(1, x, ..., x**degree)``.

    Example:
        >>> poly(torch.tensor([0.5]))
        tensor([[1.0000, 0.5000, 0.2500]])
    """
    return torch.stack(_powers(check_tensor(data), check_size("degree", degree, 0)), axis)


def add_ones(data: Tensor, axis: int = -1) -> Tensor:
    """Return ``(1, x)``."""
    return poly(data, 1, axis)


def unit(data: Tensor, dim: int = 2, axis: int = -1) -> Tensor:
    """Map each value in [0, 1] to a vector of length one.

    Component ``k`` is ``sqrt(C(dim-1, k)) * cos(a)**(dim-1-k) * sin(a)**k``, with ``a = x*pi/2``.

    Example:
        >>> unit(torch.tensor([0.0, 0.5]))
        tensor([[1.0000, 0.0000],
                [0.7071, 0.7071]])
    """
    angle, degree = check_tensor(data) * (math.pi / 2), check_size("dim", dim) - 1
    cos, sin = _powers(angle.cos(), degree), _powers(angle.sin(), degree)
    inner = [math.comb(degree, k) ** 0.5 * cos[degree - k] * sin[k] for k in range(1, degree)]
    return torch.stack([cos[degree], *inner, sin[degree]][:dim], axis)


def legendre(data: Tensor, dim: int = 2, axis: int = -1) -> Tensor:
    """Return the first ``dim`` polynomials that are orthonormal on [0, 1]: ``1, √3 (2x - 1), ...``."""
    u = check_tensor(data) * 2.0 - 1
    terms = [torch.ones_like(u), u]
    for k in range(2, check_size("dim", dim)):
        terms.append(((2 * k - 1) * u * terms[-1] - (k - 1) * terms[-2]) / k)
    return torch.stack([it * math.sqrt(2 * k + 1) for k, it in enumerate(terms[:dim])], axis)


def harmonics(data: Tensor, count: int, period: float) -> list[Tensor]:
    """Return the cosine and sine of ``2*pi*k*x / period``, for ``k`` from 1 to ``count``."""
    angles = [data * (2 * math.pi * k / period) for k in range(1, count + 1)]
    return [wave for angle in angles for wave in (angle.cos(), angle.sin())]


def fourier(data: Tensor, dim: int = 2, axis: int = -1) -> Tensor:
    """Return the first ``dim`` of ``1, √2 cos(2πx), √2 sin(2πx), √2 cos(4πx), ...``."""
    waves = harmonics(check_tensor(data), check_size("dim", dim) // 2, 1.0)[: dim - 1]
    ones = torch.ones_like(waves[0] if waves else data * 1.0)
    return torch.stack([ones, *[wave.mul_(math.sqrt(2)) for wave in waves]], axis)


def discretize(data: Tensor, level: int, base: int = 2, axis: int = -1) -> Tensor:
    """Return the first ``level`` digits of each value in [0, 1], as floats. 1 has the top code.

    Example:
        >>> discretize(torch.tensor([0.625, 1.0]), level=3)
        tensor([[1., 0., 1.],
                [1., 1., 1.]])
    """
    check_range(check_tensor(data), 1, "discretize")
    check_size("base", base)
    scales = [float(base) ** (i + 1) for i in range(check_size("level", level))]
    digits = torch.stack([(data.detach() * it).floor_().remainder_(base) for it in scales], axis)
    return digits.masked_fill_((data >= 1).unsqueeze(axis), base - 1)


def basis(data: Tensor, dim: int = 2, axis: int = -1) -> Tensor:
    """Return the one-hot vector of each integer from 0 to ``dim - 1``, as int64."""
    if check_tensor(data).is_floating_point() or data.is_complex():
        raise TypeError(f"basis takes integers, got {data.dtype}; see discretize, or Basis")
    check_range(data, check_size("dim", dim) - 1, "basis")
    return torch.stack([data == k for k in range(dim)], axis).long()
