"""Moves along a chain, and optimizes one pair of sites after another.

The output axis travels with the pair of sites that is being optimized. What lies to either side
is contracted with the data once and cached. Both sides are whitened, so a few gradient steps
nearly solve a pair, and its SVD drops what matters least on the data.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tnlib.linalg import chains
from tnlib.linalg.splitting import thin_svd
from tnlib.models import MPS
from tnlib.training.local_solver import whitening


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return (a.unsqueeze(2) * b.unsqueeze(1)).flatten(1)


class Sweeper:
    """A chain around a centre ``(left, phys, output, right)``, which always moves to the right.

    ``behind`` and ``ahead`` hold the other cores from the ends inwards, each as
    ``(outer, phys, inner)`` with its features and the environment on its inner bond. Turning round
    swaps the two.
    """

    def __init__(
        self, cores: list[Tensor], features: list[Tensor], position: int, center: Tensor
    ) -> None:
        self.feature, self.ones = features[position], features[0].new_ones(len(features[0]), 1)
        self.behind: list[tuple[Tensor, Tensor, Tensor]] = []
        self.ahead: list[tuple[Tensor, Tensor, Tensor]] = []
        self.center, self.is_turned = center, False
        for side in (
            (cores[:position], features[:position]),
            (chains.mirrored(cores[position + 1 :]), features[:position:-1]),
        ):
            carried = center.new_ones(1, 1)
            for core, feature in zip(*side, strict=True):
                core = chains.absorb(carried, core)
                state = _outer(self._environment(self.behind), feature) @ core.flatten(0, 1)
                forward, carried = whitening(state)
                self.behind.append((core @ forward, feature, state @ forward))
            self.center = chains.absorb(carried, self.center)
            self.turn()

    def _environment(self, side: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
        return side[-1][2] if side else self.ones

    def turn(self) -> None:
        self.behind, self.ahead, self.is_turned = self.ahead, self.behind, not self.is_turned
        self.center = self.center.transpose(0, 3)

    def _solved(
        self,
        block: Tensor,
        right: Tensor,
        solve: Callable[..., Tensor],
        keep: Callable[[Tensor], int],
    ) -> Tensor:
        """Optimize ``(left * phys, output, right)``, leave a core behind, and return the rest."""
        left = _outer(self._environment(self.behind), self.feature)
        (to_left, from_left), (to_right, from_right) = whitening(left), whitening(right)
        left = left @ to_left
        block = solve(left, chains.absorb(from_left, block) @ from_right.T, right @ to_right)
        u, spectrum, _ = thin_svd(block.flatten(1))
        u = u[:, : keep(spectrum)]
        self.behind.append(
            ((to_left @ u).unflatten(0, (len(self.center), -1)), self.feature, left @ u)
        )
        return chains.absorb(u.T, block) @ to_right.T

    def advance(self, solve: Callable[..., Tensor], keep: Callable[[Tensor], int]) -> None:
        """Optimize the centre together with the next site, and move there."""
        core, feature, _ = self.ahead.pop()
        block = self.center.flatten(0, 1) @ core.flatten(0, 1).T
        rest = self._solved(block, _outer(self._environment(self.ahead), feature), solve, keep)
        self.center, self.feature = rest.unflatten(2, core.shape[:2]).permute(0, 3, 1, 2), feature

    def cores(
        self, solve: Callable[..., Tensor], keep: Callable[[Tensor], int], has_output: bool
    ) -> list[Tensor]:
        """Return the chain. An output gets its own core, after the centre."""
        middle = [self.center[:, :, 0]]
        if has_output:
            rest = self._solved(
                self.center.flatten(0, 1), self._environment(self.ahead), solve, keep
            )
            middle = [self.behind.pop()[0], rest]
        cores = [
            *[it[0] for it in self.behind],
            *middle,
            *chains.mirrored([it[0] for it in self.ahead]),
        ]
        return chains.mirrored(cores) if self.is_turned else cores


def start_sweeper(model: MPS, features: list[Tensor]) -> Sweeper:
    """Merge the output into the site before it; or, if it is first, into the one after."""
    cores = [core.to(features[0].dtype).to(features[0].device) for core in model.flat_cores()]
    if not model.out_features:
        return Sweeper(cores, features, 0, cores[0].unsqueeze(2))
    (output,) = model.out_features
    if output == 0:
        *others, last, end = chains.mirrored(cores)
        center = torch.tensordot(last, end, 1)
        sweeper = Sweeper([*others, last], features[::-1], len(others), center)
        sweeper.is_turned = True
        return sweeper
    center = torch.tensordot(cores[output - 1], cores.pop(output), 1)
    return Sweeper(cores, features, output - 1, center)
