"""The tensor-train SVD."""

import math

import torch
from torch import Tensor

from tnlib.kernels.modes import can_inspect
from tnlib.linalg.splitting import Truncation, split_matrix


def _norms(core: Tensor, dim: tuple[int, ...]) -> Tensor:
    """Return norms along ``dim``, also where the squares are out of range."""
    peaks = core.detach().abs().amax(dim, keepdim=True).clamp(min=torch.finfo(core.dtype).tiny)
    return torch.linalg.vector_norm(core.detach() / peaks, dim=dim, keepdim=True) * peaks


def tensor_train(
    tensor: Tensor, n_batches: int, rule: Truncation, *, spread: bool = False, balance: bool = False
) -> list[Tensor]:
    """Split a tensor from left to right into cores ``(*batch, left, phys, right)``.

    Args:
        tensor: ``(*batch, *phys)``.
        n_batches: The number of batch axes.
        rule: What to keep at each bond.
        spread: Whether to spread the norm evenly, instead of leaving it in the last core. It is
            spread in any case where half precision could not hold it there.
        balance: Whether to give both sides of each bond the roots of its singular values, which
            suits training better than isometries do.
    """
    batch, dims = tensor.shape[:n_batches], tensor.shape[n_batches:]
    rest, left, cores = tensor.to(torch.promote_types(tensor.dtype, torch.float32)), 1, []
    for site, size in enumerate(dims[:-1]):
        matrix = rest.reshape(*batch, left * size, math.prod(dims[site + 1 :]))
        core, rest = split_matrix(matrix, "svd", "right", rule)
        cores.append(core.unflatten(-2, (left, size)))
        left = core.shape[-1]
    cores.append(rest.reshape(*batch, left, dims[-1], 1))
    if balance:
        for site in reversed(range(1, len(cores))):
            lengths = _norms(cores[site], (-2, -1))
            roots = lengths.clamp(min=1e-6 * float(lengths.max()) or 1.0).sqrt()
            cores[site - 1] = cores[site - 1] * roots.movedim(-3, -1)
            cores[site] = cores[site] / roots
    if spread or (rest.dtype != tensor.dtype and cores[-1].to(tensor.dtype).isinf().any()):
        norms = _norms(cores[-1], (-3, -2, -1))
        norms = norms.masked_fill(norms == 0, 1)
        cores = [core * norms ** (1 / len(cores)) for core in [*cores[:-1], cores[-1] / norms]]
    cores = [core.to(tensor.dtype) for core in cores]
    if can_inspect(tensor) and not cores[-1].isfinite().all() and tensor.isfinite().all():
        raise OverflowError(f"the tensor's norm does not fit {tensor.dtype}; use a wider dtype")
    return cores
