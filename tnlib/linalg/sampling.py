"""Exact sampling from the squared amplitudes of an open chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlib.linalg.scales import advanced, gauged, mirrored

_MOST_ELEMENTS = 3 * 10**7  # Of the environments that are held at once.


def _draw(
    cores: Sequence[Tensor], n: int, allowed: Tensor, generator: torch.Generator | None
) -> Tensor:
    """``allowed`` is ``(n or 1, site, value)``."""
    # What lies right of each site, summed over the values that are allowed there. Known values can
    # favour any direction by any factor, so each sample has its own exponents.
    steps = list(zip(mirrored(cores), allowed[:, :, None, :, None].unbind(1)[::-1], strict=True))
    rights = [(cores[0].new_ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.float64))]
    for core, mask in steps:
        rights.append(advanced(*rights[-1], core * mask))

    state, rows, values = cores[0].new_ones(n, 1, 1), torch.arange(n), []
    for core, mask in reversed(steps):
        (_, outgoing), (gram, incoming) = rights.pop(), rights[-1]
        core = gauged(core * mask, incoming, outgoing).transpose(1, 3)
        options = (state @ core.flatten(2).squeeze(0)).view(n, *core.shape[2:])
        weights = ((options.conj() @ gram.squeeze(0)) * options).real.sum(2)
        running = weights.clamp(min=0).cumsum(1)
        if not running[:, -1].all():
            raise ValueError("the known values have probability zero under this model")
        draws = torch.rand(n, 1, dtype=running.dtype, generator=generator) * running[:, -1:]
        values.append((running[:, :-1] <= draws).sum(1))
        state = options[rows, values[-1]].unsqueeze(1)
        state = state / state.abs().amax(2, keepdim=True)
    return torch.stack(values, 1)


def sample_chain(
    cores: Sequence[Tensor], n: int, given: Tensor | None, generator: torch.Generator | None
) -> Tensor:
    """Return ``n`` samples, ``(n, site)``. They keep the entries of ``given`` that are not -1."""
    values = torch.arange(cores[0].shape[1])
    if given is None:
        return _draw(cores, n, torch.ones(1, len(cores), len(values), dtype=torch.bool), generator)
    allowed = (given.unsqueeze(2) == values) | (given.unsqueeze(2) < 0)
    n_rows = max(1, _MOST_ELEMENTS // sum(len(core) ** 2 for core in cores))
    return (
        torch.cat([_draw(cores, len(part), part, generator) for part in allowed.split(n_rows)])
        if n
        else given
    )
