"""Turning arrays and functions into the cores of a chain."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tnlib.errors import ShapeError
from tnlib.graph.node import Device
from tnlib.linalg.chains import exact, relative_distance, unflattened
from tnlib.linalg.splitting import Truncation, tensor_train, thin_svd
from tnlib.models import MPS
from tnlib.models.chain import compact
from tnlib.sizes import positive

__all__ = ["mat_to_mpo", "tt_rss", "vec_to_mps"]

Function = Callable[[Tensor], Tensor]
_Sites = list[
    tuple[int, Tensor, Tensor] | None
]  # Feature, domain and vectors; None for the output.
_MOST_EVALUATIONS = 10**9  # For one site.


def _check(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        found = getattr(tensor, "dtype", type(tensor))
        raise TypeError(f"expected a floating-point or complex tensor, got {found}")


def vec_to_mps(
    vec: Tensor,
    n_batches: int = 0,
    rank: int | None = None,
    cum_percentage: float | None = None,
    cutoff: float | None = None,
    renormalize: bool = False,
) -> list[Tensor]:
    """Split a tensor into the cores of an open ``MPS``, by SVDs from left to right.

    Args:
        vec: ``(*batch, *phys_dim)``.
        n_batches: The number of batch axes. They come first in every core, as ``MPSData`` takes them.
        rank: The most singular values to keep at each bond.
        cum_percentage: The share of their sum to keep.
        cutoff: The smallest one to keep.
        renormalize: Whether to spread the norm evenly over the cores.

    Example:
        >>> [tuple(core.shape) for core in vec_to_mps(torch.randn(2, 3, 4))]
        [(2, 2), (2, 3, 4), (4, 4)]
    """
    _check(vec)
    if not 0 <= n_batches < vec.ndim:
        raise ShapeError(f"expected {n_batches} batch axes and a site, got {tuple(vec.shape)}")
    rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
    return compact(tensor_train(vec, n_batches, rule, spread=renormalize), "obc", n_batches)


def mat_to_mpo(
    mat: Tensor,
    rank: int | None = None,
    cum_percentage: float | None = None,
    cutoff: float | None = None,
    renormalize: bool = False,
) -> list[Tensor]:
    """Split ``(in_1, out_1, in_2, out_2, ...)`` into the cores of an open ``MPO``; see ``vec_to_mps``."""
    _check(mat)
    if mat.ndim % 2 or not mat.ndim:
        raise ShapeError(f"expected an input and an output for each site, got {tuple(mat.shape)}")
    rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
    shapes = [(1, a, 1, b) for a, b in zip(mat.shape[::2], mat.shape[1::2], strict=True)]
    cores = tensor_train(mat.reshape(list(map(math.prod, shapes))), 0, rule, spread=renormalize)
    return compact(list(map(unflattened, cores, shapes)), "obc")


def _distinct(ids: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each length, the first sample with each distinct start of that length."""
    groups, found = torch.zeros_like(ids[0]), [ids[0].new_zeros(1)]
    positions = torch.arange(len(groups), device="cpu")
    for column in ids:
        groups = (groups * len(groups) + column).unique(return_inverse=True)[1]
        firsts = positions.new_full((int(groups.max()) + 1,), len(groups))
        found.append(firsts.scatter_reduce(0, groups, positions, "amin"))
    return found


def _default_domain(values: Tensor, count: int) -> Tensor:
    """Return ``count`` points that span one feature's samples."""
    if values.ndim == 1 and values.is_floating_point():
        low, high = float(values.min()), float(values.max())
        return torch.linspace(low, high, count, dtype=values.dtype, device="cpu")
    distinct = values.unique(dim=0)
    positions = torch.linspace(0, len(distinct) - 1, min(count, len(distinct)), device="cpu")
    return distinct[positions.long()]


