"""The chain kernel in plain torch, for every device, dtype and transform.

All segments are padded to one shape and run together, with no synchronization with the host.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tnlib.compiler import cost
from tnlib.compiler.ir import BATCH
from tnlib.compiler.layouts import NO_FEATURE, ChainLayout
from tnlib.kernels.magnitudes import Report, judge, measure, merged, normalized
from tnlib.kernels.modes import cacheable
from tnlib.kernels.scaling import split_exponent

_ZERO, _ONE = 0, 1  # Positions of two constants that go before the weights and the features.


@lru_cache(maxsize=16)
def _positions(layout: ChainLayout, device: torch.device) -> list[Tensor]:
    """Return where each padded core ``(site, segment, in, phys, out)``, feature and map comes from.

    Short segments are filled out with identity cores, whose feature is the constant one. If any site
    has a map, all get one, ``(site, segment, phys, feature)``.
    """
    sites = [site for segment in layout.segments for site in segment.sites]
    bond, phys = layout.widest, max(site.phys for site in sites)
    lead = (max(len(segment.sites) for segment in layout.segments), len(layout.segments))
    cores = np.full((*lead, bond, phys, bond), _ZERO, dtype=np.int32)
    columns = np.full((*lead, max(site.n_columns for site in sites)), _ZERO, dtype=np.int32)
    maps = np.tile(np.eye(phys, columns.shape[2], dtype=np.int32) * _ONE, (*lead, 1, 1))
    columns[..., 0] = _ONE
    starts = list(accumulate(layout.sizes, initial=2))
    for a, segment in enumerate(layout.segments):
        for s, site in enumerate(segment.sites):
            weight, offset, column, n_in, d, n_out, map_weight, map_offset, map_rows = site
            flat = starts[weight] + offset + np.arange(n_in * d * n_out)
            core = (
                flat.reshape(n_out, d, n_in).T if segment.mirrored else flat.reshape(n_in, d, n_out)
            )
            cores[s, a, :n_in, :d, :n_out] = core
            if column != NO_FEATURE:
                columns[s, a, : site.n_columns] = 2 + column + np.arange(site.n_columns)
            if map_rows:
                matrix = starts[map_weight] + map_offset + np.arange(site.map_numel)
                maps[s, a] = _ZERO
                maps[s, a, :d, :map_rows] = matrix.reshape(map_rows, d).T
        cores[len(segment.sites) :, a, :, 0, :] = np.eye(bond, dtype=np.int32) * _ONE
    return [cacheable(it, device) for it in (cores, columns, *[maps] * layout.has_maps)]


def _tree(reports: list[Report], cores: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply each sample's matrices in pairs. Returns ``(segment, batch, in, out)``."""
    matrices = torch.einsum("saib,salir->sablr", features, cores)
    is_padding = (cores.detach() == 0).all(3).unsqueeze(2)
    first = measure([matrices], is_padding)
    reports.append(judge(cores.dtype, first, measure([cores]), measure([features])))
    matrices, exponents = split_exponent((3, 4), matrices)
    total, leftovers, found = exponents.sum(0), [], []
    while len(matrices) > 1:
        if len(matrices) % 2:
            matrices, last = matrices.split([len(matrices) - 1, 1])
            leftovers.append(last[0])
        left, right = matrices.unflatten(0, (len(matrices) // 2, 2)).unbind(1)
        matrices = left @ right
        found.append(measure([matrices]))
        matrices, exponents = split_exponent((3, 4), matrices)
        total = total + exponents.sum(0)
    product = matrices[0]
    for matrix in reversed(leftovers):
        product = product @ matrix
        found.append(measure([product]))
        product, exponent = split_exponent((2, 3), product)
        total = total + exponent
    factors = merged([normalized(level) for level in (first, *found)])
    reports.append(judge(cores.dtype, merged(found), factors, factors))
    return product, total


def _loop(reports: list[Report], cores: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the first row through the sites. Returns ``(segment, batch, 1, out)``."""
    results, states, exponents = [cores[0, :, 0].mT @ features[0]], [], []  # (segment, bond, batch)
    matrices = cores[1:].flatten(2, 3).mT.unbind()
    for matrix, feature in zip(matrices, features[1:, :, None].unbind(), strict=True):
        state, exponent = split_exponent((1,), results[-1])
        states.append(state)
        exponents.append(exponent)
        results.append(matrix @ (state.unsqueeze(2) * feature).flatten(1, 2))
    state, exponent = split_exponent((1,), results[-1])
    with torch.no_grad():
        is_padding = (cores == 0).flatten(2, 3).all(2).unsqueeze(3)
        factors = [measure([it]) for it in (torch.stack([*states, state]), cores, features)]
        reports.append(judge(cores.dtype, measure([torch.stack(results)], is_padding), *factors))
    return state.mT.unsqueeze(2), torch.stack([*exponents, exponent]).sum(0)


def passthroughs(layout: ChainLayout, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the views of the weights, or of their gradients, that the layout hands on."""
    return [
        weights[weight].view(-1)[offset : offset + math.prod(shape)].view(shape)
        for weight, offset, shape in layout.passthroughs
    ]


def products(
    reports: list[Report], layout: ChainLayout, x: Tensor, *weights: Tensor
) -> list[Tensor]:
    """Return the ends ``(batch, n_ends)``, their exponents ``(batch, n_rows)`` and the passthroughs."""
    # The tensors of an export are stand-ins, which must not stay in the cache.
    positions = _positions.__wrapped__ if torch.compiler.is_exporting() else _positions
    core_at, column_at, *map_at = positions(layout, x.device)
    dtype, batch = torch.promote_types(x.dtype, torch.float32), x.shape[0]
    constants = torch.arange(2, device=x.device).to(dtype)
    flat = torch.cat([constants, *[weight.reshape(-1).to(dtype) for weight in weights]])
    columns = torch.cat([constants[:, None].expand(2, batch), x.T.to(dtype)])
    cores = flat.index_select(0, core_at.flatten()).view(core_at.shape)
    features = columns.index_select(0, column_at.flatten()).view(*column_at.shape, batch)
    for at in map_at:
        maps = flat.index_select(0, at.flatten()).view(at.shape)
        factors, features = (measure([maps]), measure([features])), maps @ features
        reports.append(judge(dtype, measure([features]), *factors))

    limit = cost.TREE_LIMIT_ON_CPU if x.is_cpu else cost.TREE_LIMIT
    usual = BATCH if torch.compiler.is_exporting() else batch  # An export serves any batch.
    use_tree = layout.n_rows > len(layout.segments) or usual * cores.shape[-1] ** 2 <= limit
    product, exponent = (_tree if use_tree else _loop)(reports, cores, features)
    segments = list(enumerate(layout.segments))
    ends = [product[a, :, : segment.rows, : segment.width].flatten(1) for a, segment in segments]
    exponents = [exponent[a, :, None].expand(batch, segment.rows) for a, segment in segments]
    return [torch.cat(ends, 1).to(x.dtype), torch.cat(exponents, 1), *passthroughs(layout, weights)]
