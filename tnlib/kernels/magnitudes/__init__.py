"""Finds out whether products stayed within the range of their dtype.

A product that underflows is off by at most the smallest normal number. So a result is right if all
its entries lie far above that, or if its factors are too large for any product of theirs to
underflow. Numbers here are floats, or tensors inside a graph that is being recorded.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tnlib.kernels import bridge
from tnlib.kernels.magnitudes.rule import Magnitudes, Number, stays_in_range
from tnlib.kernels.modes import can_wait, on_host

_FLOATS = frozenset([float])
# Where all values and scales lie between these bounds, nothing can go wrong, so nothing is reported.
LOW, HIGH = 2.0**-50, 2.0**30


class Report(NamedTuple):
    """What a kernel found: whether it stayed in range, and bounds on the values that it made."""

    in_range: Number
    smallest: Number
    largest: Number


def measure(
    results: Sequence[Tensor], factors: Sequence[Tensor] = (), *, ignored: Tensor | None = None
) -> Magnitudes:
    """Return the magnitudes of all entries. Zeros among ``factors`` do not count, nor ``ignored`` ones.

    On an accelerator each call takes a few launches and one wait, however many tensors it gets.
    """
    if ignored is None and results and bridge.suits([*results, *factors]):
        compiled = bridge.imported(f"{__name__}.compiled").measure
        return merged([compiled(results)], [compiled(factors)]) if factors else compiled(results)
    flat = [it.detach().reshape(-1) for it in (*results, *factors) if it.numel()]
    if not flat:
        return merged([])
    sizes = (torch.cat(flat) if len(flat) > 1 else flat[0]).abs()
    sizes = sizes if sizes.dtype in (torch.float32, torch.float64) else sizes.float()
    counted = sizes[: sum([it.numel() for it in results])] if factors else sizes
    if ignored is not None:
        counted = counted.view(results[0].shape).masked_fill(ignored, math.inf)
    least, largest = counted.min() if counted.numel() else sizes.new_full((), math.inf), sizes.max()
    found = least, torch.threshold(sizes, 0, math.inf).min(), largest
    return Magnitudes(*(on_host(*found) if can_wait(sizes) else found))


def _bound(choose: Callable[..., float], numbers: Sequence[Number]) -> Number:
    """Apply ``min`` or ``max`` to floats, to tensors on their device, or to both."""
    if _FLOATS.issuperset(map(type, numbers)):
        return choose(numbers)
    tensors = torch.stack([number for number in numbers if isinstance(number, Tensor)])
    floats = choose([it for it in numbers if not isinstance(it, Tensor)], default=None)
    found = tensors.min() if choose is min else tensors.max()
    return found if floats is None else found.clamp(**{"max" if choose is min else "min": floats})


def are_ordinary(found: Sequence[Magnitudes]) -> bool:
    """Return whether these values are so moderate that any product of three is right."""
    for least, smallest, largest in found:
        if not (type(least) is float and least > 2**-35 < smallest and largest < 2**15):
            return False
    return True


def merged(results: Sequence[Magnitudes], factors: Sequence[Magnitudes] = ()) -> Magnitudes:
    """Return the magnitudes of several tensors together. Zeros among ``factors`` do not count."""
    if len(results) < 2 and not factors:
        return results[0] if results else Magnitudes(math.inf, math.inf, 0.0)
    least, smallest, largest = zip(*results, *factors, strict=True)
    return Magnitudes(
        _bound(min, least[: len(results)] or (math.inf,)),
        _bound(min, smallest),
        _bound(max, largest),
    )


def normalized(found: Magnitudes) -> Magnitudes:
    """Return bounds for the same values after each sample's largest is scaled into [1, 2)."""
    divisor = found.largest + (found.largest == 0)
    return Magnitudes(found.least / divisor, found.smallest / divisor, 2.0)


def judge(dtype: torch.dtype, results: Magnitudes, *factors: Magnitudes) -> Report:
    """Report on sums of products that each take one entry from each of the ``factors``."""
    term, largest = 1.0, _bound(max, [1.0, results.largest, *[it.largest for it in factors]])
    for _, smallest, _ in factors:
        term = term * (min(smallest, 1.0) if type(smallest) is float else smallest.clamp(max=1))
    in_range = stays_in_range(results, term, largest, torch.finfo(dtype).tiny)
    if len(factors) > 2:  # The product of the first two was not measured.
        return Report(in_range, results.smallest / largest, largest * largest)
    return Report(in_range, results.smallest, largest)


def remarkable(report: Report) -> list[Report]:
    """Return the report, unless its values are so moderate that no gradient can leave the range."""
    in_range, smallest, largest = report
    return [] if in_range is True and smallest > LOW and largest < HIGH else [report]


def gradients_stay_in_range(reports: Sequence[Report], output: Tensor) -> Number:
    """Return whether the output over each intermediate value, about its gradient, is in range."""
    found, limits = measure([output]), torch.finfo(output.dtype)
    _, lows, highs = zip(*reports, strict=True)
    smallest, largest = _bound(min, (LOW, *lows)), _bound(max, (HIGH, *highs))
    not_too_small = found.smallest >= largest * (limits.tiny * 2**24)
    not_too_large = found.largest <= smallest * (limits.max * 2**-8)
    return (not_too_small & not_too_large) | (found.largest == math.inf)
