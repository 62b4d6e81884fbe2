"""Weights ``w`` by which a model divides each input vector ``v``, as ``v / (w · v)``.

They are ``(dim,)``. A sum of models that divide differently has a row for each term, in which
zeros mean no division, and its sites take the results end to end. With an embedding for each input, they
are ``(n_inputs, 1, dim)``, filled out with zeros.
"""

from collections.abc import Callable, Collection, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def divided(data: Any, weights: Tensor) -> Any:
    """Divide vectors ``(..., dim)``, or a list of them. The data nodes refuse anything else."""
    if isinstance(data, list | tuple) and weights.ndim == 3:
        return [divided(it, own[:, : it.shape[-1]]) for it, own in zip(data, weights, strict=True)]
    if isinstance(data, list | tuple):
        return [divided(item, weights) for item in data]
    if not isinstance(data, Tensor) or data.shape[-1:] != weights.shape[-1:]:
        return data
    if weights.ndim > 1:
        totals = (data.unsqueeze(-2) * weights).sum(-1) + (weights == 0).all(-1)
        return (data.unsqueeze(-2) / totals.unsqueeze(-1)).flatten(-2)
    parts = data.unbind(-1)  # Broadcasting along so short an axis takes three times as long.
    total = reduce(torch.add, map(torch.mul, parts, weights.unbind()))
    return torch.stack([part / total for part in parts], -1)


class WeightedCore(Tensor):
    """A core that belongs with ``input_weights``. Results of the same shape keep them."""

    input_weights: Tensor

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
            source = next((arg for arg in args if isinstance(arg, cls)), None)
            if source is None or type(result) is not Tensor or result.shape != source.shape:
                return result
            return weighted([result], source.input_weights)[0]

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        values = self.as_subclass(Tensor)
        return f"WeightedCore({values}, input_weights={self.input_weights.tolist()})"


torch.serialization.add_safe_globals([WeightedCore])  # torch.load takes only tensors that it knows.


def weighted(cores: Sequence[Tensor], weights: Tensor | None) -> list[Tensor]:
    """Return the cores with these weights attached, or with None as plain tensors."""
    if weights is None:
        return [core.as_subclass(Tensor) if type(core) is WeightedCore else core for core in cores]
    attached = [core.as_subclass(WeightedCore) for core in cores]
    for core in attached:
        core.input_weights = weights
    return list(attached)


def _are_same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return a is b
    a, b = a.cpu(), b.cpu()
    return torch.equal(a, b.to(a.dtype)) or torch.equal(a.to(b.dtype), b)


def weights_of(cores: Sequence[Tensor]) -> Tensor | None:
    """Return the weights that any of these cores belong with."""
    found = [core.input_weights for core in cores if isinstance(core, WeightedCore)]
    if not all(_are_same(weights, found[0]) for weights in found):
        raise ValueError("the tensors have different input_weights; pass the ones to use")
    return found[0] if found else None


def on_shared_inputs(
    first: Sequence[Tensor], second: Sequence[Tensor], sites: Collection[int]
) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
    """Return two chains as plain cores that keep their outputs under one set of weights, and that."""
    own = [weights_of(first), weights_of(second)]
    a, b = weighted(first, None), weighted(second, None)
    if _are_same(*own):
        return a, b, own[0]
    like = next(weights for weights in own if weights is not None)
    if like.ndim == 3:
        raise ValueError("states with an embedding for each input need the same input_weights")
    top, bottom = [like.new_zeros(like.shape[-1]) if it is None else it for it in own]
    a = [pad(core, (0, 0, 0, bottom.numel() * (i in sites))) for i, core in enumerate(a)]
    b = [pad(core, (0, 0, top.numel() * (i in sites), 0)) for i, core in enumerate(b)]
    return a, b, torch.vstack([top, bottom])
