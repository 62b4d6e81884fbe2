"""The forms that a layer can take, with the size and the error of each."""

import math
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import pairwise
from operator import mul
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from tnlib.linalg.chains import exact
from tnlib.linalg.low_rank import Metric
from tnlib.linalg.splitting import Truncation, tensor_train
from tnlib.models import LowRankLinear, MPOLinear
from tnlib.pruning.tensorizing.layers import Dense, Replacement

Format = Literal["dense", "low_rank", "mpo"]
_MOST_ITERATIONS, _MOST_FLOPS = 40, 10**11  # Of refining an operator.


class Option(NamedTuple):
    """One form of a layer, with the size of its weight and its squared error."""

    size: int
    error: float
    format: Format
    rank: int = 0


def low_rank_options(layer: Dense, metric: Metric, most: int | None) -> Iterator[Option]:
    blank, spectrum = layer.blank_low_rank(), metric.spectrum(exact(layer.matrix))
    for rank, error in enumerate(_tails(spectrum)[1 : most and most + 1].tolist(), 1):
        saved = blank.saved_by_gauge(rank) if isinstance(blank, LowRankLinear) else 0
        yield Option(rank * (layer.n_inputs + layer.n_outputs) - saved, error, "low_rank", rank)


def _tails(spectrum: Tensor, length: int = 0) -> Tensor:
    """Return the sum of what is left after 0, 1, 2 and more values."""
    return (
        nn.functional.pad(spectrum, (0, max(length - len(spectrum), 0) + 1))
        .flip(0)
        .cumsum(0)
        .flip(0)
    )


def mpo_options(
    layer: Dense, metric: Metric, most: int | None, n_cores: int | None
) -> Iterator[Option]:
    """The errors come from the whitened operator's spectra, scaled to the true one at one rank."""
    matrix = exact(layer.matrix)
    operator = _Operator(layer.blank_mpo(n_cores), matrix, metric)
    dims, spectra = operator.whitened.shape, []
    for cut in range(1, len(dims)):
        unfolded = operator.whitened.reshape(math.prod(dims[:cut]), -1)
        unfolded = unfolded if len(unfolded) <= unfolded.shape[1] else unfolded.mH
        spectra.append(torch.linalg.eigvalsh(unfolded @ unfolded.mH).flip(0).clamp(min=0))
    widest = max(map(len, spectra), default=1)
    errors = sum((_tails(it, widest) for it in spectra), matrix.real.new_zeros(widest + 1))

    def size_at(rank: int) -> int:
        bonds = pairwise([1, *[min(rank, len(it)) for it in spectra], 1])
        return sum(left * dim * right for dim, (left, right) in zip(dims, bonds, strict=True))

    ranks = range(1, min(widest, most or widest) + 1)
    lossy = [
        it for it in ranks if errors[it] > 1e-4 * errors[0] and 3 * size_at(it) < matrix.numel()
    ]
    lost = matrix - operator.dense(operator.cores(lossy[-1])) if lossy else matrix
    errors *= metric.squared(lost) / errors[lossy[-1] if lossy else 0].clamp(min=1e-300)
    return (Option(size_at(rank), float(errors[rank]), "mpo", rank) for rank in ranks)


def build(
    layer: Dense, option: Option, matrix: Tensor, metric: Metric, n_cores: int | None
) -> tuple[Replacement, Tensor]:
    """Return a layer whose weight is near ``matrix``, and that weight. Its bias is still to be set."""
    if option.format == "low_rank":
        factors, new = metric.nearest(matrix, option.rank), layer.blank_low_rank()
        new.set_factors(*factors)
        return new, factors[0] @ factors[1]
    operator = _Operator(mpo := layer.blank_mpo(n_cores), matrix, metric)
    cores = operator.refined(operator.cores(option.rank))
    mpo.set_flat_cores(_evened(operator.unwhitened(cores)))
    return mpo, operator.dense(cores)


