"""Explains why outputs are useless."""

from torch import nn

from tnlib.models.embedded import EmbeddedNetwork
from tnlib.training.cleaning import Inputs, parts

_STARTUP_STEPS = 2


def likely_cause(model: nn.Module, x: Inputs, step: int = 0) -> str:
    """Return a sentence on what probably made the outputs at this step non-finite or zero."""
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        return "Some of the model's weights are NaN or infinite."
    largest = max(float(part.abs().max()) for part in parts(x))
    if largest > 20:
        return f"The inputs reach {largest:.3g}; scale them to [0, 1]."
    if step >= _STARTUP_STEPS:
        return "The learning rate is probably too high; pass a smaller lr."
    if any(isinstance(module, EmbeddedNetwork) for module in model.modules()):
        return (
            "The initialization probably does not suit the embedding, so a long product of cores "
            "overflows or vanishes. Use the default init_method with embedding=..., or "
            "renormalize=True, and inputs in [0, 1]."
        )
    return "Check the model's initialization, and the scale of the inputs and targets."
