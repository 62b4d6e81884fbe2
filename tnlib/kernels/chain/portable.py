"""The chain kernel in plain torch, for every device, dtype and transform.

All segments are padded to one shape and run together.
"""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tnlib.compiler import cost
from tnlib.compiler.ir import BATCH
from tnlib.compiler.layouts import NO_FEATURE, ChainLayout, Site
from tnlib.kernels import bridge
from tnlib.kernels.chain import tree
from tnlib.kernels.magnitudes import Report, judge, measure
from tnlib.kernels.modes import cacheable, can_wait, transforming
from tnlib.kernels.scaling import split_exponent

_ZERO, _ONE = 0, 1  # Positions of two constants that go before the weights and the features.
_COPIES = 6  # About how often the numbers of all sites are held at once, with their gradients.
_ENOUGH_ELEMENTS = 2**28  # Larger parts are no faster, so only gradients are a reason for them.


@lru_cache(maxsize=16)
def _positions(layout: ChainLayout, group: int | None, device: torch.device) -> list[Tensor]:
    """Return where each padded core ``(site, segment, in, phys, out)``, feature and map comes from.

    The constants come first. With a ``group``, the sites are in the tree's order. Short segments are
    filled out with identity cores, whose feature is the constant one. If any site has a map, all get
    one, ``(site, segment, phys, feature)``.
    """
    sites = [site for segment in layout.segments for site in segment.sites]
    order = tree.site_order(layout.longest, group) if group else np.arange(layout.longest)
    bond, phys, lead = layout.widest, layout.most_phys, (len(order), len(layout.segments))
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
    tables = [it[order] for it in (cores, columns, *[maps] * layout.has_maps)]
    return [cacheable(it, device) for it in (np.arange(2, dtype=np.float32), *tables)]


def _loop(
    reports: list[Report], layout: ChainLayout, cores: Tensor, features: Tensor
) -> tuple[Tensor, Tensor]:
    """Carry the first row through the sites, at a bond's share of the tree's arithmetic."""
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
        reports.append(
            judge(cores.dtype, measure([torch.stack(results)], ignored=is_padding), *factors)
        )
    return tree.ends_of(layout, state.mT.unsqueeze(2)), torch.stack([*exponents, exponent]).sum(0)


def passthroughs(layout: ChainLayout, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return the views of the weights, or of their gradients, that the layout hands on."""
    return [
        weights[weight].view(-1)[offset : offset + math.prod(shape)].view(shape)
        for weight, offset, shape in layout.passthroughs
    ]


def _picked(flat: Tensor, positions: Tensor) -> Tensor:
    return flat.index_select(0, positions.flatten()).view(*positions.shape, *flat.shape[1:])


def _gathered(
    reports: list[Report], layout: ChainLayout, group: int | None, x: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the padded cores, and the features ``(site, segment, phys, batch)`` that they meet."""
    # The tensors of an export are stand-ins, which must not stay in the cache.
    positions = _positions.__wrapped__ if torch.compiler.is_exporting() else _positions
    constants, core_at, *feature_at = positions(layout, group, x.device)
    flat, features = _flat_and_features(reports, constants, feature_at, x, weights)
    return _picked(flat, core_at), features


def _flat_and_features(
    reports: list[Report], constants: Tensor, at: list[Tensor], x: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    dtype, (column_at, *map_at) = torch.promote_types(x.dtype, torch.float32), at
    constants = constants.to(dtype)
    flat = torch.cat([constants, *[weight.reshape(-1).to(dtype) for weight in weights]])
    features = _picked(
        torch.cat([constants[:, None].expand(2, x.shape[0]), x.T.to(dtype)]), column_at
    )
    for maps in [_picked(flat, it) for it in map_at]:
        factors, features = (measure([maps]), measure([features])), maps @ features
        reports.append(judge(dtype, measure([features]), *factors))
    return flat, features


@lru_cache(maxsize=64)
def _after_maps(layout: ChainLayout) -> ChainLayout:
    step, segments = len(layout.segments) * layout.most_phys, []
    for a, segment in enumerate(layout.segments):
        sites = [
            Site(
                *it[:2],
                it.column if it.column == NO_FEATURE else s * step + a * layout.most_phys,
                *it[3:6],
            )
            for s, it in enumerate(segment.sites)
        ]
        segments.append(segment._replace(sites=tuple(sites)))
    return ChainLayout(tuple(segments), layout.sizes, layout.longest * step, layout.passthroughs)


def without_maps(
    reports: list[Report], layout: ChainLayout, x: Tensor, *weights: Tensor
) -> tuple[ChainLayout, Tensor]:
    """Pass the features through the input maps, for a back end that has none."""
    constants, _, *feature_at = _positions(layout, None, x.device)
    features = _flat_and_features(reports, constants, feature_at, x, weights)[1]
    return _after_maps(layout), features.flatten(0, 2).T.contiguous()


def _takes_tree(layout: ChainLayout, x: Tensor, group: int) -> bool:
    batch = BATCH if torch.compiler.is_exporting() else len(x)  # An export serves any batch.
    limit = cost.TREE_LIMIT_ON_CPU if x.is_cpu else cost.TREE_LIMIT
    return layout.most_rows > 1 or batch * layout.widest**2 <= limit * group


def _multiplied(
    reports: list[Report], layout: ChainLayout, group: int | None, x: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the ends, and the exponents ``(segment, batch)``. A ``group`` tries the quick tree."""
    if group is not None:
        found = tree.quick(reports, layout, *_gathered(reports, layout, group, x, *weights), group)
        if found is not None:
            return found
    if _takes_tree(layout, x, 1):
        return tree.careful(reports, layout, *_gathered(reports, layout, 1, x, *weights))
    return _loop(reports, layout, *_gathered(reports, layout, None, x, *weights))


def _in_parts(
    reports: list[Report], layout: ChainLayout, max_elements: int, x: Tensor, *weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Like ``_multiplied``, for as many samples at a time as keep the temporaries within bounds."""
    group = cost.cores_to_merge(layout.most_phys, layout.longest, len(x)) if can_wait(x) else None
    group = group if group and len(x) and _takes_tree(layout, x, group) else None
    multiply = partial(_multiplied, reports, layout, group)
    if torch.compiler.is_compiling() or transforming():
        return multiply(x, *weights)
    bond, is_tree = layout.widest, group or _takes_tree(layout, x, 1)
    per_site = _COPIES * bond * (bond if is_tree else layout.most_phys)
    most = max_elements or math.inf
    most = most if bridge.needs_gradient([x, *weights]) else min(most, _ENOUGH_ELEMENTS)
    n_parts = math.ceil(len(x) * len(layout.segments) * layout.longest * per_site / most)
    if min(n_parts, len(x)) < 2:
        return multiply(x, *weights)
    if torch.is_grad_enabled():  # The backward pass computes each part again.
        multiply = partial(checkpoint, multiply, use_reentrant=False, preserve_rng_state=False)
    ends, exponents = zip(*[multiply(part, *weights) for part in x.chunk(n_parts)], strict=True)
    return torch.cat(ends), torch.cat(exponents, 1)


def products(
    reports: list[Report], layout: ChainLayout, x: Tensor, *weights: Tensor, max_elements: int = 0
) -> list[Tensor]:
    """Return the ends ``(batch, n_ends)``, their exponents ``(batch, segment)`` and the passthroughs.

    The exponents need not be whole numbers.
    """
    ends, exponents = _in_parts(reports, layout, max_elements, x, *weights)
    return [ends.to(x.dtype), exponents.T, *passthroughs(layout, weights)]
