"""Reads the state dicts of TensorKrowch's ``MPSLayer`` and of tinyBIG's models."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tnlib import rpn
from tnlib.errors import ShapeError
from tnlib.models import MPSLayer
from tnlib.models.chain import Boundary
from tnlib.models.raw_inputs import EmbeddingLike
from tnlib.rpn.parts import Processing

_CORE = re.compile(r"param_mats_env_node_\((\d+)\)")
_STACK = "param_virtual_result_stack"
_ENDS = ("param_left_node", "param_right_node")
_RANDOM = (
    rpn.MaskingReconciliation,
    rpn.HypernetReconciliation,
    rpn.RandomMatrixAdaptionReconciliation,
    rpn.RandomMatrixHypernetReconciliation,
)


def _output_site(dims: list[int]) -> int:
    counts = Counter(dims)
    odd = [site for site, size in enumerate(dims) if counts[size] == 1]
    if len(odd) != 1 or len(counts) > 2:
        raise ValueError(
            "the sizes do not show which site is the output; pass out_position "
            f"(TensorKrowch's default is {len(dims) // 2})"
        )
    return odd[0]


def _unpadded(chain: list[Tensor], is_ring: bool) -> list[Tensor]:
    """Join cores that a stack padded with zeros at the front, and drop that padding."""
    chain = list(chain)
    for i in range(len(chain) - (not is_ring)):
        j = (i + 1) % len(chain)
        a, b = chain[i].movedim(-1, 0), chain[j]
        size = min(len(a), len(b))
        used = a[-size:].reshape(size, -1).any(1) | b[-size:].reshape(size, -1).any(1)
        size -= int(used.int().argmax())
        chain[i] = chain[i][..., -size:]
        chain[j] = chain[j][-size:]
    return chain


def from_tensorkrowch(
    state_dict: Mapping[str, Tensor],
    out_position: int | None = None,
    *,
    embedding: EmbeddingLike | None = None,
) -> MPSLayer:
    """Return an ``MPSLayer`` with the same outputs, whether the original was reset, traced or pruned.

    Args:
        state_dict: That of a ``tensorkrowch.models.MPSLayer``.
        out_position: The output site. It is needed only where the sizes do not show it.
        embedding: The embedding for the new model to apply itself.
    """
    found = {int(match[1]): t for key, t in state_dict.items() if (match := _CORE.fullmatch(key))}
    strange = [key for key in state_dict if not (_CORE.fullmatch(key) or key in (_STACK, *_ENDS))]
    ends = [state_dict[key] for key in _ENDS if key in state_dict]
    is_whole = len(found) == (1 if _STACK in state_dict else max(found, default=0) + 1)
    if strange or len(ends) == 1 or not is_whole or any(core.ndim != 3 for core in found.values()):
        keys = (strange or list(state_dict))[:5]
        raise ValueError(f"expected the state dict of TensorKrowch's MPSLayer, got the keys {keys}")
    cores = [found[site] for site in sorted(found)]
    if _STACK in state_dict:
        ((site, output),) = found.items()
        if out_position not in (None, site):
            raise ValueError(f"the output is at site {site}, got out_position={out_position}")
        out_position, cores = site, list(state_dict[_STACK])
        cores.insert(site, output)
        chain = _unpadded([*ends[:1], *cores, *ends[1:]], not ends)
        cores, ends = (chain[1:-1], [chain[0], chain[-1]]) if ends else (chain, [])
    dims = [core.shape[1] for core in cores]
    position = _output_site(dims) if out_position is None else out_position
    if not 0 <= position < len(dims):
        raise ValueError(f"out_position must be from 0 to {len(dims) - 1}, got {position}")
    out_dim, like = dims.pop(position), cores[0]
    layer = partial(MPSLayer, embedding=embedding, device=like.device, dtype=like.dtype)
    boundary: Boundary = "obc" if ends else "pbc"
    model = layer(len(cores), dims, out_dim, 1, position, boundary, init_method="zeros")
    nodes = [node for node in (*model.mats_env, model.left_node, model.right_node) if node]
    model.replace_tensors(dict(zip(nodes, [*cores, *ends], strict=True)))
    return model


def load_tinybig(model: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Fill an ``RPN``, layer or head of the same architecture, all or nothing, and return it."""
    with torch.no_grad():
        targets: dict[str, list[Tensor]] = {}
        for name, module in model.named_modules():
            if cause := _not_reproducible(module):
                raise ValueError(f"{name or 'the model'}: {cause}")
            prefix = f"{name}." if name else ""
            targets |= {prefix + key: it for key, it in _targets(module).items() if it}
        given = {key for key, tensor in state_dict.items() if tensor.numel()}
        if given != targets.keys():
            missing, extra = sorted(targets.keys() - given), sorted(given - targets.keys())
            raise ValueError(f"the architectures differ: missing {missing}, unexpected {extra}")
        pieces: list[tuple[Tensor, Tensor]] = []
        for key, tensors in targets.items():
            values, sizes = state_dict[key], [tensor.numel() for tensor in tensors]
            if values.numel() != sum(sizes):
                raise ShapeError(f"expected {sum(sizes)} numbers in {key}, got {values.numel()}")
            pieces += zip(tensors, values.flatten().split(sizes), strict=True)
        for tensor, values in pieces:
            tensor.copy_(values.view(tensor.shape))
    return model


def _targets(module: nn.Module) -> dict[str, list[Tensor]]:
    """Return tinyBIG's keys for a module, with the tensors that each holds end to end."""
    if isinstance(module, rpn.RPNLayer) and module.fusion == "learned":
        return {"w_head_fusion": [module.head_weights]}
    if not isinstance(module, rpn.RPNHead):
        return {}
    nodes = [node for i in range(module.channels) for node in module.factor_nodes(i).values()]
    found: dict[str, Sequence[Tensor | None]] = {"b": [module.bias]}
    found["w"] = [node.tensor for node in nodes if node.is_parameter()]
    if isinstance(rest := module.remainder, rpn.LinearRemainder):
        found |= {"w_remainder": [rest.linear.weight], "b_remainder": [rest.linear.bias]}
    return {key: [it for it in tensors if it is not None] for key, tensors in found.items()}


def _not_reproducible(part: nn.Module) -> str | None:
    """Say why a part's outputs depend on more than tinyBIG's state dict holds, if they do."""
    if isinstance(part, _RANDOM):
        return f"tinyBIG does not save the random tensors of {part}"
    if isinstance(part, rpn.HMReconciliation) and part.layout != "outer":
        return f"tinyBIG computes layout='outer', but the model has {part}"
    if isinstance(part, rpn.LaguerreExpansion):
        return "weights for tinyBIG's Laguerre terms do not fit the true ones"
    if isinstance(part, Processing) and part.state_dict():
        return (
            f"tinyBIG saves no weights or batch statistics of the steps {part}. Its batch norm uses "
            "each batch's own, like nn.BatchNorm1d(size, affine=False, track_running_stats=False), "
            "which loads"
        )
    return None
