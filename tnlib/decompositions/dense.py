"""Cores from dense tensors."""

from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.linalg.trains import tensor_train
from tnlib.linalg.truncation import Truncation
from tnlib.models.chain import compact


def _check(tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        raise TypeError(
            "expected a floating-point or complex tensor, got "
            f"{getattr(tensor, 'dtype', type(tensor))}"
        )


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
        >>> import torch
        >>> [tuple(core.shape) for core in vec_to_mps(torch.randn(2, 3, 4))]
        [(2, 2), (2, 3, 4), (4, 4)]
    """
    _check(vec)
    if not 0 <= n_batches < vec.ndim:
        raise ShapeError(
            f"expected {n_batches} batch axes and at least one site, got {tuple(vec.shape)}"
        )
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
        raise ShapeError(
            f"expected an input and an output axis for each site, got {tuple(mat.shape)}"
        )
    rule = Truncation(rank=rank, cum_percentage=cum_percentage, cutoff=cutoff)
    pairs = list(zip(mat.shape[::2], mat.shape[1::2], strict=True))
    cores = tensor_train(mat.reshape([a * b for a, b in pairs]), 0, rule, spread=renormalize)
    return compact(
        [core.unflatten(1, pair).movedim(-1, 2) for core, pair in zip(cores, pairs, strict=True)],
        "obc",
    )
