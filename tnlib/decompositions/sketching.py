"""Cores from evaluations of a function, by recursive sketching from samples."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from tnlib.errors import ShapeError
from tnlib.graph.node import Device
from tnlib.linalg.chains import exact, relative_distance
from tnlib.linalg.splitting import thin_svd
from tnlib.linalg.truncation import Truncation
from tnlib.models import MPS
from tnlib.models.chain import compact
from tnlib.sizes import positive

Function = Callable[[Tensor], Tensor]
_MOST_EVALUATIONS = 10**9  # For one site.


def _distinct(ids: Sequence[Tensor]) -> list[Tensor]:
    """Return, for each length, the first sample with each distinct start of that length."""
    groups, found = torch.zeros_like(ids[0]), [torch.zeros(1, dtype=torch.int64)]
    positions = torch.arange(len(groups))
    for column in ids:
        groups = (groups * len(groups) + column).unique(return_inverse=True)[1]
        firsts = positions.new_full((int(groups.max()) + 1,), len(groups))
        found.append(firsts.scatter_reduce(0, groups, positions, "amin"))
    return found


def _default_domain(values: Tensor, count: int) -> Tensor:
    """Return ``count`` points that span one feature's samples."""
    if values.ndim == 1 and values.is_floating_point():
        low, high = float(values.min()), float(values.max())
        return torch.linspace(low, high, count, dtype=values.dtype)
    distinct = values.unique(dim=0)
    return distinct[torch.linspace(0, len(distinct) - 1, min(count, len(distinct))).long()]


class _Sketch:
    """Evaluates the function on the start of one sample, a point, and the end of another."""

    def __init__(
        self, function: Function, samples: Tensor, labels: Tensor, batch_size: int, device: Device
    ) -> None:
        self.function, self.samples, self.labels = function, samples, labels
        self.batch_size, self.device = batch_size, device

    def outputs(self, x: Tensor) -> Tensor:
        y = torch.cat(
            [self.function(part.to(self.device)).cpu() for part in x.split(self.batch_size)]
        )
        if y.ndim > 2 or len(y) != len(x):
            raise ShapeError(f"the function must return (batch, outputs), got {tuple(y.shape)}")
        if not y.isfinite().all():
            raise ValueError("the function returned NaN or infinite values")
        return y.view(len(y), -1)

    def grid(
        self, starts: Tensor, feature: int, points: Tensor | None, ends: Tensor, label_at: str
    ) -> Tensor:
        """Return ``(start, point, end)``. Without ``points``, that axis runs over the outputs."""
        n_points, stop = (1, feature) if points is None else (len(points), feature + 1)
        if len(starts) * n_points * len(ends) > _MOST_EVALUATIONS:
            raise ValueError(
                f"{len(self.samples):,} sketch samples need too many evaluations; use fewer"
            )
        tails, parts = self.samples[ends, stop:], []
        for rows in starts.split(max(1, self.batch_size // (n_points * len(ends)))):
            x = self.samples.new_empty(len(rows), n_points, len(ends), *self.samples.shape[1:])
            x[:, :, :, :feature] = self.samples[rows, None, None, :feature]
            x[:, :, :, stop:] = tails
            if points is not None:
                x[:, :, :, feature] = points[:, None]
            y = self.outputs(x.flatten(0, 2)).unflatten(0, x.shape[:3])
            labels = (
                self.labels[rows].view(-1, 1, 1, 1)
                if label_at == "start"
                else self.labels[ends].view(1, 1, -1, 1)
            )
            parts.append(y[:, 0].mT if points is None else y.take_along_dim(labels, 3)[..., 0])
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
        raise ShapeError(
            f"expected samples of shape (batch, n_features, ...), got {tuple(sketch_samples.shape)}"
        )
    with torch.no_grad():
        samples = sketch_samples.detach().cpu()
        sketch = _Sketch(function, samples, samples, positive("batch_size", batch_size), device)
        targets, vectors = sketch.outputs(samples), embedding(samples.to(device)).cpu()
        sketch.labels = _labels(labels, targets)
        n_features = samples.shape[1]
        count = positive("domain_multiplier", domain_multiplier) * vectors.shape[2]
        if domain is None:
            domain = [_default_domain(column, count) for column in samples.unbind(1)]
        domains = [domain] * n_features if isinstance(domain, Tensor) else list(domain)
        position = (n_features + 1) // 2 if out_position is None else out_position
        if len(domains) != n_features or not 0 <= position <= n_features:
            raise ValueError(
                f"expected {n_features} domains and an out_position up to {n_features}, got "
                f"{len(domains)} and {position}"
            )
        domains = [points.cpu().to(samples.dtype) for points in domains]
        bases = [exact(embedding(points[:, None].to(device))[:, 0]) for points in domains]
        output = position if targets.shape[1] > 1 else None
        noise = 10 * torch.finfo(targets.dtype).eps
        cores = _cores(sketch, exact(vectors), domains, bases, output, rule, noise, verbose)
        dtype = torch.promote_types(targets.dtype, vectors.dtype)
        cores = compact([core.to(dtype) for core in cores], "obc")
        if not return_info:
            return cores
        model = MPS(tensors=cores, out_features=[] if output is None else [output])
        found = model(vectors.to(dtype)).view(targets.shape)
        error = relative_distance([exact(targets), exact(found)], [0.0, 0.0])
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
    sketch: _Sketch,
    vectors: Tensor,
    domains: list[Tensor],
    bases: list[Tensor],
    output: int | None,
    rule: Truncation,
    noise: float,
    verbose: bool,
) -> list[Tensor]:
    """Find each core from ``left @ core = span``, where ``span`` is a basis of that site's sketch."""
    ids = [column.unique(dim=0, return_inverse=True)[1] for column in sketch.samples.unbind(1)]
    features: list[int | None] = list(range(len(ids)))
    if output is not None:
        ids.insert(output, sketch.labels.unique(return_inverse=True)[1])
        features.insert(output, None)
    starts, ends = _distinct(ids), _distinct(ids[::-1])[::-1]
    left, cores = vectors.new_ones(len(vectors), 1), []
    for site, feature in enumerate(tqdm(features, unit="site", disable=not verbose)):
        rows = starts[site]
        columns = ends[site + 1]
        label_at = "start" if site > (output or 0) else "end"
        if feature is None:
            span = sketch.grid(rows, site, None, columns, label_at)
            own = torch.eye(span.shape[1])[sketch.labels]
        else:
            values = sketch.grid(rows, feature, domains[feature], columns, label_at)
            dtype = torch.promote_types(values.dtype, bases[feature].dtype)
            span = torch.linalg.pinv(bases[feature].to(dtype), rtol=noise) @ values.to(dtype)
            own = vectors[:, feature]
        if site < len(features) - 1:
            u, spectrum, _ = thin_svd(span.flatten(0, 1))
            kept = min(rule.n_kept(spectrum), max(1, int((spectrum > noise * spectrum[0]).sum())))
            span = u[:, :kept].unflatten(0, span.shape[:2])
        left = left.to(span.dtype)
        cores.append(
            (torch.linalg.pinv(left[rows], rtol=noise) @ span.flatten(1)).unflatten(
                1, span.shape[1:]
            )
        )
        left = (left.unsqueeze(2) * own.unsqueeze(1)).flatten(1) @ cores[-1].flatten(0, 1)
    return cores
