"""A generative model: probabilities are the squared amplitudes of a matrix product state."""

import copy
from collections.abc import Sequence
from functools import lru_cache
from statistics import median
from typing import Any

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.embeddings import Basis, Embedding, PerInput
from tnlib.embeddings.functions import check_tensor, one_hot, refuse_in_graph
from tnlib.errors import ShapeError
from tnlib.graph import Axis, Node, TensorNetwork
from tnlib.graph.network import Explanation
from tnlib.graph.node import Device
from tnlib.kernels.modes import can_read, peak
from tnlib.linalg.alphabets import Alphabet, Interval, Symbols
from tnlib.linalg.born import sample_chain
from tnlib.linalg.chains import exact
from tnlib.linalg.mixtures import mixture_cores
from tnlib.models.contractions import zipped
from tnlib.models.input_weights import weighted
from tnlib.models.mps import MPS
from tnlib.models.raw_inputs import as_embedding, embedding_dim
from tnlib.models.starts import InputSummary
from tnlib.modules import check_finite
from tnlib.sizes import Sizes, positive, span

_NOISE = 1e-2
_MOST_ENTRIES = 10**9
# One label among so many sites is worth too few nats for training to keep. So the entries between
# labels get a size that fit leaves alone. Zeros would let the products leave their range.
_FEWEST_SITES_TO_FORGET, _CLOSED = 100, 2.0**-22
_GROUPS, _ROWS_TO_CHOOSE = (1, 2, 4), 512  # How much of the value before a start may remember.


class _Marginal(TensorNetwork):
    """A state and its conjugate, with a matrix for each site and sample between. It has no weights."""

    def __init__(self, dims: tuple[int, ...]) -> None:
        super().__init__("marginal")
        for site, dim in enumerate(dims):
            Node((1, dim, dim), ("batch", "ket", "bra"), f"data_{site}", self, data=True)

    def contract(self, state: MPS) -> Node:
        kets, bras = state.aliases(), state.aliases(conjugate=True)
        matrices = [node.alias() for node in self.data_nodes.values()]
        for ket, matrix, bra in zip(kets, matrices, bras, strict=True):
            ket["input"] ^ matrix["ket"]
            bra["input"] ^ matrix["bra"]
        return zipped(kets, matrices, bras).log_abs()


_marginal = lru_cache(maxsize=8)(_Marginal)


def _interval(embedding: Any) -> Interval:
    if isinstance(embedding, Embedding):
        found = Interval(
            copy.deepcopy(embedding).cpu().double().requires_grad_(False), embedding.dim
        )
        if found.is_orthonormal():
            return found
    raise ValueError(
        f"a density needs an orthonormal embedding, Legendre or Fourier, got {embedding}"
    )


def _keep_apart(core: Tensor, owners: Tensor) -> None:
    """Close the ways between directions that serve different labels."""
    left, right = [owners[torch.arange(size).to(owners) % len(owners)] for size in core.shape[::2]]
    is_within = (left[:, None] == right).unsqueeze(1)
    core.copy_(core.where(is_within, core.real.sign().to(core) * _CLOSED))


