"""A model as a function of its embedded vectors, in each of which it is linear."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from tnlib.graph.inputs import as_tensors
from tnlib.models import MPS, BornMachine, Convolutional, Ensemble, Tree
from tnlib.modules import layers_of
from tnlib.training.batches import Inputs

_OWN_CODE = ("forward", "contract", "embed", "add_data")


class Multilinear:
    """A chain or a tree on ``(batch, component)``: the vectors of the inputs that it reads, end to end.

    Attributes:
        share: What its outputs count for in the whole model's.
        owners: The input of each component.
    """

    def __init__(self, network: MPS | Tree, share: float) -> None:
        self.network, self.share, dims = network, share, network.input_dims
        self.dims = [dims[position] for position in network.kept_inputs]
        self.owners = torch.tensor(network.kept_inputs, device=network.device).repeat_interleave(
            torch.tensor(self.dims, device=network.device)
        )

    def embed(self, x: Inputs) -> Tensor:
        with torch.no_grad():
            vectors = self.network.embed(x)
            flat = (
                vectors.flatten(1)
                if isinstance(vectors, Tensor)
                else torch.cat(as_tensors(vectors), 1)
            )
        return flat.to(self.network.dtype)

    def __call__(self, flat: Tensor) -> Tensor:
        """Return ``(batch, output)``, times the share."""
        is_even = len(set(self.dims)) == 1
        data = flat.unflatten(1, (len(self.dims), -1)) if is_even else flat.split(self.dims, 1)
        return self.network._replay("contract", data).reshape(len(flat), -1) * self.share

    def gradients(self, flat: Tensor, outputs: Sequence[int]) -> Iterator[Tensor]:
        """Yield each output's gradient for each sample, ``(batch, component)``."""
        with torch.enable_grad():
            results = self(flat := flat.detach().requires_grad_())
        for output in outputs:
            direction = torch.zeros_like(results)
            direction[:, output] = 1
            yield torch.autograd.grad(results, flat, direction, retain_graph=True)[0]

    def by_input(self, terms: Tensor) -> Tensor:
        """Sum ``(batch, component)`` over each input's components."""
        return terms.new_zeros(len(terms), self.network.n_inputs).index_add_(1, self.owners, terms)


def terms_of(model: nn.Module, share: float = 1.0) -> list[Multilinear]:
    """Return the networks that a model's outputs are the sum of, or raise if there are none."""
    layers = layers_of(model)
    has_hooks = any(it._forward_hooks or it._forward_pre_hooks for it in model.modules())
    if len(layers) == 1 and type(layers[0]) is Ensemble and not has_hooks:
        members = layers[0].members
        return [term for it in members for term in terms_of(it, share / len(members))]
    network = layers[0] if len(layers) == 1 else model
    if has_hooks or getattr(network, "renormalize", False):
        problem = "this one renormalizes, or has hooks"
    elif not isinstance(network, MPS | Tree) or isinstance(network, BornMachine | Convolutional):
        problem = f"this is a {type(network).__name__}"
    elif not all(getattr(type(network), it).__module__.startswith("tnlib.") for it in _OWN_CODE):
        problem = f"{type(network).__name__} has code of its own"
    elif network.dtype.is_complex or network.n_batches != 1 or not network.n_inputs:
        problem = "this one is complex, or lacks inputs with one batch axis"
    else:
        return [Multilinear(network, share)]
    raise ValueError(
        "exact explanations need a model that is linear in each input's vector: a real MPS or Tree, "
        f"an Ensemble of those, or an estimator; but {problem}"
    )
