"""Reads the state dicts of tinyBIG's models."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from tnlib import rpn
from tnlib.errors import ShapeError
from tnlib.rpn.parts import Processing

_STEPS = {
    r"\bexpansion\.(pre|post)process$": r"data_transformation.\1process_functions",
    r"\bpreprocess$": "input_process_functions",
    r"\bpostprocess$": "output_process_functions",
    r"\bactivation$": "activation_functions",
}
_RANDOM = (
    rpn.MaskingReconciliation,
    rpn.HypernetReconciliation,
    rpn.RandomMatrixAdaptionReconciliation,
    rpn.RandomMatrixHypernetReconciliation,
)


def load_tinybig(model: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Fill an ``RPN``, layer or head of the same architecture, all or nothing, and return it."""
    with torch.no_grad():
        targets: dict[str, list[Tensor]] = {}
        for name, module in model.named_modules():
            if isinstance(module, Processing) and (own := _saved_step(name, module, state_dict)):
                targets |= own
            elif cause := _not_reproducible(module):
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


def _saved_step(
    name: str, steps: Processing, given: Mapping[str, Tensor]
) -> dict[str, list[Tensor]]:
    """Return the keys of a single step, which tinyBIG saves unless it was given in a list."""
    for pattern, theirs in _STEPS.items():
        name = re.sub(pattern, theirs, name)
    found = {name + key.removeprefix("0"): [it] for key, it in steps.state_dict().items()}
    return found if len(steps.given) == 1 and found.keys() <= given.keys() else {}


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
    if isinstance(part, rpn.ParameterizedInterdependence | rpn.BilinearInterdependence):
        return f"tinyBIG lays out the parameters of {type(part).__name__} in another way"
    if isinstance(part, rpn.LaguerreExpansion):
        return "weights for tinyBIG's Laguerre terms do not fit the true ones"
    if isinstance(part, Processing) and part.state_dict():
        return (
            f"tinyBIG saves no weights or batch statistics of the steps {part}. Its batch norm uses "
            "each batch's own, like nn.BatchNorm1d(size, affine=False, track_running_stats=False), "
            "which loads"
        )
    return None
