"""Questions about a matrix product state as a vector. None of them changes the model."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tnlib.errors import ShapeError
from tnlib.graph import Node
from tnlib.linalg import chains
from tnlib.models.chain import Chain
from tnlib.models.ladders import ordered, zipped


def check_same_sites(first: Sequence[int], second: Sequence[int]) -> None:
    """Raise unless two states have the same ``phys_dim``."""
    if first != second:
        raise ShapeError(f"the states have different sites: {first} and {second}")


class State(Chain):
    """A chain with one open axis at each site. The queries treat every site as open."""

    @property
    def phys_dim(self) -> list[int]:
        return [node.size(1) for node in self._mats_env]

    def _overlap(self, other: "State | None", form: str) -> Node:
        bra, ket = self.twins(conjugate=True), (other or self).twins()
        for a, b in zip(bra, ket, strict=True):
            a["input"] ^ b["input"]
        result = zipped(ket, bra)
        return (
            result.log_abs()
            if form == "log"
            else result.renormalize()
            if form == "phase"
            else result
        )

    def norm(self, log_scale: bool = False) -> Tensor:
        """Return the norm, or its logarithm, which is finite at any length. It has a gradient."""
        log = self._replay("_overlap", None, None, "log") / 2
        return log if log_scale else log.exp()

    def inner(self, other: "State", log_scale: bool = False) -> Any:
        """Return ``<self|other>``, or like ``slogdet`` its phase and the logarithm of its size."""
        if not isinstance(other, State):
            raise TypeError(f"expected an MPS, got {type(other).__name__}")
        check_same_sites(self.phys_dim, other.phys_dim)
        if log_scale:
            return tuple(self._replay("_overlap", None, other, form) for form in ("phase", "log"))
        return self._replay("_overlap", None, other, "value")

    def _density(self, traced: Sequence[int], renormalize: bool) -> Node:
        ket, bra = self.twins(), self.twins(conjugate=True)
        for site in traced:
            ket[site]["input"] ^ bra[site]["input"]
        edges = [node["input"] for node in ket + bra if node["input"].is_dangling()]
        result = ordered(zipped(ket, bra), edges)
        return result.renormalize() if renormalize else result

    def reduced_density(self, trace_sites: Sequence[int] = (), renormalize: bool = True) -> Tensor:
        """Return the density matrix of the other sites: their ket axes, then their bra axes.

        Args:
            trace_sites: The sites to trace out.
            renormalize: Whether to scale it to trace 1.
        """
        traced = sorted(set(trace_sites))
        if not set(traced) <= set(range(self.n_features)):
            raise ValueError(
                f"expected sites from 0 to {self.n_features - 1}, got {list(trace_sites)}"
            )
        if self.n_features - len(traced) > 12:
            raise ValueError(f"at most 12 sites can stay, got {self.n_features - len(traced)}")
        density = self._replay("_density", None, traced, renormalize)
        side = math.isqrt(density.numel())
        return density / density.reshape(side, side).diagonal().sum() if renormalize else density

    def _check_open(self, what: str) -> None:
        if self.boundary != "obc" and self.bond_dim[-1] > 1:
            raise ValueError(f"{what} needs open boundaries")

    def entropy(self, middle_site: int, renormalize: bool = False) -> Any:
        """Return the entanglement entropy, in nats, of the cut after ``middle_site``.

        The Schmidt values are always normalized. With ``renormalize``, the result is a pair of
        the entropy and the logarithm of the norm. Both have gradients.
        """
        if not 0 <= middle_site < self.n_features - 1:
            raise ValueError(
                f"middle_site must be from 0 to {self.n_features - 2}, got {middle_site}"
            )
        self._check_open("entropy")
        self._check_finite()
        cores, lacking = self._closed(chains.widened)
        entropy, log_norm = chains.entropy(cores, middle_site + 1)
        like = self._like().real
        results = [it.to(like.dtype).to(like.device) for it in (entropy, log_norm + lacking)]
        return tuple(results) if renormalize else results[0]

    def canonicalize_univocal(self) -> None:
        """Bring the cores into a form that depends on the state alone, and not on its gauge."""
        self._check_open("the univocal form")
        eps = torch.finfo(self._like().dtype).eps
        noise = max(eps, min(100 * eps, 1e-4))  # Half precision has no digits to spare.
        self.set_flat_cores(chains.univocal_form(self.flat_cores(), noise))
