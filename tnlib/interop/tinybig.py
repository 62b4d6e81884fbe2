"""Reads the state dict of a tinyBIG model."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tnlib import rpn
from tnlib.errors import ShapeError
from tnlib.rpn.parts import Processing

_RANDOM = (
    rpn.MaskingReconciliation,
    rpn.HypernetReconciliation,
    rpn.RandomMatrixAdaptionReconciliation,
    rpn.RandomMatrixHypernetReconciliation,
)


def _targets(model: nn.Module) -> Iterator[tuple[str, list[Tensor]]]:
    """Yield each of tinyBIG's keys, with the tensors that it holds end to end."""
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(module, rpn.RPNLayer) and module.fusion == "learned":
            yield f"{prefix}w_head_fusion", [module.head_weights]
        if not isinstance(module, rpn.RPNHead):
            continue
        if isinstance(module.reconciliation, _RANDOM):
            raise ValueError(f"tinyBIG does not save the random tensors of {module.reconciliation}")
        if getattr(module.reconciliation, "layout", "outer") != "outer":
            raise ValueError(
                f"tinyBIG computes layout='outer', but the model has {module.reconciliation}"
            )
        _check_steps(module, prefix)
        nodes = [
            node
            for channel in range(module.channels)
            for node in module.factor_nodes(channel).values()
        ]
        linear = getattr(module.remainder, "linear", None)
        groups: dict[str, list[Any]] = {
            "w": [node.tensor for node in nodes if node.is_parameter()],
            "b": [module.bias],
            "w_remainder": [getattr(linear, "weight", None)],
            "b_remainder": [getattr(linear, "bias", None)],
        }
        for key, tensors in groups.items():
            if tensors and tensors[0] is not None:
                yield prefix + key, tensors


def _check_steps(head: rpn.RPNHead, prefix: str) -> None:
    """Refuse the parts whose outputs depend on more than tinyBIG's state dict holds."""
    for name, part in head.named_modules(prefix=prefix[:-1]):
        if isinstance(part, rpn.LaguerreExpansion):
            raise ValueError(
                f"{name}: weights for tinyBIG's Laguerre terms do not fit the true ones"
            )
        for step in part.arguments() if isinstance(part, Processing) else ():
            if step == "batch_norm" or (isinstance(step, nn.Module) and step.state_dict()):
                raise ValueError(
                    f"{name} has the step {step!r}, but tinyBIG saves no weights or batch statistics "
                    "of processing steps. Its batch norm always uses the batch's own, like "
                    "nn.BatchNorm1d(size, affine=False, track_running_stats=False), which loads"
                )


def load_tinybig(model: nn.Module, state_dict: Mapping[str, Tensor]) -> nn.Module:
    """Fill an ``RPN``, layer or head of the same architecture, all or nothing, and return it."""
    with torch.no_grad():
        targets = dict(_targets(model))
        given = {key for key, tensor in state_dict.items() if tensor.numel()}
        if given != targets.keys():
            missing, unexpected = sorted(targets.keys() - given), sorted(given - targets.keys())
            raise ValueError(
                f"the architectures differ: missing {missing}, unexpected {unexpected}"
            )
        sizes = {key: [tensor.numel() for tensor in tensors] for key, tensors in targets.items()}
        for key in targets:
            if state_dict[key].numel() != sum(sizes[key]):
                raise ShapeError(
                    f"expected {sum(sizes[key])} numbers in {key}, got "
                    f"{tuple(state_dict[key].shape)}"
                )
        for key, tensors in targets.items():
            for tensor, values in zip(
                tensors, state_dict[key].flatten().split(sizes[key]), strict=True
            ):
                tensor.copy_(values.view(tensor.shape))
    return model
