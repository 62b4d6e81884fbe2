"""Multiplies segments of an outer product by weights, without forming the product."""

from torch import Tensor
from torch.nn import functional

from tnlib.kernels.dense import indices
from tnlib.planning.tables import Regrouping


def regroup(
    plan: Regrouping, ranks: tuple[int, ...], u: Tensor, x: Tensor, weights: Tensor
) -> Tensor:
    """Compute ``kron(u, x).view(-1, length) @ weights.T`` for each sample; see ``Regrouping``.

    Args:
        plan: The pieces.
        ranks: The shape that the first axis of ``weights`` was flattened from.
        u: ``(batch, n_rows)``.
        x: ``(batch, width)``.
        weights: ``(rank, length)``.

    Returns:
        A tensor of shape ``(copies * n_segments, *ranks, batch)``.
    """
    margin, batch, device = plan.width - plan.stride, x.shape[0], x.device
    windows = functional.pad(weights, (margin, margin)).unfold(1, plan.width, plan.stride)
    dots = (windows.transpose(0, 1).flatten(0, 1) @ x.T).view(plan.n_windows, len(weights), batch)
    factors = u.T.contiguous().index_select(0, indices(plan.rows, device))
    pieces = dots.index_select(0, indices(plan.windows, device)) * factors.unsqueeze(1)
    total = pieces.new_zeros(plan.copies * plan.n_segments, *pieces.shape[1:])
    return total.index_add(0, indices(plan.targets, device), pieces).view(len(total), *ranks, batch)
