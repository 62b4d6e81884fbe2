"""Reads the state dicts of TensorKrowch's ``MPSLayer``."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import partial

from torch import Tensor

from tnlib.models import MPSLayer
from tnlib.models.chain import Boundary
from tnlib.models.raw_inputs import EmbeddingLike

_CORE = re.compile(r"param_mats_env_node_\((\d+)\)")
_STACK = "param_virtual_result_stack"
_ENDS = ("param_left_node", "param_right_node")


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
