"""A generative model: probabilities are the squared amplitudes of a matrix product state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tnlib.arguments import saved
from tnlib.embeddings.functions import one_hot, refuse_in_graph
from tnlib.errors import ShapeError
from tnlib.graph import Axis, Node
from tnlib.graph.network import Explanation
from tnlib.graph.node import Device
from tnlib.kernels.modes import can_read, peak
from tnlib.linalg.born import mixture_cores, sample_chain
from tnlib.linalg.chains import exact
from tnlib.models.input_weights import weighted
from tnlib.models.mps import MPS
from tnlib.models.starts import InputSummary
from tnlib.modules import check_finite
from tnlib.sizes import Sizes, positive, single, span

_NOISE = 1e-2
_MOST_ENTRIES = 10**9


class BornMachine(MPS):
    """``p(x) = |ψ(x)|² / Z`` over ``n_features`` values, each an integer below ``phys_dim``.

    Calling it gives ``log_prob``, and ``fit(model, x)`` maximizes that. It starts nearly uniform,
    and ``fit`` first moves it to a mixture of Markov chains.
    The other arguments are those of ``MPS``.

    Example:
        >>> machine = BornMachine(n_features=3, phys_dim=2, bond_dim=4)
        >>> every_state = torch.cartesian_prod(*[torch.arange(2)] * 3)
        >>> round(machine.log_prob(every_state).exp().sum().item(), 4)
        1.0
    """

    saved_arguments = saved("n_features", "bond_dim", "packed", phys_dim=lambda it: it.n_categories)
    n_samples_to_adapt = 8192
    suggested_batch_size = 512  # The norm costs the same at any batch size.

    def __init__(
        self,
        n_features: int | None = None,
        phys_dim: int = 2,
        bond_dim: Sizes | None = None,
        *,
        tensors: Sequence[Tensor] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        packed: bool = True,
    ) -> None:
        single(phys_dim=phys_dim)
        cores = None if tensors is None else weighted(tensors, None)  # It has no vectors to divide.
        options: dict = {"std": _NOISE} if tensors is None else {}
        options |= {"device": device, "dtype": dtype, "packed": packed}
        super().__init__(n_features, phys_dim, bond_dim, "obc", cores, **options)
        if self.boundary != "obc" or len(set(self.phys_dim)) > 1:
            raise ShapeError("a Born machine needs the cores of an open chain with one phys_dim")
        self.n_categories = self.phys_dim[0]
        self._started(None, is_default=tensors is None)

    def adapt_to(self, x: Tensor) -> None:  # type: ignore[override]
        """Start from a mixture of Markov chains fitted to a batch, if the machine is still new.

        ``fit`` calls this. From the uniform start, gradients learn only what neighbours share.
        """
        n_chains = min(self.bond_dim, default=0) // self.n_categories
        if not n_chains or not self._is_new():
            return
        cores = mixture_cores(self._categories(x).long().cpu(), self.n_categories, n_chains)
        with torch.no_grad():
            for node, core in zip(self._mats_env, cores, strict=True):
                values = node.require_tensor().normal_(0, _NOISE / 100)
                values[: core.shape[0], :, : core.shape[2]] += core.to(values.device)
        self._started(None, is_default=False)

    def prunable_inputs(self) -> list[Axis]:
        """Return none: a distribution is one over all its sites."""
        return []

    def _summary(self) -> InputSummary:
        return InputSummary(torch.ones(self.phys_dim[0], device="cpu"))

    @property
    def suggested_lr(self) -> float:
        """The peak rate for ``fit``."""
        return min(1e-2, 0.15 / self.n_features)

    @staticmethod
    def suggested_loss(output: Tensor, _: object) -> Tensor:
        """The negative log-likelihood per sample, in nats."""
        return -output.mean()

    def _categories(self, x: Tensor) -> Tensor:
        x = self._flattened(x)
        values = x.detach() if x.is_floating_point() else x.float()
        bad = (values < 0) | (values >= self.n_categories) | (values.frac() > 0)
        wanted = f"expected integers from 0 to {self.n_categories - 1}"
        if not can_read(x):
            refuse_in_graph(bad, wanted)
        elif peak(bad) > 0:
            found = peak(values.where(bad, -torch.inf))
            raise ValueError(f"{wanted}, got {found:g}; binarize grey images as x > 0.5")
        return x

    def embed(self, data: Tensor) -> Tensor:
        """Return one-hot vectors, ``(batch, n_features, phys_dim)``."""
        codes = self._categories(data).detach().to(self._like().real.dtype)
        return one_hot(codes, self.n_categories)

    def contract(self) -> Node:  # type: ignore[override]
        """Return ``log |ψ(x)|``."""
        return super().contract().log_abs()

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        """Return ``log_prob(x)``."""
        return 2 * (super().forward(x) - self.norm(log_scale=True))

    def explain(self, *, batch_size: int = 64) -> Explanation:  # type: ignore[override]
        """Describe both plans of a call: that of the amplitudes, and that of the norm."""
        norm = self._explain("_transfer", None, batch_size, None, None, "log")
        return Explanation(f"amplitudes\n{super().explain(batch_size=batch_size)}\n\nnorm\n{norm}")

    def log_prob(self, x: Tensor) -> Tensor:
        """Return the exact log-probability of each sample in ``(batch, n_features)``, in nats."""
        return self(x)

    def _drawn(self, n: int, given: Tensor | None, generator: torch.Generator | None) -> Tensor:
        check_finite(self)
        return sample_chain(self._closed(exact)[0], n, given, generator)

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return ``n`` exact, independent samples as int64, ``(n, n_features)``.

        They are drawn on the CPU in double precision, so ``generator`` is one for the CPU.
        """
        positive("n", n, _MOST_ENTRIES // self.n_features)
        return self._drawn(n, None, generator).to(self._mats_env[0].device)

    def inpaint(self, x: Tensor, known: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Keep ``x`` where ``known`` is true, and sample the rest exactly, given those values.

        Args:
            x: A batch of samples. Its unknown entries are ignored.
            known: Booleans that broadcast to ``x``.
            generator: As for ``sample``.
        """
        if known.dtype != torch.bool:
            raise TypeError(f"known must be a tensor of booleans, got {known.dtype}")
        known = known.to(x.device).expand_as(x)
        values = self._categories(x.masked_fill(~known, 0))
        if values.is_floating_point() and values.isnan().any():
            raise ValueError("x has NaN among its known entries")
        given = values.long().masked_fill(~known.reshape(values.shape), -1).cpu()
        return self._drawn(len(x), given, generator).view(x.shape).to(x)

    def extra_repr(self) -> str:
        sites = f"sites={self.n_features}x{self.n_categories}"
        return f"{sites}, bond_dim={span(self.bond_dim)}, parameters={self.n_parameters():,}"