@dataclass
class _Sketch:
    """Evaluates the function on the start of one sample, a point, and the end of another."""

    function: Function
    samples: Tensor
    batch_size: int
    device: Device

    def outputs(self, x: Tensor) -> Tensor:
        y = torch.cat([self.function(it.to(self.device)).cpu() for it in x.split(self.batch_size)])
        if y.ndim > 2 or len(y) != len(x):
            raise ShapeError(f"the function must return (batch, outputs), got {tuple(y.shape)}")
        if not y.isfinite().all():
            raise ValueError("the function returned NaN or infinite values")
        return y.view(len(y), -1)

    def grid(
        self, starts: Tensor, feature: int, points: Tensor | None, ends: Tensor, labels: Tensor
    ) -> Tensor:
        """Return ``(start, point, end)``, of the outputs ``labels[start, end]``.

        Without ``points``, the middle axis runs over all outputs.
        """
        n_points, stop = (1, feature) if points is None else (len(points), feature + 1)
        if len(starts) * n_points * len(ends) > _MOST_EVALUATIONS:
            raise ValueError(f"{len(self.samples):,} sketch samples need too many evaluations")
        tails, parts = self.samples[ends, stop:], []
        step = max(1, self.batch_size // (n_points * len(ends)))
        for rows, own in zip(starts.split(step), labels[:, None, :, None].split(step), strict=True):
            x = self.samples.new_empty(len(rows), n_points, len(ends), *self.samples.shape[1:])
            x[:, :, :, :feature] = self.samples[rows, None, None, :feature]
            x[:, :, :, stop:] = tails
            if points is not None:
                x[:, :, :, feature] = points[:, None]
            y = self.outputs(x.flatten(0, 2)).unflatten(0, x.shape[:3])
            parts.append(y[:, 0].mT if points is None else y.take_along_dim(own, 3)[..., 0])
        return exact(torch.cat(parts))


def tt_rss(
    function: Function,
    embedding: Function,
    sketch_samples: Tensor,
    labels: Tensor | None = None,
    domain: Tensor | Sequence[Tensor] | None = None,
    domain_multiplier: int = 1,
    out_position: int | None = None,
    rank: int | None = None,
    cum_percentage: float | None = None,
    batch_size: int = 4096,
    device: Device = None,
    verbose: bool = True,
    return_info: bool = False,
) -> Any:
    """Return the cores of an open ``MPS`` that, with ``embedding``, approximates a function.

    Each site takes about ``len(sketch_samples) ** 2 * len(domain)`` evaluations.

    Args:
        function: Maps ``(batch, n_features, ...)`` to ``(batch, outputs)``. With several outputs,
            the cores are those of an ``MPSLayer``.
        embedding: Maps the same input to ``(batch, n_features, dim)``.
        sketch_samples: Typical inputs.
        labels: An output for each of them. By default it is drawn in proportion to the squared
            outputs.
        domain: The values at which to fit each site, or a list with those of each feature. By
            default they span that feature's samples.
        domain_multiplier: How many such values to take for each component of the embedding.
        out_position: The output site. By default, the middle.
        rank: The largest bond.
        cum_percentage: The share of the singular values' sum to keep.
        batch_size: The most inputs for one call of ``function``.
        device: Where ``function`` takes its input.
        verbose: Whether to show a progress bar.
        return_info: Whether to return also a dict with ``total_time`` and ``val_eps``, the relative
            error on the sketch samples.
    """
    started, rule = time.perf_counter(), Truncation(rank=rank, cum_percentage=cum_percentage)
    if rule == Truncation():
        raise ValueError("give rank, cum_percentage or both")
    if sketch_samples.ndim < 2 or 0 in sketch_samples.shape:
        raise ShapeError(f"expected samples (batch, n_features, ...), got {sketch_samples.shape}")
    with torch.no_grad():
        samples = sketch_samples.detach().cpu()
        sketch = _Sketch(function, samples, positive("batch_size", batch_size), device)
        targets, vectors = sketch.outputs(samples), embedding(samples.to(device)).cpu()
        labels = _labels(labels, targets)
        n_features = samples.shape[1]
        count = positive("domain_multiplier", domain_multiplier) * vectors.shape[2]
        if domain is None:
            domain = [_default_domain(column, count) for column in samples.unbind(1)]
        domains = [domain] * n_features if isinstance(domain, Tensor) else list(domain)
        position = (n_features + 1) // 2 if out_position is None else out_position
        if len(domains) != n_features or not 0 <= position <= n_features:
            wanted = f"{n_features} domains and an out_position up to {n_features}"
            raise ValueError(f"expected {wanted}, got {len(domains)} and {position}")
        domains = [points.cpu().to(samples.dtype) for points in domains]
        sites: _Sites = [
            (feature, points, exact(embedding(points[:, None].to(device))[:, 0]))
            for feature, points in enumerate(domains)
        ]
        outputs = [position] if targets.shape[1] > 1 else []
        sites[position:position] = [None] * len(outputs)
        noise = 10 * torch.finfo(targets.dtype).eps
        steps = _cores(sketch, labels, exact(vectors), sites, rule, noise)
        bar = tqdm(steps, total=len(sites), unit="site", disable=not verbose)
        dtype = torch.promote_types(targets.dtype, vectors.dtype)
        cores = compact([core.to(dtype) for core in bar], "obc")
        if not return_info:
            return cores
        model = MPS(tensors=cores, out_features=outputs, device="cpu")
        found = model(vectors.to(dtype)).view(targets.shape)
        error = relative_distance(exact(targets), exact(found))
    return cores, {"total_time": time.perf_counter() - started, "val_eps": error}


def _labels(labels: Tensor | None, targets: Tensor) -> Tensor:
    if labels is None or targets.shape[1] == 1:
        sizes = exact(targets).abs()
        shares = (sizes / sizes.amax(1, keepdim=True)).nan_to_num(1.0)  # 0 / 0: any will do.
        return torch.multinomial(shares.square(), 1)[:, 0]
    if labels.shape != targets.shape[:1] or labels.min() < 0 or labels.max() >= targets.shape[1]:
        raise ValueError(f"expected {len(targets)} labels below {targets.shape[1]}")
    return labels.cpu().long()


def _cores(
    sketch: _Sketch, labels: Tensor, vectors: Tensor, sites: _Sites, rule: Truncation, noise: float
) -> Iterator[Tensor]:
    """Yield each core from ``left @ core = span``, where ``span`` is a basis of that site's sketch."""
    values = [labels if it is None else sketch.samples[:, it[0]] for it in sites]
    ids = [column.unique(dim=0, return_inverse=True)[1] for column in values]
    starts, ends = _distinct(ids), _distinct(ids[::-1])[::-1]
    left = vectors.new_ones(len(vectors), 1)
    for site, given in enumerate(sites):
        rows, columns = starts[site], ends[site + 1]
        chosen = labels[rows, None] if None in sites[:site] else labels[columns]
        chosen = chosen.expand(len(rows), len(columns))
        if given is None:
            span = sketch.grid(rows, site, None, columns, chosen)
            own = torch.eye(span.shape[1], device="cpu")[labels]
        else:
            feature, points, basis = given
            span, own = sketch.grid(rows, feature, points, columns, chosen), vectors[:, feature]
            dtype = torch.promote_types(span.dtype, basis.dtype)
            span = torch.linalg.pinv(basis.to(dtype), rtol=noise) @ span.to(dtype)
        if site < len(sites) - 1:
            u, spectrum, _ = thin_svd(span.flatten(0, 1))
            kept = min(rule.n_kept(spectrum), max(1, int((spectrum > noise * spectrum[0]).sum())))
            span = u[:, :kept].unflatten(0, span.shape[:2])
        left = left.to(span.dtype)
        core = torch.linalg.pinv(left[rows], rtol=noise) @ span.flatten(1)
        core = core.unflatten(1, span.shape[1:])
        left = (left.unsqueeze(2) * own.unsqueeze(1)).flatten(1) @ core.flatten(0, 1)
        yield core
