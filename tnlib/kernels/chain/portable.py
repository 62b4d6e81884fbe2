"""The chain kernel in plain torch, for every device, dtype and transform.

All arms are padded to one shape and run together, with no synchronization with the host.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tnlib.kernels.magnitudes import Report, judge, measure, merged, normalized
from tnlib.kernels.modes import cacheable
from tnlib.kernels.scaling import normalize
from tnlib.planning.layout import NO_FEATURE, ChainLayout

# A tree does bond times the arithmetic of a loop and keeps a matrix per site and sample, but it
# launches log(sites) kernels. It wins while batch * bond**2 stays below these.
_TREE_LIMIT_ON_CPU = 4_000
_TREE_LIMIT = 250_000
_ZERO, _ONE = 0, 1  # Positions of two constants that go before the weights and the features.


@lru_cache(maxsize=16)
def _positions(layout: ChainLayout, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return where each padded core ``(site, arm, in, phys, out)`` and feature comes from.

    Short arms are filled out with identity cores, whose feature is the constant one.
    """
    sites = [site for arm in layout.arms for site in arm.sites]
    bond, phys = layout.widest, max(site.phys for site in sites)
    lead = (max(len(arm.sites) for arm in layout.arms), len(layout.arms))
    cores = np.full((*lead, bond, phys, bond), _ZERO, dtype=np.int32)
    columns = np.full((*lead, phys), _ZERO, dtype=np.int32)
    columns[..., 0] = _ONE
    starts = list(accumulate(layout.sizes, initial=2))
    for a, arm in enumerate(layout.arms):
        for s, (weight, offset, column, n_in, d, n_out) in enumerate(arm.sites):
            flat = starts[weight] + offset + np.arange(n_in * d * n_out)
            core = flat.reshape(n_out, d, n_in).T if arm.mirrored else flat.reshape(n_in, d, n_out)
            cores[s, a, :n_in, :d, :n_out] = core
            if column != NO_FEATURE:
                columns[s, a, :d] = 2 + column + np.arange(d)
        cores[len(arm.sites) :, a, :, 0, :] = np.eye(bond, dtype=np.int32) * _ONE
    return cacheable(cores, device), cacheable(columns, device)


def _tree(reports: list[Report], cores: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each sample's matrices in pairs. Returns ``(arm, batch, in, out)``."""
    matrices = torch.einsum("saib,salir->sablr", features, cores)
    is_padding = (cores.detach() == 0).all(3).unsqueeze(2)
    first = measure([matrices], is_padding)
    reports.append(judge(cores.dtype, first, measure([cores]), measure([features])))
    matrices, exponents = normalize((3, 4), matrices)
    total, leftovers, found = exponents.sum(0), [], []
    while len(matrices) > 1:
        if len(matrices) % 2:
            matrices, last = matrices.split([len(matrices) - 1, 1])
            leftovers.append(last[0])
        left, right = matrices.unflatten(0, (len(matrices) // 2, 2)).unbind(1)
        matrices = left @ right
        found.append(measure([matrices]))
        matrices, exponents = normalize((3, 4), matrices)
        total = total + exponents.sum(0)
    product = matrices[0]
    for matrix in reversed(leftovers):
        product = product @ matrix
        found.append(measure([product]))
        product, exponent = normalize((2, 3), product)
        total = total + exponent
    factors = merged([normalized(level) for level in (first, *found)])
    reports.append(judge(cores.dtype, merged(found), factors, factors))
    return product, total


def _loop(reports: list[Report], cores: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the first row through the sites. Returns ``(arm, batch, 1, out)``."""
    results, states, exponents = [cores[0, :, 0].mT @ features[0]], [], []  # (arm, bond, batch)
    matrices = cores[1:].flatten(2, 3).mT.unbind()
    for matrix, feature in zip(matrices, features[1:, :, None].unbind(), strict=True):
        state, exponent = normalize((1,), results[-1])
        states.append(state)
        exponents.append(exponent)
        results.append(matrix @ (state.unsqueeze(2) * feature).flatten(1, 2))
    state, exponent = normalize((1,), results[-1])
    with torch.no_grad():
        is_padding = (cores == 0).flatten(2, 3).all(2).unsqueeze(3)
        factors = [measure([it]) for it in (torch.stack([*states, state]), cores, features)]
        reports.append(judge(cores.dtype, measure([torch.stack(results)], is_padding), *factors))
    return state.mT.unsqueeze(2), torch.stack([*exponents, exponent]).sum(0)


def products(
    reports: list[Report], layout: ChainLayout, x: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the ends ``(batch, n_ends)`` and an exponent for each row, ``(batch, n_rows)``."""
    core_at, column_at = _positions(layout, x.device)
    dtype, batch = torch.promote_types(x.dtype, torch.float32), x.shape[0]
    constants = torch.arange(2, device=x.device).to(dtype)
    flat = torch.cat([constants, *[weight.reshape(-1).to(dtype) for weight in weights]])
    columns = torch.cat([constants[:, None].expand(2, batch), x.T.to(dtype)])
    cores = flat.index_select(0, core_at.flatten()).view(core_at.shape)
    features = columns.index_select(0, column_at.flatten()).view(*column_at.shape, batch)

    limit = _TREE_LIMIT_ON_CPU if x.is_cpu else _TREE_LIMIT
    use_tree = layout.n_rows > len(layout.arms) or batch * cores.shape[-1] ** 2 <= limit
    product, exponent = (_tree if use_tree else _loop)(reports, cores, features)
    arms = list(enumerate(layout.arms))
    ends = [product[a, :, : arm.rows, : arm.width].flatten(1) for a, arm in arms]
    exponents = [exponent[a, :, None].expand(batch, arm.rows) for a, arm in arms]
    return torch.cat(ends, 1).to(x.dtype), torch.cat(exponents, 1)
