"""What a hidden Markov model says about each value of a row, given the others.

The density is linear in each site's vector of emissions. So its gradient by that vector holds, up to
a factor, the probabilities of the site's states given all other sites.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tnlib.linalg import bumps
from tnlib.models import HiddenMarkov

_ELEMENTS = 4 * 10**6  # Of all emissions of the rows that run together.
_FEWEST_ROWS = 128  # Or the passes over the weights would take most of the time.


def in_parts(model: HiddenMarkov, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield as many rows at a time as keep the temporaries small."""
    size = max(
        _FEWEST_ROWS, _ELEMENTS // (len(model.n_categories) * model.n_members * model.bond_dim)
    )
    return zip(*[it.split(size) for it in tensors], strict=True)


def by_rows(
    function: Callable[..., Tensor], model: HiddenMarkov, x: Tensor, *rest: object
) -> Tensor:
    """Return ``function(model, x, *rest)``, computed in parts."""
    with torch.no_grad():
        return torch.cat([function(model, part, *rest) for (part,) in in_parts(model, x)])


def _states_given_the_rest(model: HiddenMarkov, x: Tensor) -> list[Tensor]:
    """Return ``(row, member * state)`` for each site."""
    vectors, offsets = model.scaled_emissions(x)
    probabilities = model.probabilities()
    with torch.enable_grad():
        logs = model.by_member([it.requires_grad_() for it in vectors], probabilities)
        slopes = torch.autograd.grad(logs.sum(), vectors)
    scales = ((logs + offsets.sum(2)).unsqueeze(2) - offsets).split(1, 2)
    return [(it.log() + own).flatten(1).softmax(1) for it, own in zip(slopes, scales, strict=True)]


def _bumps(model: HiddenMarkov) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each real site with its centres and widths, ``(member * state,)``."""
    for place, site in enumerate(model.real_sites.tolist()):
        yield site, model.centres[place].flatten(), model.log_widths[place].flatten().exp()


def _tables(model: HiddenMarkov) -> Iterator[tuple[int, Tensor]]:
    """Yield each site of categories with their probabilities, ``(category, member * state)``."""
    for site, logs in zip(model.category_sites.tolist(), model.log_chances(), strict=True):
        yield site, logs.exp().flatten(1)


def _named(chances: Tensor) -> Tensor:
    """Rule out the last category, which stands for all that have no name, unless it is the only one."""
    return chances[..., : max(1, chances.shape[-1] - 1)]


def filled(model: HiddenMarkov, x: Tensor, levels: Sequence[float | None]) -> Tensor:
    """Return ``(row, site, level)``, with quantiles in place of NaN. The level None is the mean."""
    result, is_missing = x.unsqueeze(2).repeat(1, 1, len(levels)), x.isnan()
    states = [
        it[own] for it, own in zip(_states_given_the_rest(model, x), is_missing.T, strict=True)
    ]
    for site, centres, widths in _bumps(model):
        for place, level in enumerate(levels if len(weights := states[site]) else ()):
            found = (
                weights @ centres
                if level is None
                else bumps.quantile(level, weights, centres, widths)
            )
            result[is_missing[:, site], site, place] = found
    for site, table in _tables(model):
        result[is_missing[:, site], site] = _named(states[site] @ table.T).argmax(1, True).to(x)
    return result


def surprises(model: HiddenMarkov, x: Tensor) -> Tensor:
    """Return ``(row, site)``: by how many nats each value falls short of its states' likeliest ones."""
    peaks = {site: bumps.LOG_PEAK - widths.log() for site, _, widths in _bumps(model)}
    peaks |= {site: table.amax(0).log() for site, table in _tables(model)}
    pairs, found = zip(_states_given_the_rest(model, x), model.log_emissions(x), strict=True), []
    for site, (states, logs) in enumerate(pairs):
        best, own = [(states.log() + it).logsumexp(1) for it in (peaks[site], logs.flatten(1))]
        found.append(best - own)
    return torch.stack(found, 1).masked_fill(x.isnan(), torch.nan)


def _chosen(weights: Tensor, random: np.random.RandomState) -> Tensor:
    running = weights.cumsum(1)
    levels = torch.from_numpy(random.random_sample((len(weights), 1))) * running[:, -1:]
    return (running[:, :-1] <= levels).sum(1)


def drawn(model: HiddenMarkov, x: Tensor, random: np.random.RandomState) -> Tensor:
    """Replace each NaN by a sample: first a member, then its states from the last site back."""
    (vectors, offsets), (first, *transitions) = model.scaled_emissions(x), model.probabilities()
    logs = model.by_member(vectors, [first, *transitions]) + offsets.sum(2)
    members, rows = _chosen(logs.softmax(1), random), torch.arange(len(x))
    so_far = [first[members] * vectors[0][rows, members]]
    for matrices, vector in zip(transitions, vectors[1:], strict=True):
        arriving = (so_far[-1] / so_far[-1].sum(1, True)) @ matrices
        so_far.append(arriving[members, rows] * vector[rows, members])
    path = [_chosen(so_far.pop(), random)]
    for matrices in reversed(transitions):
        path.append(_chosen(so_far.pop() * matrices[members, :, path[-1]], random))
    states, result = torch.stack(path[::-1]) + members * model.bond_dim, torch.empty_like(x)
    for site, centres, widths in _bumps(model):
        result[:, site] = centres[states[site]] + widths[states[site]] * bumps.draw(
            (len(x),), random
        )
    for site, table in _tables(model):
        result[:, site] = _chosen(_named(table.T[states[site]]), random)
    return result.where(x.isnan(), x)