class _Operator:
    """A matrix as an operator on several sites, whitened site by site.

    Only a metric that is a Kronecker product fits that, so this takes the nearest by partial traces.
    """

    def __init__(self, layer: MPOLinear, matrix: Tensor, metric: Metric) -> None:
        self.matrix, self.metric, count = matrix, metric, len(layer.cores)
        self.shapes = inputs, outputs = layer.in_shape, layer.out_shape
        margins = (0, math.prod(outputs) - matrix.shape[1], 0, math.prod(inputs) - len(matrix))
        grid = nn.functional.pad(matrix, margins).reshape(*inputs, *outputs)
        self.roots = [it.conj() for it in _site_roots(metric.left, inputs)] + _site_roots(
            metric.right, outputs
        )
        for axis, root in enumerate(self.roots):
            grid = (grid.movedim(axis, -1) @ root).movedim(-1, axis)
        paired = grid.permute([axis for site in range(count) for axis in (site, count + site)])
        self.whitened = paired.reshape(list(map(mul, inputs, outputs)))

    def cores(self, rank: int) -> list[Tensor]:
        """Return the whitened cores of a truncation, as ``(left, input * output, right)``."""
        return tensor_train(self.whitened, 0, Truncation(rank=rank), balance=True)

    def unwhitened(self, cores: Sequence[Tensor]) -> list[Tensor]:
        inverses, found = [it.inverse() for it in self.roots], []
        for core, a, b in zip(cores, inverses, inverses[len(cores) :], strict=False):
            grid = core.unflatten(1, (len(a), len(b)))
            found.append(torch.einsum("lior,ia,ob->labr", grid, a, b).flatten(1, 2))
        return found

    def dense(self, cores: Sequence[Tensor]) -> Tensor:
        """Return the matrix of whitened cores."""
        (inputs, outputs), count = self.shapes, len(cores)
        whole = reduce(lambda a, b: torch.tensordot(a, b, 1), self.unwhitened(cores))
        grid = whole.reshape(
            [size for sizes in zip(inputs, outputs, strict=True) for size in sizes]
        )
        matrix = grid.permute(*range(0, 2 * count, 2), *range(1, 2 * count, 2))
        return matrix.reshape(math.prod(inputs), -1)[: len(self.matrix), : self.matrix.shape[1]]

    def refined(self, cores: Sequence[Tensor]) -> list[Tensor]:
        """Return cores that are nearer in the true metric, as far as a few seconds allow."""
        scales = [core.abs().square().mean().sqrt().clamp(min=1e-150) for core in cores]
        free = [
            (core / it).contiguous().requires_grad_()
            for core, it in zip(cores, scales, strict=True)
        ]
        first = self.metric.squared(self.matrix - self.dense(cores))
        n_steps = min(
            _MOST_ITERATIONS, _MOST_FLOPS // (4 * self.matrix.numel() * sum(self.matrix.shape))
        )
        if n_steps < 2 or first <= 1e-12 * self.metric.squared(self.matrix):
            return list(cores)
        optimizer = torch.optim.LBFGS(
            free, max_iter=n_steps, history_size=10, line_search_fn="strong_wolfe"
        )

        def closure() -> Tensor:
            optimizer.zero_grad()
            loss = (
                self.metric.squared(self.matrix - self.dense(list(map(mul, free, scales)))) / first
            )
            loss.backward()
            return loss.detach()

        optimizer.step(closure)
        return [core.detach() * it for core, it in zip(free, scales, strict=True)]


def _site_roots(moments: Tensor, shape: Sequence[int]) -> list[Tensor]:
    padded = nn.functional.pad(moments, [0, math.prod(shape) - len(moments)] * 2)
    roots = []
    for site, size in enumerate(shape):
        split = (math.prod(shape[:site]), size, math.prod(shape[site + 1 :]))
        traced = torch.einsum("aibajb->ij", padded.reshape(*split, *split))
        traced = traced / traced.diagonal().real.mean()
        roots.append(torch.linalg.cholesky(traced + 1e-3 * torch.eye(size, device="cpu")))
    return roots


def _evened(cores: list[Tensor]) -> list[Tensor]:
    """Give both ends of each direction of each bond one length, as suits training."""
    for site in range(len(cores) - 1):
        before, after = cores[site].norm(dim=(0, 1)), cores[site + 1].norm(dim=(1, 2))
        factors = torch.where(before * after > 0, after / before, 1).sqrt()
        cores[site], cores[site + 1] = (
            cores[site] * factors,
            cores[site + 1] / factors[:, None, None],
        )
    return cores
