"""The tensor-train SVD."""

import math

import torch
from torch import Tensor

from tnlib.linalg.splitting import split_matrix
from tnlib.linalg.truncation import Truncation


def _norms(core: Tensor) -> Tensor:
    """Return each sample's norm, or 1 for a sample that is all zero."""
    norms = torch.linalg.vector_norm(core.detach(), dim=(-3, -2, -1), keepdim=True)
    return norms.masked_fill(norms == 0, 1)


def tensor_train(
    tensor: Tensor, n_batches: int, rule: Truncation, *, spread: bool = False, balance: bool = False
) -> list[Tensor]:
    """Split a tensor from left to right into cores ``(*batch, left, phys, right)``.

    Args:
        tensor: ``(*batch, *phys)``.
        n_batches: The number of batch axes.
        rule: What to keep at each bond.
        spread: Whether to spread the norm evenly, instead of leaving it in the last core.
        balance: Whether to give both sides of each bond the roots of its singular values, which
            suits training better than isometries do.
    """
    batch, dims = tensor.shape[:n_batches], tensor.shape[n_batches:]
    rest, left, cores = tensor, 1, []
    for site, size in enumerate(dims[:-1]):
        matrix = rest.reshape(*batch, left * size, math.prod(dims[site + 1 :]))
        core, rest = split_matrix(matrix, "svd", "right", rule)
        cores.append(core.unflatten(-2, (left, size)))
        left = core.shape[-1]
    cores.append(rest.reshape(*batch, left, dims[-1], 1))
    if balance:
        for site in reversed(range(1, len(cores))):
            lengths = torch.linalg.vector_norm(cores[site], dim=(-2, -1), keepdim=True)
            roots = lengths.clamp(min=1e-6 * float(lengths.max()) or 1.0).sqrt()
            cores[site - 1 : site + 1] = (
                cores[site - 1] * roots.movedim(-3, -1),
                cores[site] / roots,
            )
    if spread:
        share = _norms(cores[-1]) ** (1 / len(cores))
        cores = [*[core * share for core in cores[:-1]], cores[-1] * (share / _norms(cores[-1]))]
    return cores
