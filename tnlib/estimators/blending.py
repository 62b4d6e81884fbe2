"""Adds a kernel machine to the trained chains, as far as rows that neither has seen call for it."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tnlib.embeddings import PerInput
from tnlib.estimators import chains
from tnlib.estimators.kernel_machine import best_machine, truncated
from tnlib.models import MPS

MOST_ROWS = 1000
Loss = Callable[[Tensor], Tensor]  # From outputs for all rows to the negative log-likelihood.


def _calibration(scores: Tensor, loss: Loss) -> tuple[float, Tensor]:
    """Return the scale and the shifts that make the best outputs of some scores."""
    numbers = scores.new_zeros(1 + scores.shape[1]).requires_grad_()
    optimizer = torch.optim.LBFGS([numbers], max_iter=50, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss(scores * numbers[0].exp() + numbers[1:])).backward()
        return value

    optimizer.step(closure)
    return float(numbers.detach()[0].exp()), numbers.detach()[1:]


@torch.no_grad()
def blended(
    members: Sequence[MPS],
    held_out: Tensor,
    embedding: PerInput,
    x: Tensor,
    targets: Tensor,
    weights: Tensor,
    loss: Loss,
    bond: int,
) -> list[MPS]:
    """Return the members and one more, scaled so that their mean is the blend.

    ``held_out`` are each row's outputs from the members that did not train on it.
    """
    found = embedding(x)
    vectors = [it.double() for it in (found.unbind(1) if isinstance(found, Tensor) else found)]
    machine = best_machine(vectors, targets - weights @ targets / weights.sum(), weights)
    machine = machine.affine(*_calibration(machine.left_out, loss))
    # With so few rows, the mean of the likely shares is safer than the likeliest.
    shares = torch.linspace(0, 1, 21).to(held_out)
    losses = torch.stack([loss(held_out.lerp(machine.left_out, it)) for it in shares])
    share, count = float((-losses).softmax(0) @ shares), len(members) + 1
    for member in members:
        member.out_env[0].require_tensor().mul_((1 - share) * count / len(members))
    order = chains.random_order(x)
    cores, output = truncated(machine, vectors, order, bond)
    like = [it.to(x.dtype) for it in (*cores, output * share * count)]
    return [*members, chains.chain_of(like[:-1], like[-1], order, copy.deepcopy(embedding))]
