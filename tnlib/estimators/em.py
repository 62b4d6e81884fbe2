"""Fits a hidden Markov model by expectation maximization, from clusters of the rows.

Each member sees its own share of the rows. A state starts as a cluster that rows seldom leave. The
widths start from how far the other rows lie from those clusters, as a member's own lie too near.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tnlib.estimators.conditionals import by_rows, in_parts
from tnlib.linalg import bumps
from tnlib.models import HiddenMarkov

_SHARE = 0.8  # Of the rows, for each member.
_FEWEST_ROWS, _MOST_CELLS = 2000, 150_000  # A round on more draws a sample.
_MOST_CLUSTERED, _CLUSTER_ROUNDS = 10_000, 3
_MOST_ONE_HOT = 10**7  # Entries of the rows that are clustered.
_FAR = 5.0  # In standard deviations. Clusters count any larger distance as this.
_SWITCHES = 0.2  # How often a row is expected to change its state, before training.
# How many rows the prior counts for.
_FOR_WIDTHS, _FOR_TRANSITIONS, _FOR_CATEGORIES, _FOR_CENTRES = 50.0, 30.0, 0.5, 1e-3
_FOR_FIRST = 0.01
_NARROWEST, _CONSTANT = 0.02, 1e-6  # In standard deviations, and for a column that has none.
_WIDENING = 1.5
_ISOLATED = 3.0  # The mean squared distance to the nearest other state, in widths.


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and standard deviation of ``(site, row)``, which no gross error can inflate."""
    low, high = values.nanquantile(
        values.new_tensor([0.01, 0.99]), 1, True, interpolation="nearest"
    )
    margin = (high - low).where(high > low, math.inf)
    clipped = values.clamp(low - margin, high + margin)
    mean = clipped.nanmean(1, True).nan_to_num()
    spread = (clipped - mean).square().nanmean(1, True).sqrt().nan_to_num(1.0)
    return mean, spread.where(spread > 0, _CONSTANT)


def _one_hot(codes: Tensor, count: int) -> Tensor:
    return (codes[:, None] == torch.arange(count)).double()


