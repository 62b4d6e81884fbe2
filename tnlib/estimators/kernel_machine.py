"""Kernel ridge regression with a nearly Gaussian kernel, and its truncation to a chain.

With few rows, it finds products of columns that gradients cannot. The kernel is a product over the
columns, so the machine is a sum of product states, one for each row.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SHARPNESS = (0.25, 0.5, 1.0, 2.0)  # The kernel is exp(-sharpness * mean squared difference).
_RIDGES = torch.logspace(-3, 1.5, 19, dtype=torch.float64, device="cpu")
_ROWS_TO_TRUNCATE = 200


class Machine(NamedTuple):
    """Its outputs are ``product(vector @ state.T for each column) @ coefficients``.

    Attributes:
        states: For each column, ``(term, component)``.
        coefficients: ``(term, output)``.
        left_out: For each training row, the outputs of a machine that has not seen it.
    """

    states: list[Tensor]
    coefficients: Tensor
    left_out: Tensor

    def affine(self, scale: float, shift: Tensor) -> "Machine":
        """Return the machine with other units. The shift is one more term, of the constant 1."""
        states = [torch.cat([it, torch.eye(1, it.shape[1]).to(it)]) for it in self.states]
        coefficients = torch.cat([self.coefficients * scale, shift[None]])
        return Machine(states, coefficients, self.left_out * scale + shift)


def _states(vectors: Tensor, shares: Tensor, sharpness: float) -> Tensor:
    """Return one column's states. Its kernel is the cosine between two vectors ``(1, features)``."""
    spread = (shares @ vectors[:, 1:].square().sum(1)).sqrt().clamp(min=1e-9)
    wanted = torch.cat([vectors[:, :1], vectors[:, 1:] * (2 * sharpness) ** 0.5 / spread], 1)
    weighted = vectors.T * shares
    moments = weighted @ vectors + 1e-8 * torch.eye(vectors.shape[1]).to(vectors)
    linear = torch.linalg.solve(moments, weighted @ (wanted / wanted.norm(dim=1, keepdim=True)))
    return vectors @ linear @ linear.T


def _product(vectors: Sequence[Tensor], states: Sequence[Tensor]) -> Tensor:
    kernel = vectors[0] @ states[0].T
    for vector, state in zip(vectors[1:], states[1:], strict=True):
        kernel *= vector @ state.T
    return kernel


def best_machine(vectors: Sequence[Tensor], targets: Tensor, weights: Tensor) -> Machine:
    """Return the machine that predicts rows best when they are left out.

    ``vectors`` are each column's ``(row, component)``, and ``targets`` have the mean 0.
    """
    shares, roots = weights / weights.sum(), (weights / weights.mean()).sqrt()[:, None]
    machines = []
    for sharpness in _SHARPNESS:
        states = [_states(it, shares, sharpness / len(vectors)) for it in vectors]
        values, basis = torch.linalg.eigh(roots * _product(vectors, states) * roots.T)
        turned, squares = basis.T @ (roots * targets), basis.square()
        for inverse in 1 / (values + _RIDGES[:, None]):
            solution = basis @ (inverse[:, None] * turned)
            errors = solution / (squares @ inverse)[:, None] / roots
            machines.append(Machine(states, roots * solution, targets - errors))
    return min(machines, key=lambda it: float(shares @ (it.left_out - targets).square().sum(1)))


def truncated(
    machine: Machine, vectors: Sequence[Tensor], order: Sequence[int], bond: int
) -> tuple[list[Tensor], Tensor]:
    """Return a core ``(outer, input, inner)`` for each column in order, and the output's core between.

    Every bond keeps what matters most for the outputs on the training rows.
    """
    sample = [it[:: -(-len(it) // _ROWS_TO_TRUNCATE)] for it in vectors]
    cores, ends, arms = {}, [], (order[: len(order) // 2], order[len(order) // 2 :][::-1])
    for arm, other in (arms, arms[::-1]):
        beyond = [machine.coefficients.new_ones(len(sample[0]), len(machine.coefficients))]
        for column in [*other, *arm[:0:-1]]:
            beyond.append(beyond[-1] * (sample[column] @ machine.states[column].T))
        rows, terms = vectors[0][:, :1], beyond[0][:1]  # (row, bond) and (bond, term)
        for column in arm:
            rows = (rows[:, :, None] * vectors[column][:, None]).flatten(1)
            terms = (terms[:, None] * machine.states[column].T).flatten(0, 1)
            effects = torch.einsum("at,to,rt->aor", terms, machine.coefficients, beyond.pop())
            core, back = _balanced(rows, effects.flatten(1), bond)
            rows, terms = rows @ core, back @ terms
            cores[column] = core.unflatten(0, (-1, vectors[column].shape[1]))
        ends.append(terms)
    output = torch.einsum("at,to,bt->aob", ends[0], machine.coefficients, ends[1])
    return [cores[column] for column in order], output


def _balanced(rows: Tensor, effects: Tensor, bond: int) -> tuple[Tensor, Tensor]:
    """Return the two thin factors to put between these that change ``rows @ effects`` least."""
    values, basis = torch.linalg.eigh(rows.T @ rows / len(rows))
    roots = (values.clamp(min=0) + 1e-5).sqrt()
    whitened = (basis * roots).T @ effects
    kept = torch.linalg.eigh(whitened @ whitened.T).eigenvectors[:, -bond:]
    return basis / roots @ kept, (basis * roots @ kept).T
