"""The chain behind one member of an estimator. It starts as a sum of the columns' effects.

Direction 0 of every bond carries the constant 1. Each column adds its features to the other directions,
and the output reads those from both sides. Every other entry of a core multiplies columns with one
another, and learns more slowly the fewer rows there are for each column.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tnlib.embeddings import PerInput
from tnlib.models import MPS

_FEATURES, _READOUT, _PAIRS = 0.15, 0.3, 0.03  # The sizes of the first weights.
_FREE_FROM = 150  # Rows for each squared column, from which products learn at the full rate.
_SAMPLE, _DISORDER = 2000, 0.5


def random_order(x: Tensor) -> list[int]:
    """Return an order of the columns in which neighbours tend to be correlated, as in a series."""
    ranks = x[torch.randperm(len(x))[:_SAMPLE]].nan_to_num().argsort(0).argsort(0).float()
    ranks = nn.functional.normalize(ranks - ranks.mean(0), dim=0)
    nearness = (ranks.T @ ranks).abs() + _DISORDER * torch.rand(x.shape[1], x.shape[1])
    order = [int(torch.randint(x.shape[1], ()))]
    for _ in range(x.shape[1] - 1):
        nearness[:, order[-1]] = -1
        order.append(int(nearness[order[-1]].argmax()))
    return order


def _around(cores: Sequence[Tensor], output: Tensor) -> list[Tensor]:
    """Put cores ``(outer, input, inner)`` on both sides of the output, as an open chain."""
    middle = len(cores) // 2
    chain = [*cores[:middle], output, *[core.transpose(0, 2) for core in cores[middle:]]]
    chain[0] = chain[0][:1]
    chain[-1] = chain[-1][:, :, :1]
    return chain


def chain_of(
    cores: Sequence[Tensor], output: Tensor, order: Sequence[int], embedding: PerInput
) -> MPS:
    """Return the chain that has such a core for each column in ``order``."""
    sites = np.argsort(order)
    in_features = (sites + (sites >= len(order) // 2)).tolist()
    return MPS(tensors=_around(cores, output), in_features=in_features, embedding=embedding)


def new_chain(embedding: PerInput, order: Sequence[int], bond: int, first_outputs: Tensor) -> MPS:
    """Return a chain that meets the columns in this order, and gives about these outputs for all rows."""
    cores = [torch.zeros(bond, embedding.dims[column], bond) for column in order]
    for core in cores:
        core[0, :, 1:].normal_(0, _FEATURES / math.sqrt(len(order)))
        core[:, 0] = torch.eye(bond)
    output = torch.randn(bond, len(first_outputs), bond) * _READOUT
    output[1:, :, 1:] *= _PAIRS / _READOUT
    output[0, :, 0] = first_outputs
    return chain_of(cores, output, order, embedding)


def rates_of(chain: MPS, bond: int, n_rows: int) -> list[Tensor]:
    """Return, for each entry of a new chain's parameters, its share of the learning rate."""
    (site,), dims = chain.out_features, chain.phys_dim
    of_products = min(1, math.sqrt(n_rows / _FREE_FROM) / chain.n_inputs)
    output = torch.ones(bond, dims.pop(site), bond)
    output[1:, :, 1:] = math.sqrt(of_products)
    cores = [torch.full((bond, dim, bond), float(of_products)) for dim in dims]
    for core in cores:
        core[0], core[:, :, 0] = 1, 0
    return [it.detach() for it in MPS(tensors=_around(cores, output)).parameters()]


def adam_at(rates: list[Tensor], parameters: Iterable[Tensor], lr: float) -> torch.optim.Optimizer:
    """Return Adam that takes only a share of each entry's step."""
    optimizer = torch.optim.Adam(parameters := list(parameters), lr, fused=True)
    before = [it.detach().clone() for it in parameters]

    @torch.no_grad()
    def shorten(*_: object) -> None:
        torch._foreach_lerp_(before, parameters, rates)
        torch._foreach_copy_(parameters, before)

    optimizer.register_step_post_hook(shorten)
    return optimizer