class _Clusters:
    """k-means on standardized values and one-hot categories. Distances leave missing values out."""

    def __init__(self, model: HiddenMarkov, x: Tensor) -> None:
        values, codes = model.split(x)
        self.mean, self.spread = _moments(values) if len(values) else (values[:, :1],) * 2
        parts = [((values - self.mean) / self.spread).clamp(-_FAR, _FAR).T]
        for own, count in zip(codes, filter(None, model.n_categories), strict=True):
            parts.append(_one_hot(own, count).masked_fill(own.isnan()[:, None], torch.nan))
        points = torch.cat(parts, 1)
        self.is_known, self.points = (~points.isnan()).double(), points.nan_to_num()

    def nearest(self, centres: Tensor) -> Tensor:
        return (self.is_known @ centres.square().T - 2 * self.points @ centres.T).argmin(1)

    def fitted(self, is_own: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return the centres of the rows that a member sees, and every row's cluster."""
        seeds = is_own.nonzero()[:, 0]
        centres = self.points[seeds[torch.randperm(max(count, len(seeds)))[:count] % len(seeds)]]
        for _ in range(_CLUSTER_ROUNDS):
            members = functional.one_hot(self.nearest(centres), count).T * is_own.double()
            sums, counts = members @ self.points, members @ self.is_known
            centres = (sums + _FOR_CENTRES * centres) / (counts + _FOR_CENTRES)
        return centres, self.nearest(centres)


class Training:
    """One run on rows ``(row, site)`` in double precision, which sets all of the model's weights."""

    def __init__(self, model: HiddenMarkov, x: Tensor) -> None:
        self.model, self.x = model.requires_grad_(False), x[torch.randperm(len(x))]
        ranks = torch.rand(len(x), model.n_members).argsort(0)
        self.is_own = ranks < max(1, int(_SHARE * len(x)))
        self.n_drawn = max(_FEWEST_ROWS, _MOST_CELLS // x.shape[1])
        width = len(model.real_sites) + sum(model.n_categories)
        count = min(_MOST_CLUSTERED, max(_MOST_ONE_HOT // width, 4 * model.bond_dim))
        self._start(self.x[:count], self.is_own[:count])

    def _start(self, x: Tensor, is_own: Tensor) -> None:
        model, clusters = self.model, _Clusters(self.model, x)
        n_reals, bond = len(model.real_sites), model.bond_dim
        found = [clusters.fitted(own, bond) for own in is_own.T]
        centres, labels = [torch.stack(it) for it in zip(*found, strict=True)]
        states = functional.one_hot(labels.T, bond) * is_own.double().unsqueeze(2)
        self._set_first(states.sum(0))
        switching = _SWITCHES / len(model.n_categories)
        stay = (1 - switching) * torch.eye(bond, dtype=torch.float64)
        self.usual_transitions = stay + switching * model.first.softmax(1).unsqueeze(1)
        if model.transitions is not None:
            model.transitions.copy_(self.usual_transitions.log())
        counts = self._of_categories(x, [states] * len(model.category_sites))
        self.usual_chances = [
            functional.normalize(it.sum(2, True) + _FOR_CATEGORIES, 1, 0) for it in counts
        ]
        self._set_chances(counts)
        if n_reals:
            model.centres.copy_(
                centres[..., :n_reals].permute(2, 0, 1) * clusters.spread[..., None]
            )
            model.centres += clusters.mean[..., None]
            nearest = centres[torch.arange(len(centres))[:, None], labels, :n_reals]
            counts_as = clusters.is_known[:, :n_reals] * (~is_own).T.unsqueeze(2)
            squares = ((clusters.points[:, :n_reals] - nearest).square() * counts_as).sum((0, 1))
            variances = (squares + 1) / (counts_as.sum((0, 1)) + 1)
            # Half of each is the columns' mean, or a column that seldom varies would decide all.
            variances = ((variances + variances.mean()) / (2 * bumps.VARIANCE)).clamp(_NARROWEST**2)
            self.usual_widths = (variances.sqrt()[:, None] * clusters.spread).unsqueeze(2)
            self._widen()

    def _widen(self) -> None:
        """With few columns, the nearest centre is nearer than the data is smooth. Held-out rows tell."""
        is_held = ~self.is_own[: _FEWEST_ROWS // 4]
        x, is_held = self.x[: len(is_held)][is_held.any(1)], is_held[is_held.any(1)]

        def score(widths: Tensor) -> float:
            self.model.log_widths.copy_(widths.log())
            logs = (
                by_rows(HiddenMarkov.log_densities, self.model, x) if len(x) else is_held.double()
            )
            return float(logs.masked_fill(~is_held, -math.inf).logsumexp(1).sum())

        best = score(self.usual_widths)
        while (found := score(self.usual_widths * _WIDENING)) > best:
            best, self.usual_widths = found, self.usual_widths * _WIDENING
        self.model.log_widths.copy_(self.usual_widths.log())

    def _set_first(self, counts: Tensor) -> None:
        self.model.first.copy_((counts + _FOR_FIRST).log())

    def _set_chances(self, counts: list[Tensor]) -> None:
        pairs = zip(counts, self.usual_chances, strict=True)
        if logs := [(own + _FOR_CATEGORIES * usual).log() for own, usual in pairs]:
            self.model.chances.copy_(torch.cat(logs))

    def _of_categories(self, x: Tensor, states: list[Tensor]) -> list[Tensor]:
        sizes = filter(None, self.model.n_categories)
        each = zip(self.model.split(x)[1], sizes, states, strict=True)
        return [torch.tensordot(_one_hot(codes, size).T, own, 1) for codes, size, own in each]

    def _counts(self, x: Tensor, is_own: Tensor) -> list[Tensor]:
        """Return sums over the rows. A weight times its gradient is how often it is used."""
        model = self.model
        vectors, probabilities = model.scaled_emissions(x)[0], model.probabilities()
        leaves = [it.requires_grad_() for it in (*probabilities, *vectors)]
        with torch.enable_grad():
            grads = torch.autograd.grad(
                model.by_member(vectors, probabilities), leaves, is_own.double()
            )
        uses = [grad * leaf.detach() for grad, leaf in zip(grads, leaves, strict=True)]
        found, states = uses[: len(probabilities)], uses[len(probabilities) :]
        found += self._of_categories(x, [states[site] for site in model.category_sites])
        parts = (model.centres, model.log_widths.exp()) if len(model.real_sites) else ((), ())
        reals = zip(model.real_sites, model.split(x)[0], *parts, strict=True)
        for site, values, centres, widths in reals:
            is_known = ~values.isnan()
            own = states[site] if is_known.all() else states[site][is_known]
            z = (values[is_known, None, None] - centres) / widths
            pulls = own * bumps.pull(z)
            found.append(torch.stack([it.sum(0) for it in (own, pulls, pulls * z, pulls * z * z)]))
        return found

    def improve(self) -> None:
        """Take one round."""
        model, rows = self.model, torch.randperm(len(self.x))[: self.n_drawn]
        parts = in_parts(model, self.x[rows], self.is_own[rows])
        totals = self._counts(*next(parts))
        for part in parts:
            torch._foreach_add_(totals, self._counts(*part))
        n_sites = len(model.n_categories)
        stop = n_sites + len(model.category_sites)
        self._set_first(totals[0])
        if model.transitions is not None:
            prior = _FOR_TRANSITIONS * self.usual_transitions
            model.transitions.copy_((torch.stack(totals[1:n_sites]) + prior).log())
        self._set_chances(totals[n_sites:stop])
        if totals[stop:]:
            count, pulls, moved, squares = torch.stack(totals[stop:], 1)
            widths = model.log_widths.exp()
            shifts = moved / (pulls + _FOR_CENTRES)
            model.centres += shifts * widths
            scatter = (squares - shifts * moved) * widths**2 + _FOR_WIDTHS * self.usual_widths**2
            model.log_widths.copy_((scatter / (count + _FOR_WIDTHS)).log() / 2)
            self._retire(totals[0])

    def _retire(self, counts: Tensor) -> None:
        """An outlier would look usual in a state of its own. That becomes a faint copy of another."""
        model, states = self.model, torch.arange(self.model.bond_dim)
        points = (model.centres / self.usual_widths).permute(1, 2, 0)
        squares = torch.cdist(points, points).square() / len(model.centres)
        is_far = squares.masked_fill(states == states[:, None], math.inf).amin(2) > _ISOLATED
        sources = counts.argmax(1, True).where(is_far & (counts < 1.5), states)
        for weights in (model.centres, model.log_widths):
            weights.copy_(weights.take_along_dim(sources[None], 2))
        self._set_first(counts * (sources == states))
