"""The first cores of a chain, and what any default start needs to know about its input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from tnlib.devices import for_norms
from tnlib.graph import fills
from tnlib.linalg.chains import exact
from tnlib.models.input_weights import divided

Shape = tuple[int, ...]
METHODS = ("identity", "randn_eye", "canonical", "unit", *fills.METHODS)
_NOISE = 1e-6
_COUPLING = 2.0
_SLOWEST_DECAY = 0.7
_SHORTEST = 16  # Shorter rings get the coupling of this length, which is large already.


@dataclass(frozen=True)
class InputSummary:
    """Describes input vectors. By default only their first component is known, to be 1.

    Attributes:
        neutral: The weights ``w`` that bring ``w · v`` closest to 1, or None for the first component.
        input_weights: The same, if the model has to divide each vector by that product.
        mean: The mean of the vectors, after any division.
        spread: Their root-mean-square distance from it.
        each: A summary for each input, in place of the others, if they have their own embeddings.
    """

    neutral: Tensor | None = None
    input_weights: Tensor | None = None
    mean: Tensor | None = None
    spread: float = 1.0
    each: Sequence["InputSummary"] = ()

    @classmethod
    def of_each(cls, each: Sequence["InputSummary"], dims: Sequence[int]) -> "InputSummary":
        """Join the summaries of several inputs, and their ``input_weights``."""
        if all(it.input_weights is None for it in each):
            return cls(each=each)
        weights = torch.zeros(len(each), 1, max(dims), dtype=torch.float64, device="cpu")
        for row, it, dim in zip(weights, each, dims, strict=True):
            row[0, :dim] = 0 if it.input_weights is None else it.input_weights
        return cls(input_weights=weights, each=each)

    def at(self, position: int) -> "InputSummary":
        """Return the summary of one input."""
        return self.each[position] if self.each else self

    def neutral_of(self, dim: int) -> Tensor:
        """Return the neutral weights, also where they only pick the first component."""
        return torch.eye(1, dim, device="cpu")[0] if self.neutral is None else self.neutral

    def measured_on(self, vectors: Tensor) -> "InputSummary":
        """Return a copy with the mean and spread of ``(..., dim)``, before any division."""
        if self.each:
            pairs = zip(self.each, vectors.unbind(-2), strict=True)
            return replace(self, each=[it.measured_on(own) for it, own in pairs])
        vectors = exact(vectors).flatten(0, -2)
        if self.input_weights is not None:
            vectors = divided(vectors, exact(self.input_weights))
        spread = vectors.std(0, correction=0).norm().item()
        return replace(self, mean=vectors.mean(0), spread=spread if spread > 1e-6 else 1.0)


def summarize(vectors: Tensor) -> InputSummary:
    """Describe vectors ``(sample, dim)``.

    Dividing is needed if the products are not exactly 1, and possible if they stay clear of 0.
    """
    vectors = exact(vectors)
    if (vectors[:, 0] == 1).all():
        return InputSummary().measured_on(vectors)
    weights = torch.linalg.pinv(vectors, rtol=1e-6).sum(1)
    products = vectors @ weights
    divides = (products - 1).abs().max() > 1e-5 and products.abs().min() > 0.1
    return InputSummary(weights, weights if divides else None).measured_on(vectors)


def noise(shape: Sequence[int], std: float, like: Tensor) -> Tensor:
    """Return normal values with the dtype and device of ``like``."""
    return fills.fill(shape, "randn", like.device, like.dtype, std=std)


def per_core(count: int, shared: Sequence[int], make: Callable[[int], Tensor]) -> list[Tensor]:
    """Return ``make(site)`` for each site. It is called once for all the ``shared`` ones."""
    repeats, cores = set(shared[1:]), list[Tensor]()
    for site in range(count):
        cores.append(cores[shared[0]] if site in repeats else make(site))
    return cores


@dataclass(frozen=True)
class ChainStart:
    """Makes the cores ``(left, phys, right)`` of a chain, with the dtype and device of ``like``.

    Attributes:
        inputs: The sites that take inputs, in the input's order.
        outputs: The other sites, in order.
        shared: The sites that have one core, in order.
        is_open: Whether boundary vectors ``(1, 0, ...)`` close the chain.
        is_layer: Whether the output is a layer's, and not like the other sites.
    """

    shapes: Sequence[Shape]
    inputs: Sequence[int]
    outputs: Sequence[int]
    shared: Sequence[int]
    is_open: bool
    is_layer: bool
    like: Tensor

    @property
    def center(self) -> int:
        return self.outputs[0] if self.outputs else len(self.shapes) - 1

    def cores(self, method: str | None, inputs: InputSummary, options: dict) -> list[Tensor]:
        """Return the cores for one of ``METHODS``; see ``MPS.initialize``."""
        if (method := method or "identity") not in METHODS:
            raise ValueError(f"init_method must be one of {METHODS}, got {method!r}")
        if method not in fills.METHODS:
            fills.check_options(method, options, ("std",))
        if method == "identity" and self.shared and not options:
            return self._uniform(inputs)
        if method == "identity":
            cores = self._near_identity(inputs, options.get("std", _NOISE))
            # A ring's trace is its smallest bond. A shared core cannot make up for that.
            if not self.is_open and (self.center not in self.shared or len(self.shared) == 1):
                cores[self.center] /= min(shape[0] for shape in self.shapes)
            return cores  # All their rows stay, which lets the boundary vectors learn.
        if method == "randn_eye":
            cores = self._near_identity(InputSummary(), options.get("std", _NOISE))
        else:
            cores = per_core(len(self.shapes), self.shared, partial(self._random, method, options))
        if self.is_open:
            cores[0][1:], cores[-1][:, :, 1:] = 0, 0
        return cores

    def _near_identity(self, inputs: InputSummary, std: float) -> list[Tensor]:
        """Return noise plus the identity: for each value of an output, or times an input's weights."""
        outputs, dims = set(self.outputs), {shape[1] for shape in self.shapes}
        outputs -= set() if outputs.issuperset(self.shared) else set(self.shared)
        weights = {dim: inputs.neutral_of(dim).to(self.like)[:, None] for dim in dims}
        own = dict(zip(self.inputs, inputs.each, strict=False))

        def make(site: int) -> Tensor:
            core = noise(self.shapes[site], std, self.like)
            dim = core.shape[1]
            neutral = own[site].neutral_of(dim).to(core)[:, None] if site in own else weights[dim]
            core.diagonal(0, 0, 2).add_(1 if site in outputs else neutral)
            return core

        return per_core(len(self.shapes), self.shared, make)

    def _random(self, method: str, options: dict, site: int) -> Tensor:
        (left, phys, right), like = self.shapes[site], self.like
        if method == "canonical":
            return self._canonical(site)
        if method != "unit":
            return fills.fill(self.shapes[site], method, like.device, like.dtype, **options)
        if self.is_layer and site in self.outputs:
            return noise(self.shapes[site], 1.0, like)
        return _haar(phys, left, right, like).transpose(0, 1)

    def _canonical(self, site: int) -> Tensor:
        """Return a random isometry towards the centre, on the rows and columns that count."""
        core = self.like.new_zeros(self.shapes[site])
        live = core[:1] if self.is_open and site == 0 else core
        live = live[:, :, :1] if self.is_open and site == len(self.shapes) - 1 else live
        (left, phys, right), center = live.shape, self.center
        sides = (left * phys, right) if site < center else (left, phys * right)
        values = noise(live.shape, 1.0, core) if site == center else _haar(1, *sides, core)
        values = values / torch.linalg.vector_norm(for_norms(values)) if site == center else values
        live.copy_(values.reshape(live.shape) * math.sqrt(phys))
        return core

    def _uniform(self, inputs: InputSummary) -> list[Tensor]:
        """Return the default start of a ring whose sites share one core, apart from any output.

        Near the identity, such a ring sees only sums over its sites, and its gradient treats all
        directions of the bond alike. So only half of them last. The others decay within a few sites,
        and random couplings to those, which vanish for the mean input, respond to nearby pairs.
        """
        shape, count = self.shapes[self.shared[0]], len(self.shapes)
        (bond, dim, _), has_output = shape, len(self.shared) < count
        n_lasting = min(bond, max(1 + has_output, bond // 2))
        decays = torch.linspace(0, _SLOWEST_DECAY, bond - n_lasting, device="cpu").tolist()
        std = _COUPLING / (inputs.spread * math.sqrt(max(count, _SHORTEST) * bond))
        core = noise(shape, std, self.like)
        core[:n_lasting, :, :n_lasting] /= math.sqrt(count)  # There, the sites' effects add up.
        neutral = inputs.neutral_of(dim).to(core)
        if inputs.mean is not None:
            core -= (inputs.mean.to(core) @ core)[:, None] * neutral[:, None]
        core += core.new_tensor([1.0] * n_lasting + decays).diag()[:, None] * neutral[:, None]
        if not has_output:
            return [core * n_lasting ** (-1 / count)] * count  # So the trace is 1.
        (site,) = set(range(count)) - set(self.shared)
        # The output reads the lasting directions at random, with trace 1 for each of its values.
        output = core.new_zeros(self.shapes[site])
        diagonal = output[:n_lasting, :, :n_lasting].normal_().diagonal(0, 0, 2)
        diagonal += (1 - diagonal.sum(1, keepdim=True)) / n_lasting
        return [*[core] * site, output, *[core] * (count - site - 1)]


def _haar(count: int, rows: int, columns: int, like: Tensor) -> Tensor:
    """Return ``count`` random isometries."""
    shape = count, max(rows, columns), min(rows, columns)
    dtype = torch.promote_types(like.dtype, torch.float32)
    q, r = torch.linalg.qr(torch.randn(shape, dtype=dtype, device="cpu"))
    q = q * r.diagonal(dim1=1, dim2=2).sgn().unsqueeze(1)
    return (q if rows >= columns else q.mT).to(like)