class BornMachine(MPS):
    """``p(x) = |ψ(x)|² / Z`` over ``n_features`` values: whole numbers, or real ones in [0, 1].

    Calling it gives ``log_prob``, and ``fit(model, x)`` maximizes that. It starts nearly uniform,
    and ``fit`` first moves it to a mixture of Markov chains. NaN is a missing value.

    Args:
        n_features: The number of values in a sample.
        phys_dim: How many whole numbers there are, from 0, for all sites or for each. By default 2.
        bond_dim: The size of the bonds.
        embedding: For real values, an orthonormal one: ``Legendre`` or ``Fourier``. In a list, a site
            with ``Basis`` holds whole numbers.

    The other arguments are those of ``MPS``.

    Example:
        >>> machine = BornMachine(n_features=3, phys_dim=2, bond_dim=4)
        >>> every_state = torch.cartesian_prod(*[torch.arange(2)] * 3)
        >>> round(machine.log_prob(every_state).exp().sum().item(), 4)
        1.0
    """

    saved_arguments = saved(
        "n_features",
        "bond_dim",
        "packed",
        phys_dim=lambda it: it._dims[0] if len(set(it._dims)) == 1 else list(it._dims),
        embedding=lambda it: ... if it.embedding is None else it.embedding,
    )
    _centers_start = True
    frozen_size = _CLOSED
    n_samples_to_adapt = 16_384
    suggested_batch_size = 512  # The norm costs the same at any batch size.

    def __init__(
        self,
        n_features: int | None = None,
        phys_dim: Sizes | None = None,
        bond_dim: Sizes | None = None,
        *,
        embedding: Embedding | Sequence[Embedding] | None = None,
        tensors: Sequence[Tensor] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        packed: bool = True,
    ) -> None:
        own = as_embedding(embedding)
        each = own if isinstance(own, PerInput) else [own]
        intervals = {
            it: _interval(it) for it in set(each) if own and (it is own or type(it) is not Basis)
        }
        cores = None if tensors is None else weighted(tensors, None)  # It has no vectors to divide.
        options: dict = {"std": _NOISE} if tensors is None else {}
        options |= {"device": device, "dtype": dtype, "packed": packed, "embedding": own}
        phys_dim = embedding_dim(own) or 2 if phys_dim is None else phys_dim
        super().__init__(n_features, phys_dim, bond_dim, "obc", cores, **options)
        if self.boundary != "obc":
            raise ShapeError("a Born machine needs the cores of an open chain")
        self._dims = tuple(self.phys_dim)
        pairs = zip(
            each if isinstance(own, PerInput) else [own] * self.n_features, self._dims, strict=True
        )
        self._alphabets: list[Alphabet] = [intervals.get(it) or Symbols(dim) for it, dim in pairs]
        limits = [
            (it.dim - 1, True) if isinstance(it, Symbols) else (1, False) for it in self._alphabets
        ]
        # The highest value of each site and whether it is whole, or just one of each if all agree.
        self._limits = tuple(zip(*(limits if len(set(limits)) > 1 else limits[:1]), strict=True))
        self._started(None, is_default=tensors is None)

    def adapt_to(self, x: Tensor) -> None:  # type: ignore[override]
        """Start from a mixture of Markov chains fitted to a batch, if the machine is still new.

        ``fit`` calls this. From the uniform start, gradients learn only what neighbours share.
        """
        if not (bond := min(self.bond_dim, default=0)) or not self._is_new():
            return
        rows = self.checked(x).detach()
        n_held = min(_ROWS_TO_CHOOSE, len(rows) // 5)
        held, rest = rows[: n_held or None], rows[n_held:].cpu().double()
        counts = [it for it in _GROUPS if it <= min(bond, median(self._dims))]
        starts = [mixture_cores(rest, self._alphabets, bond, 1)]
        # The more chains a label has, the more surely its samples fit it.
        keeps_labels = starts[0][1] is not None and self.n_features >= _FEWEST_SITES_TO_FORGET
        if not keeps_labels:
            starts += [mixture_cores(rest, self._alphabets, bond // it, it) for it in counts[1:]]

        @torch.no_grad()
        def start_from(start: tuple[list[Tensor], Tensor | None]) -> float:
            cores, owners = start
            for node, core in zip(self._mats_env, cores, strict=True):
                values = node.require_tensor().normal_(0, _NOISE / 100)
                values[: core.shape[0], :, : core.shape[2]] += core.to(values.device)
                if keeps_labels and owners is not None and min(core.shape[::2]) > 1:
                    _keep_apart(values, owners.to(values.device))
            return float(self.log_prob(held).mean())

        start_from(max(starts, key=start_from))
        self._started(None, is_default=False)

    def prunable_inputs(self) -> list[Axis]:
        """Return none: a distribution is one over all its sites."""
        return []

    def _summary(self) -> InputSummary:
        if self.embedding is not None:
            return super()._summary()
        return InputSummary(
            each=[InputSummary(torch.ones(it, device="cpu")) for it in self.phys_dim]
        )

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``. A higher one loses what the start has learnt."""
        return min(5e-3 / self.n_features**0.5, 0.15 / self.n_features)

    @staticmethod
    def suggested_loss(output: Tensor, _: object) -> Tensor:
        """The negative log-likelihood per sample, in nats."""
        return -output.mean()

    def checked(self, x: Tensor) -> Tensor:
        """Return samples as ``(batch, n_features)``, or raise unless each value suits its site."""
        x = self._flattened(x)
        if x.is_complex():
            raise TypeError("a Born machine takes no complex values")
        values = x.detach() if x.is_floating_point() else x.float()
        highs, are_whole = self._limits
        if len(highs) > 1:
            high, is_whole = values.new_tensor(highs), values.new_tensor(are_whole)
        else:
            high, is_whole = highs[0], are_whole[0]
        bad = (values < 0) | (values > high) | (values.frac() * is_whole > 0)
        if not can_read(x):
            refuse_in_graph(bad, f"expected {self._wanted(0)} at the first site, and so on")
        elif peak(bad) > 0:
            site = int(peak(torch.arange(self.n_features, device=x.device) * bad))
            found = peak(values[:, site].where(bad[:, site], -torch.inf))
            hint = (
                "binarize grey images as x > 0.5"
                if self._limits[1][site % len(highs)]
                else "scale it"
            )
            raise ValueError(f"expected {self._wanted(site)} at site {site}, got {found:g}; {hint}")
        return x

    def _wanted(self, site: int) -> str:
        is_whole = isinstance(self._alphabets[site], Symbols)
        return f"integers from 0 to {self._dims[site] - 1}" if is_whole else "values in [0, 1]"

    def embed(self, data: Tensor) -> Any:
        """Return ``(batch, n_features, phys_dim)``, or a list if the sites differ in size."""
        values = self.checked(data).to(self._like().real.dtype)
        if self.embedding is not None:
            return self.embedding(values)
        vectors = one_hot(values.detach(), max(self._dims))
        if min(self._dims) == vectors.shape[2]:
            return vectors
        return [it[:, :dim] for it, dim in zip(vectors.unbind(1), self._dims, strict=True)]

    def contract(self) -> Node:  # type: ignore[override]
        """Return ``log |ψ(x)|``."""
        return super().contract().log_abs()

    def _summed_over_missing(self, x: Tensor) -> Tensor:
        """Return ``log Σ |ψ(x)|²``. A site's ``v vᵀ`` sum to the identity over its values."""
        are_missing = self._flattened(x).isnan().unbind(1)
        found, matrices = self.embed(x.masked_fill(x.isnan(), 0)), []
        for vector, is_missing in zip(
            found.unbind(1) if isinstance(found, Tensor) else found, are_missing, strict=True
        ):
            identity = torch.eye(vector.shape[1], dtype=vector.dtype, device=vector.device)
            matrices.append(
                identity.where(is_missing[:, None, None], vector[:, :, None] * vector[:, None])
            )
        return _marginal(self._dims)(matrices, self)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Return ``log_prob(x)``."""
        is_partial = check_tensor(x).is_floating_point() and can_read(x) and peak(x.isnan()) > 0
        squared = self._summed_over_missing(x) if is_partial else 2 * super().forward(x)
        return squared - 2 * self.norm(log_scale=True)

    def explain(self, *, batch_size: int = 64) -> Explanation:  # type: ignore[override]
        """Describe both plans of a call: that of the amplitudes, and that of the norm."""
        norm = self._explain("_transfer", None, batch_size, None, None, "log")
        return Explanation(f"amplitudes\n{super().explain(batch_size=batch_size)}\n\nnorm\n{norm}")

    def log_prob(self, x: Tensor) -> Tensor:
        """Return the exact log-probability or log-density of each sample, in nats.

        Missing values are summed out. A batch that has any costs about ``bond_dim`` times as much.
        """
        return self(x)

    def _drawn(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        """Fill in the missing values of doubles on the CPU."""
        check_finite(self)
        drawn = sample_chain(self._closed(exact)[0], self._alphabets, x, generator)
        return drawn.long() if all(self._limits[1]) else drawn.to(self._like().real.dtype)

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return ``n`` exact, independent samples ``(n, n_features)``, as int64 unless some are real.

        They are drawn on the CPU in double precision, so ``generator`` is one for the CPU.
        """
        positive("n", n, _MOST_ENTRIES // self.n_features)
        blank = torch.tensor(torch.nan, dtype=torch.float64, device="cpu").expand(
            n, self.n_features
        )
        return self._drawn(blank, generator).to(self._mats_env[0].device)

    def inpaint(
        self, x: Tensor, known: Tensor | None = None, generator: torch.Generator | None = None
    ) -> Tensor:
        """Keep ``x`` where ``known`` is true, and sample the rest exactly, given those values.

        Args:
            x: A batch of samples. Its unknown entries are ignored.
            known: Booleans that broadcast to ``x``. By default, all entries that are not NaN.
            generator: As for ``sample``.
        """
        if known is not None and known.dtype != torch.bool:
            raise TypeError(f"known must be a tensor of booleans, got {known.dtype}")
        known = ~x.isnan() if known is None else known.to(x.device).expand_as(x)
        values = self.checked(x.masked_fill(~known, 0)).detach().cpu().double()
        if values.isnan().any():
            raise ValueError("x has NaN among its known entries")
        given = values.masked_fill(~known.reshape(values.shape).cpu(), torch.nan)
        drawn = self._drawn(given, generator).view(x.shape)
        return drawn.to(x.device if drawn.is_floating_point() > x.is_floating_point() else x)

    def extra_repr(self) -> str:
        sites = f"sites={self.n_features}x{span(self._dims)}"
        return f"{sites}, bond_dim={span(self.bond_dim)}, parameters={self.n_parameters():,}"
