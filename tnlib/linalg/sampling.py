"""Exact sampling from the squared amplitudes of an open chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOST_ELEMENTS = 3 * 10**7  # Of the environments that are held at once.


def _scaled(tensor: Tensor) -> Tensor:
    sizes = tensor.abs().amax((1, 2), keepdim=True)
    return tensor / sizes.masked_fill(sizes == 0, 1)


def _draw(
    cores: Sequence[Tensor], n: int, allowed: Tensor, generator: torch.Generator | None
) -> Tensor:
    """``allowed`` is ``(n or 1, site, value)``."""
    # What lies right of each site, summed over the values that are allowed there.
    rights = [cores[0].new_ones(1, 1, 1)]
    for site in reversed(range(1, len(cores))):
        core, mask = cores[site], allowed[:, site, None, :, None]
        half = (core.flatten(0, 1) @ rights[-1]).unflatten(1, core.shape[:2]) * mask
        rights.append(_scaled(half.flatten(2) @ core.flatten(1).mH))

    state, rows, values = cores[0].new_ones(n, 1, 1), torch.arange(n), []
    for site, core in enumerate(cores):
        options, right = (state[:, 0] @ core.flatten(1)).view(n, *core.shape[1:]), rights.pop()
        weighted = options @ (right[0] if len(right) == 1 else right)
        running = ((weighted * options.conj()).real.sum(2).clamp(min=0) * allowed[:, site]).cumsum(
            1
        )
        if not running[:, -1].all():
            raise ValueError("the known values have probability zero under this model")
        draws = torch.rand(n, 1, dtype=running.dtype, generator=generator) * running[:, -1:]
        values.append((running[:, :-1] <= draws).sum(1))
        state = _scaled(options[rows, values[-1]].unsqueeze(1))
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
