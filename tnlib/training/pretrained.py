"""The conventions of Hugging Face's and timm's models and batches. Neither library is imported."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tnlib.devices import as_tensor
from tnlib.modules import layers_of, unwrapped
from tnlib.training.batches import Inputs, Keywords

IGNORED = -100  # The label of a position that does not count.
_IDS, _MASK, _TARGETS = "input_ids", "attention_mask", ("labels", "label")


def is_pretrained(model: nn.Module) -> bool:
    return hasattr(model, "save_pretrained") or hasattr(model, "pretrained_cfg")


def without_caches(model: nn.Module) -> None:
    """Stop a model from keeping every layer's keys and values, which only generating text needs."""
    for config in (getattr(it, "config", None) for it in model.modules() if is_pretrained(it)):
        if config is not None and getattr(config, "use_cache", False):
            config.use_cache = False


def names_codes(keyword: str) -> bool:
    return keyword.endswith(("_ids", "_mask", "labels"))


def n_tokens(x: Inputs) -> int:
    """Return the length of the sequences, or 0 if these inputs are no tokens."""
    return x[_IDS].shape[-1] if isinstance(x, Keywords) and _IDS in x else 0


def padding_of(x: Inputs, output: Tensor) -> Tensor | None:
    """Return ``(batch, position, 1)``, true where the outputs for sequences are those of padding."""
    if not isinstance(x, Keywords) or output.ndim != 3:
        return None
    mask = (
        x["labels"] != IGNORED if "labels" in x else x.get("decoder_attention_mask", x.get(_MASK))
    )
    return mask.unsqueeze(2) == 0 if mask is not None and mask.shape == output.shape[:2] else None


class Conventions:
    """How one model takes a batch whose parts have names, or that holds tokens.

    Attributes:
        is_causal: Whether each position's outputs are for the next token.
        makes_labels: Whether such a model's inputs are its labels, if a batch has none.
    """

    def __init__(self, model: nn.Module, makes_labels: bool) -> None:
        model, self.makes_labels = unwrapped(model), makes_labels
        is_known = inspect.ismethod(model.forward)  # TorchScript shows no signature.
        given = list(inspect.signature(model.forward).parameters.values()) if is_known else []
        self.names = [it.name for it in given if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
        self.takes_any = hasattr(model, "save_pretrained") and len(self.names) < len(given)
        first = type((layers_of(model) or [model])[0]).__module__
        is_annotated = bool(given) and given[0].annotation in (Tensor, "Tensor", "torch.Tensor")
        self.takes_a_tensor = is_annotated or first.startswith(("torch.nn.", "tnlib.", "timm."))
        self.takes_tokens = self.names[:1] == [_IDS] and hasattr(model, "save_pretrained")
        self.decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False) is True
        generates = self.takes_tokens and getattr(model, "can_generate", bool)()
        self.is_causal, self.decodes = generates and not self.decodes, self.decodes and generates

    def by_name(self, data: object) -> tuple[Any, Any] | None:
        """Return a batch's inputs and targets, or None if these conventions say nothing of it."""
        parts = list(data) if isinstance(data, list | tuple) else [data]
        if self.takes_tokens and parts and not isinstance(parts[0], Mapping):
            parts = _named_tokens(parts)
        if len(parts) not in (1, 2) or not isinstance(parts[0], Mapping):
            return None
        x, key = dict(parts[0]), next((it for it in _TARGETS if it in parts[0]), None)
        y = parts[1] if len(parts) == 2 else None if key is None else x.pop(key)
        if len(self.names) > 1 and (self.takes_any or x.keys() <= set(self.names)):
            # A data set's other columns, such as the text itself, are not for the model.
            x = Keywords(
                {key: it for key, it in x.items() if key in self.names or names_codes(key)}
            )
            if self.decodes and y is not None:
                x["labels"] = as_tensor(y)
            return x, y
        return (*x.values(), y) if len(x) == 1 and self.takes_a_tensor else None  # type: ignore[return-value]

    def targets(self, x: Inputs, y: Tensor | None) -> Tensor | None:
        """Return the labels as the outputs meet them, with those of padding ignored."""
        if not (self.takes_tokens and isinstance(x, Keywords) and _IDS in x) or self.decodes:
            return y
        ids, mask = x[_IDS], x.get(_MASK)
        y = ids if y is None and self.is_causal and self.makes_labels else y
        if y is None or y.shape != ids.shape or y.is_floating_point():
            return y
        if self.is_causal and torch.equal(y[:, :-1], ids[:, 1:]) and not torch.equal(y, ids):
            raise ValueError("the labels are shifted already; give them as the inputs are, or none")
        y = y if mask is None or mask.shape != y.shape else y.masked_fill(mask == 0, IGNORED)
        if not self.is_causal:
            return y
        y = nn.functional.pad(y[:, 1:], (0, 1), value=IGNORED)
        return y if mask is None or mask.shape != y.shape else y.masked_fill(mask == 0, IGNORED)


def _named_tokens(parts: list[Any]) -> list[Any]:
    """Read ``(ids,)``, ``(ids, labels)``, ``(ids, mask, labels)`` and ``((ids, mask), labels)``."""
    if len(parts) == 3:
        parts = [parts[:2], parts[2]]
    is_pair = isinstance(parts[0], list | tuple) and all(
        getattr(it, "ndim", 0) == 2 for it in parts[0]
    )
    inputs = dict(zip((_IDS, _MASK), parts[0] if is_pair else parts[:1], strict=False))
    second = as_tensor(inputs.get(_MASK, parts[-1]))
    is_mask = second.shape == as_tensor(inputs[_IDS]).shape and bool(
        ((second == 0) | (second == 1)).all()
    )
    if (
        len(parts) > 2
        or (is_pair and len(parts[0]) > 2)
        or (len(parts) + is_pair > 1 and is_mask != is_pair)
    ):
        raise ValueError(
            "cannot tell a padding mask from labels in this batch; give it as a dict with the keys "
            f"{_IDS!r}, {_MASK!r} and 'labels'"
        )
    return [inputs, *parts[1:]]
