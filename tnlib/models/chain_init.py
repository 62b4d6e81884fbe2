"""Initial values for the cores of a chain, each ``(left, phys, right)``."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.graph import fills
from tnlib.models.input_summary import InputSummary

Shape = tuple[int, ...]
METHODS = ("identity", "randn_eye", "canonical", "unit", *fills.METHODS)
NOISE = 1e-6
_COUPLING = 2.0
_SLOWEST_DECAY = 0.7
_SHORTEST = 16  # Shorter rings get the coupling of this length, which is large already.


def _haar(count: int, rows: int, columns: int, **factory: Any) -> Tensor:
    """Return ``count`` random isometries."""
    dtype = torch.promote_types(factory["dtype"] or torch.get_default_dtype(), torch.float32)
    q, r = torch.linalg.qr(
        torch.randn(count, max(rows, columns), min(rows, columns), dtype=dtype, device="cpu")
    )
    q = q * r.diagonal(dim1=1, dim2=2).sgn().unsqueeze(1)
    return (q if rows >= columns else q.mT).to(**factory)


def _canonical(shape: Shape, offset: int, **factory: Any) -> Tensor:
    """Return a core that is ``offset`` sites right of the centre."""
    left, phys, right = shape
    if offset == 0:
        core = torch.randn(shape, **factory)
        return core * (math.sqrt(phys) / core.norm())
    sides = (left * phys, right) if offset < 0 else (left, phys * right)
    return _haar(1, *sides, **factory).reshape(shape) * math.sqrt(phys)


def _near_identity(shape: Shape, weights: Tensor, std: float, **factory: Any) -> Tensor:
    core = fills.fill(shape, "randn", std=std, **factory)
    core.diagonal(dim1=0, dim2=2).add_(weights[:, None].to(**factory))
    return core


def initial_cores(
    shapes: Sequence[Shape],
    method: str,
    *,
    outputs: Collection[int],
    sources: Sequence[int],
    is_open: bool,
    neutral: Tensor | None,
    options: dict[str, float],
    **factory: Any,
) -> list[Tensor]:
    """Return a core for each shape.

    Args:
        shapes: The cores' shapes.
        method: One of ``METHODS``.
        outputs: The sites that take no input.
        sources: For each site, the first that has the same core.
        is_open: Whether boundary vectors ``(1, 0, ...)`` close the chain.
        neutral: For ``"identity"``, weights ``w`` with ``w · embedding(x) = 1``. By default they
            pick the first component.
        options: ``std``, or the options of ``"rand"`` and ``"randn"``.
        factory: ``device`` and ``dtype``.
    """
    if method not in METHODS:
        raise ValueError(f"init_method must be one of {METHODS}, got {method!r}")
    if method not in fills.METHODS:
        fills.check_options(method, options, ("std",))
    factory["dtype"] = factory["dtype"] or torch.get_default_dtype()
    center, cores = min(outputs, default=len(shapes) - 1), list[Tensor]()
    outputs = set(outputs) - {sources[site] for site in range(len(shapes)) if site not in outputs}
    firsts = {size: torch.eye(1, size)[0] for size in {shape[1] for shape in shapes}}
    for site, shape in enumerate(shapes):
        if sources[site] < site:
            cores.append(cores[sources[site]])
            continue
        first, last = is_open and site == 0, is_open and site == len(shapes) - 1
        if method in ("identity", "randn_eye"):
            weights = torch.ones(shape[1]) if site in outputs else firsts[shape[1]]
            if method == "identity" and site not in outputs and neutral is not None:
                weights = neutral
            core = _near_identity(shape, weights, options.get("std", NOISE), **factory)
        elif method == "canonical":
            live = (1 if first else shape[0], shape[1], 1 if last else shape[2])
            widths = (0, shape[2] - live[2], 0, 0, 0, shape[0] - live[0])
            core = torch.nn.functional.pad(_canonical(live, site - center, **factory), widths)
        elif method == "unit" and site not in outputs:
            core = _haar(shape[1], shape[0], shape[2], **factory).transpose(0, 1)
        elif method == "unit":
            core = torch.randn(shape, **factory)
        else:
            core = fills.fill(shape, method, factory["device"], factory["dtype"], **options)
        if method != "identity":  # There, the other rows let the boundary vectors learn.
            if first:
                core[1:] = 0
            if last:
                core[:, :, 1:] = 0
        cores.append(core)
    # The trace of the identity is the smallest bond. A shared core cannot make up for that.
    if method == "identity" and not is_open and sources.count(sources[center]) == 1:
        cores[center] /= min(shape[0] for shape in shapes)
    return cores


def uniform_cores(
    shapes: Sequence[Shape], output: int | None, inputs: InputSummary, **factory: Any
) -> list[Tensor]:
    """Return the default start of a ring whose sites share one core, apart from any ``output``.

    Near the identity, such a ring sees only sums over its sites, and its gradient treats all
    directions of the bond alike. So only half of them last. The others decay within a few sites,
    and random couplings to those, which vanish for the mean input, respond to nearby pairs.
    """
    shape, count = shapes[-1 if output == 0 else 0], len(shapes)
    bond, dim, _ = shape
    n_lasting = min(bond, max(1 if output is None else 2, bond // 2))
    decays = torch.linspace(0, _SLOWEST_DECAY, bond - n_lasting)
    std = _COUPLING / (inputs.spread * math.sqrt(max(count, _SHORTEST) * bond))
    core = fills.fill(shape, "randn", std=std, **factory)
    core[:n_lasting, :, :n_lasting] /= math.sqrt(count)  # There, the sites' effects add up.
    neutral = inputs.neutral_of(dim).to(core)
    if inputs.mean is not None:
        core -= (inputs.mean.to(core) @ core)[:, None] * neutral[:, None]
    core += torch.cat([torch.ones(n_lasting), decays]).diag().to(core)[:, None] * neutral[:, None]
    if output is None:
        return [core * n_lasting ** (-1 / count)] * count  # So the trace is 1.
    label = _uniform_output(shapes[output], n_lasting, **factory)
    return [label if site == output else core for site in range(count)]


def _uniform_output(shape: Shape, n_lasting: int, **factory: Any) -> Tensor:
    """Return a core that reads the lasting directions at random, with trace 1 for each output."""
    core = torch.zeros(shape, **factory)
    diagonal = core[:n_lasting, :, :n_lasting].normal_().diagonal(0, 0, 2)
    diagonal += (1 - diagonal.sum(1, keepdim=True)) / n_lasting
    return core
